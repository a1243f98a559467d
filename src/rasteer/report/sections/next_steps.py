"""The commands that follow from a result."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Group

from rasteer.report.sections.findings import has_unjudged
from rasteer.report.style.printing import section
from rasteer.report.style.shell import Command
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.folder import PATCH
from rasteer.results.repair import Repair

_SWITCHES = ("--trust-remote-code", "--bos", "--chat")
_LOADING = ("--device", "--dtype", "--quantize", "--trust-remote-code", "--bos")
_LONGEST_PROMPT = 100


def to_try(commands: Sequence[Command]) -> Group | None:
    return section("Next", *commands) if commands else None


def again(result: Repair | Diagnosis) -> Command:
    return Command("Run it again", shlex.split(result.command))


def is_from_python(diagnosis: Diagnosis) -> bool:
    """Rows that were passed in memory have no name that a command could use."""
    return diagnosis.task["name"] == "rows"


def after_diagnosis(result: Diagnosis) -> list[Command]:
    if is_from_python(result) or not result.scores.failed.any():
        return []
    options = _given_options(result.command, (*_LOADING, "--seed", "--source-folder", "--chat", "--column"))
    return [Command("Repair it", ["rasteer", "repair", result.model["name"], result.task["name"], *options])]


def after_repair(result: Repair) -> list[Command]:
    if result.ship == "no" or result.folder is None:
        return []
    patch, trust = _argument(result.folder / PATCH), _given_options(result.command, ("--trust-remote-code",))
    is_gguf = result.diagnosis.model["name"].lower().endswith(".gguf")
    format, name = ("gguf-lora", "adapter.gguf") if is_gguf else ("checkpoint", "model")
    export = ["--format", format, "-o", _argument(result.folder / name)]
    judge = Command("Judge the replies that changed", ["rasteer", "review", _argument(result.folder)])
    return [
        *([judge] if result.ship == "review" and has_unjudged(result) else []),
        *(_explain(result, patch) if result.diagnosis.has_components else _diagnose(result)),
        Command("Measure side effects", ["rasteer", "check", patch, *trust]),
        Command("Export it, to run without rasteer", ["rasteer", "export", patch, *export, *trust]),
    ]


def _diagnose(result: Repair) -> list[Command]:
    if is_from_python(result.diagnosis):
        return []
    words = [result.diagnosis.model["name"], result.diagnosis.task["name"]]
    options = _given_options(result.command, (*_LOADING, "--seed", "--match", "--chat", "--column"))
    return [Command("See which heads and neurons were at fault", ["rasteer", "diagnose", *words, *options])]


def _explain(result: Repair, patch: str) -> list[Command]:
    rows = [
        row
        for row in result.examples.get("fixed", [])
        if len(row["prompt"] + row["answer"]) <= _LONGEST_PROMPT and not row["prompt"].startswith("-")
    ]
    if not rows:
        return []
    row = min(rows, key=lambda row: bool(row.get("respelled")))
    words = [result.diagnosis.model["name"], row["prompt"], "--answer", row["answer"], "--patch", patch]
    options = _given_options(result.command, (*_LOADING, "--match"))
    return [Command("See why one row was wrong", ["rasteer", "explain", *words, *options])]


def _given_options(command: str, flags: tuple[str, ...]) -> list[str]:
    """Those of `flags` that the run was given, with their values."""
    words = shlex.split(command)
    spans = (words[at : at + 1 + (word not in _SWITCHES)] for at, word in enumerate(words) if word in flags)
    return [word for span in spans for word in span]


def _argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
