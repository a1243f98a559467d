"""Reads JSONL and JSON arrays, one row at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rasteer.errors import InputError
from rasteer.tasks.files import open_text
from rasteer.tasks.limits import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG
from rasteer.tasks.values import DECODER

# Files joined end to end keep their BOMs, old Windows tools close a file with Ctrl-Z, and rows that were
# copied from a chat come in a Markdown fence.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*(?:```\w*)?")
_UNFINISHED_VALUE = re.compile(r"[\w.+\\-]*\s*\Z")


def read_json(path: Path) -> Iterator[tuple[object, str]]:
    """Each row and where it is. Rows may span lines, and may sit inside one array."""
    with open_text(path) as file:
        window = _Window(file)
        in_array = window.take("[")
        count = 0
        while window.peek():
            if in_array and window.take("]"):
                if window.peek():
                    raise InputError(
                        f"{path}, line {window.line}: more follows the end of the array. A file holds one "
                        'array of rows, or a row such as {"prompt": ..., "answer": ...} on each line.'
                    )
                return
            count += 1
            where = f"{path}, row {count} (line {window.line})" if in_array else f"{path}, line {window.line}"
            try:
                value = window.decode()
            except InputError as error:
                raise InputError(f"{where}: {error}") from error
            yield value, where
        if in_array:
            raise InputError(f"{path}: the file is cut off after row {count}; the array's ] is missing.")


class _Window:
    """A stretch of a file that always reaches at least one longest row ahead."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.position = 0
        self.line = 1
        self.at_end = False

    def peek(self) -> str:
        """Move to the next thing that matters, and return its first character; "" at the end."""
        while True:
            self._refill()
            gap = _BETWEEN_ROWS.match(self.text, self.position)
            if not gap or not gap.group():
                return self.text[self.position : self.position + 1]
            self._move_to(gap.end())

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def decode(self) -> object:
        try:
            value, end = DECODER.raw_decode(self.text, self.position)
        except RecursionError as error:
            raise InputError(TOO_DEEP) from error
        except json.JSONDecodeError as error:
            raise InputError(self._explain(error)) from error
        if end - self.position > MAX_ROW_CHARACTERS:
            raise InputError(TOO_LONG)
        self._move_to(end)
        return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or _UNFINISHED_VALUE.match(self.text, error.pos):
            return "the last row is cut off, or is not valid JSON." if self.at_end else TOO_LONG
        line = self.line + self.text.count("\n", self.position, error.pos)
        return f"the row is not valid JSON ({error.msg}: line {line}, column {error.colno})."

    def _move_to(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def _refill(self) -> None:
        while not self.at_end and len(self.text) - self.position <= MAX_ROW_CHARACTERS:
            more = self.file.read(MAX_ROW_CHARACTERS // 4)
            self.text, self.position, self.at_end = self.text[self.position :] + more, 0, not more
