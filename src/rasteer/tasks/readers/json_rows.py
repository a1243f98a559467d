"""Reads JSONL a line at a time, and other JSON a row at a time."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.fields import Records
from rasteer.tasks.files import open_text, read_lines, refuse_binary
from rasteer.tasks.limits import MAX_BUNDLE_CHARACTERS, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG
from rasteer.tasks.values import DECODER

# Files that were joined end to end keep their BOMs, and rows copied from a chat come in a Markdown fence.
_GAP = re.compile(r"(?:[\s\ufeff]+|```\w*)*+")
_UNFINISHED_VALUE = re.compile(r"[\w.+\\-]*\s*\Z")
_PIECE = 65536


def read_json(path: Path) -> Records:
    """Each row and where it is. Rows may span lines, and may sit inside one array."""
    if _has_a_row_on_each_line(path):
        for number, text in enumerate(read_lines(path, MAX_BUNDLE_CHARACTERS), 1):
            scanner = _Scanner(path, text, number, lambda _: "")
            while scanner.peek():
                yield scanner.value(), f"{path}, line {number}"
        return
    with open_text(path) as file:
        scanner = _Scanner(path, "", 1, file.read)
        while start := scanner.peek():
            if start == "[":
                yield from ((row, f"{path}, row {number}") for number, row in enumerate(scanner.items(), 1))
            else:
                where = f"{path}, line {scanner.line}"
                yield scanner.value(), where


def _has_a_row_on_each_line(path: Path) -> bool:
    with open_text(path) as file:
        first = file.read(MAX_ROW_CHARACTERS).lstrip().partition("\n")[0].rstrip()
    return first.startswith("{") and first.endswith("}")


class _Scanner:
    """Decodes JSON values one after another from `text`, which starts on `line`. `read` gives more of it."""

    def __init__(self, path: Path, text: str, line: int, read: Callable[[int], str]) -> None:
        self._path, self._text, self.line, self._read = path, text, line, read
        self._at = 0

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
        self.line += self._text.count("\n", self._at, min(end, len(self._text) - 1))
        self._at = end

    def _read_more(self) -> bool:
        """Double what is held, so that decoding a long value again and again stays linear."""
        size = len(self._text) - self._at
        if not (more := self._read(max(size, _PIECE))):
            return False
        if size > MAX_BUNDLE_CHARACTERS:
            raise self._error(TOO_LONG)
        self._text, self._at = self._text[self._at :] + more, 0
        refuse_binary(self._path, self._text, self.line)
        return True

    def _invalid(self, cause: str | None, position: int) -> InputError:
        self._advance(position)
        if cause is None:
            return self._error("the row is cut off, or is not valid JSON.")
        following = self._text[position : position + 20]
        return self._error(f"the row is not valid JSON ({cause}, before {following!r}).")

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._path}, line {self.line}: {message}")
