"""The commands that follow from a result, quoted to be copied, and broken only where a shell allows."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.text import Text

from rasteer.report.style.printing import QUIET, section
from rasteer.report.style.safety import literal, shell_word
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.folder import PATCH
from rasteer.results.repair import Repair

_SWITCHES = ("--trust-remote-code", "--bos", "--chat")
_LOADING = ("--device", "--dtype", "--quantize", "--trust-remote-code", "--bos")
_LONGEST_PROMPT = 100
_INDENT = "  "


@dataclass(frozen=True)
class Command:
    purpose: str
    words: Sequence[str]

    @property
    def line(self) -> str:
        return " ".join(map(shell_word, self.words))

    def lines(self, width: int) -> list[str]:
        room = max(width, 24) - len(" \\")
        lines = [_INDENT + shell_word(self.words[0])]
        for word, following in zip_longest(self.words[1:], self.words[2:], fillvalue=""):
            first, *rest = _pieces(word, room - 2 * len(_INDENT))
            # An option stays on the line of its value.
            value = " " + shell_word(following) if word.startswith("-") and following else ""
            if cell_len(f"{lines[-1]} {first}{value}") <= room:
                lines[-1] += " " + first
            else:
                lines[-1] += " \\"
                lines.append(2 * _INDENT + first)
            for piece in rest:
                # With no space around the line break, the shell joins the pieces into one word.
                lines[-1] += "\\"
                lines.append(piece)
        return lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield literal(f"{_INDENT}# {self.purpose}", QUIET)
        yield from map(Text, self.lines(options.max_width))


def _pieces(word: str, room: int) -> Iterator[str]:
    piece = ""
    for character in word:
        if piece and cell_len(shell_word(piece + character)) > room:
            yield shell_word(piece)
            piece = ""
        piece += character
    yield shell_word(piece)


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
    if not result.repaired or result.folder is None:
        return []
    patch, trust = _argument(result.folder / PATCH), _given_options(result.command, ("--trust-remote-code",))
    is_gguf = result.diagnosis.model["name"].lower().endswith(".gguf")
    format, name = ("gguf-lora", "adapter.gguf") if is_gguf else ("checkpoint", "model")
    export = ["--format", format, "-o", _argument(result.folder / name)]
    return [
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
