"""The commands that follow from a result."""

from pathlib import Path

from rasteer.commands.diagnose.next_steps import LOADING, given_options, is_from_python
from rasteer.commands.repair.result import Repair
from rasteer.commands.shared.folder import PATCH
from rasteer.report.shell import Command
from rasteer.selection.verdict import has_unjudged

_LONGEST_PROMPT = 100


def after_repair(result: Repair) -> list[Command]:
    if result.ship == "no" or result.folder is None:
        return []
    patch, trust = _argument(result.folder / PATCH), given_options(result.command, ("--trust-remote-code",))
    is_gguf = result.diagnosis.model["name"].lower().endswith(".gguf")
    format, name = ("gguf-lora", "adapter.gguf") if is_gguf else ("checkpoint", "model")
    export = ["--format", format, "-o", _argument(result.folder / name)]
    judge = Command("Judge the replies that changed", ["rasteer", "review", _argument(result.folder)])
    return [
        *([judge] if result.ship == "review" and has_unjudged(result.standing) else []),
        *(_explain(result, patch) if result.diagnosis.has_components else _diagnose(result)),
        Command("Measure side effects", ["rasteer", "check", patch, *trust]),
        Command("Export it, to run without rasteer", ["rasteer", "export", patch, *export, *trust]),
    ]


def _diagnose(result: Repair) -> list[Command]:
    if is_from_python(result.diagnosis) or result.diagnosis.interference:
        return []
    words = [result.diagnosis.model["name"], result.diagnosis.task["name"]]
    options = given_options(result.command, (*LOADING, "--seed", "--match", "--chat", "--column"))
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
    options = given_options(result.command, (*LOADING, "--match"))
    return [Command("See why one row was wrong", ["rasteer", "explain", *words, *options])]


def _argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
