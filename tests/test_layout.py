"""A module imports only from those above it in docs/development.md."""

import ast
from pathlib import Path

import pytest

import rasteer

ORDER = [
    *(
        "_version",
        "errors",
        "workers",
        "storage",
        "progress",
        "config",
        "tasks",
        "model",
        "patches",
        "measure",
    ),
    *(
        "diagnosis",
        "methods",
        "baselines",
        "selection",
        "checks",
        "harvesting",
        "exporters",
        "results",
        "report",
    ),
    *("pipeline", "commands", "cli"),
]
ROOT = Path(rasteer.__file__).parent


def imported_by(part):
    files = [ROOT / f"{part}.py"] if (ROOT / f"{part}.py").exists() else (ROOT / part).rglob("*.py")
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("rasteer."):
                yield node.module.split(".")[1]


@pytest.mark.parametrize("part", ORDER)
def test_imports_point_upwards(part):
    allowed = ORDER[: ORDER.index(part) + 1] + (["report"] if part == "results" else [])
    assert set(imported_by(part)) <= set(allowed)


def test_every_public_name_exists():
    assert all(getattr(rasteer, name) for name in rasteer.__all__)
