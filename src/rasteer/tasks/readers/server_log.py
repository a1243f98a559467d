"""Reads a program's log, in which JSON records stand among other lines, or behind a time and a level."""

import re
from collections.abc import Mapping
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.fields import Columns, Records
from rasteer.tasks.files import read_lines
from rasteer.tasks.notes import IgnoredRowError, SkippedRowError
from rasteer.tasks.values import decoded

_OBJECT = re.compile(r"""\{\s*["']""")
# A user's turn, or a prompt in JSON that is escaped or spread over lines.
_PART_OF_REQUEST = re.compile(r"""role\\*["']\s*:\s*\\*["']user|(\\|^\s+)"(prompt|messages)\\?"\s*:""")
_TIME_OR_LEVEL = re.compile(r"\d\d:\d\d|\d{10}|\b(DEBUG|INFO|WARN|WARNING|ERROR)\b")


def is_server_log(path: Path, columns: Columns) -> bool:
    """Whether any line is plainly a request, or most are records. A user's text may quote JSON too."""
    balance = 0
    for line in filter(str.strip, read_lines(path)):
        prefix, record = _split(line)
        is_stamped = bool(record) and (not prefix.strip() or bool(_TIME_OR_LEVEL.search(prefix)))
        if (is_stamped and columns.is_header(record)) or _PART_OF_REQUEST.search(line):
            return True
        balance += 1 if is_stamped or columns.is_header(record) else -1
    return balance > 0


def read_server_log(path: Path, columns: Columns) -> Records:
    for number, line in enumerate(read_lines(path), 1):
        where, (_, record) = f"{path}, line {number}", _split(line)
        is_part = bool(_PART_OF_REQUEST.search(line))
        if is_part and (not record or "role" in record):
            raise InputError(
                f"{where}: this is part of a request, but the line holds no whole JSON record. "
                "Save the log's requests as JSONL, one on each line."
            )
        if is_part or columns.is_header(record):
            yield record, where
        elif line.strip():
            # A line with no time or level may be a user's text, so it counts as lost.
            skip = IgnoredRowError if _TIME_OR_LEVEL.search(line) else SkippedRowError
            yield skip("with no JSON request (for other names, pass --column prompt=NAME)"), where


def _split(line: str) -> tuple[str, Mapping[str, object]]:
    """What stands before the line's JSON object, and that object, which is empty if there is none."""
    start = _OBJECT.search(line)
    record = decoded(line[start.start() : line.rfind("}") + 1]) if start else None
    return (line[: start.start()], record) if start and isinstance(record, Mapping) else (line, {})
