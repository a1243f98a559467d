"""Reads JSONL and JSON, a row at a time."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.fields import Records
from rasteer.tasks.files import open_text, refuse_binary
from rasteer.tasks.limits import TOO_DEEP, TOO_LONG, is_too_large
from rasteer.tasks.values import DECODER

# Files that were joined end to end keep their BOMs, and rows copied from a chat come in a Markdown fence.
_GAP = re.compile(r"(?:[\s\ufeff]+|```\w*)*+")
_UNFINISHED_VALUE = re.compile(r"[\w.+\\-]*\s*\Z")
_PIECE = 65536


def read_json(path: Path) -> Records:
    """Each row and where it is. Rows may span lines, and may sit inside one array."""
    with open_text(path) as file:
        scanner = _Scanner(path, file.read)
        is_lines = scanner.peek() == "{"
        while start := scanner.peek():
            if start == "[" and not is_lines:
                yield from ((row, f"{path}, row {number}") for number, row in enumerate(scanner.items(), 1))
            else:
                where = f"{path}, line {scanner.line}"
                yield scanner.value(), where


class _Scanner:
    """Decodes JSON values one after another, from the text that `read` gives in pieces."""

    def __init__(self, path: Path, read: Callable[[int], str]) -> None:
        self._path, self._read = path, read
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Pass any gap, and give the next character, or "" at the end."""
        while True:
            end = gap.end() if (gap := _GAP.match(self._text, self._at)) else self._at
            # A fence may be cut in two, so the gap has only ended once some text follows it.
            if end + 3 < len(self._text) or not self._read_more():
                self._advance(end)
                return self._text[end : end + 1]

    def value(self) -> object:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except RecursionError as error:
                raise self._error(TOO_DEEP) from error
            except InputError as error:
                raise self._error(str(error)) from error
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or _UNFINISHED_VALUE.match(error.doc, error.pos)
                if is_cut and self._read_more():
                    continue
                raise self._invalid(None if is_cut else error.msg, error.pos) from error
            self._advance(end)
            return value

    def items(self) -> Iterator[object]:
        """The values in the array that starts here."""
        self._at += 1
        separator = "," if self.peek() != "]" else "]"
        while separator == ",":
            self.peek()
            yield self.value()
            separator = self.peek()
            if separator not in (",", "]"):
                raise self._invalid("Expecting ',' delimiter" if separator else None, self._at)
            self._at += separator == ","
        self._at += 1

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Double what is held, so that decoding a long value again and again stays linear."""
        if not (more := self._read(max(len(self._text) - self._at, _PIECE))):
            return False
        self._text, self._at = refuse_binary(self._path, self._text[self._at :] + more, self.line), 0
        if is_too_large(self._text):
            raise self._error(TOO_LONG)
        return True

    def _invalid(self, cause: str | None, position: int) -> InputError:
        if cause is None:
            return self._error("the row is cut off, or is not valid JSON.")
        line, following = self.line + self._text.count("\n", self._at, position), self._text[position:][:20]
        return self._error(f"the row is not valid JSON ({cause}, before {following!r} on line {line}).")

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._path}, line {self.line}: {message}")
