"""Reads JSONL a line at a time, and other JSON whole."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.files import open_text, read_lines, read_text
from rasteer.tasks.limits import MAX_ROW_CHARACTERS, TOO_DEEP
from rasteer.tasks.values import DECODER

# Files that were joined end to end keep their BOMs, and rows copied from a chat come in a Markdown fence.
_GAP = re.compile(r"(?:[\s\ufeff]+|```\w*)*+")
_UNFINISHED_VALUE = re.compile(r"[\w.+\\-]*\s*\Z")


def read_json(path: Path) -> Iterator[tuple[object, str]]:
    """Each row and where it is. Rows may span lines, and may sit inside one array."""
    if _has_a_row_on_each_line(path):
        for number, text in enumerate(read_lines(path), 1):
            for value, line in _values(path, text, number):
                yield value, f"{path}, line {line}"
        return
    for value, line in _values(path, read_text(path), 1):
        if isinstance(value, list):
            yield from ((row, f"{path}, row {number}") for number, row in enumerate(value, 1))
        else:
            yield value, f"{path}, line {line}"


def _has_a_row_on_each_line(path: Path) -> bool:
    with open_text(path) as file:
        first = file.read(MAX_ROW_CHARACTERS).lstrip().partition("\n")[0].rstrip()
    return first.startswith("{") and first.endswith("}")


def _values(path: Path, text: str, line: int) -> Iterator[tuple[object, int]]:
    """The JSON values in `text`, which starts on `line`, each with the line on which it starts."""
    start = end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = DECODER.raw_decode(text, start)
        except RecursionError as error:
            raise InputError(f"{path}, line {line}: {TOO_DEEP}") from error
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from error
        except json.JSONDecodeError as error:
            line += text.count("\n", start, min(error.pos, len(text.rstrip())))
            raise InputError(f"{path}, line {line}: {_explain(error)}") from error
        yield value, line


def _explain(error: json.JSONDecodeError) -> str:
    if error.msg.startswith("Unterminated") or _UNFINISHED_VALUE.match(error.doc, error.pos):
        return "the row is cut off, or is not valid JSON."
    return f"the row is not valid JSON ({error.msg}, at column {error.colno})."
