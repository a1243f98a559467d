"""Reads a program's log, in which JSON records stand among other lines, or behind a time and a level."""

import re
from collections.abc import Mapping
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.fields import Columns, Records
from rasteer.tasks.files import read_lines
from rasteer.tasks.notes import IgnoredRowError
from rasteer.tasks.values import decoded

_OBJECT = re.compile(r"""\{\s*["']""")
_USER_TURN = re.compile(r"""role\\*["']\s*:\s*\\*["']user""")
_TIME_OR_LEVEL = re.compile(r"\d\d:\d\d|\d{10}|\b(DEBUG|INFO|WARN|WARNING|ERROR)\b")


def is_server_log(path: Path, columns: Columns) -> bool:
    """Whether any line holds a request, or most are JSON behind nothing but a time or a level."""
    balance = 0
    for line in filter(str.strip, read_lines(path)):
        prefix, record = _split(line)
        if columns.is_header(record) or _USER_TURN.search(line):
            return True
        balance += 1 if record and (not prefix.strip() or _TIME_OR_LEVEL.search(prefix)) else -1
    return balance > 0


def read_server_log(path: Path, columns: Columns) -> Records:
    for number, line in enumerate(read_lines(path), 1):
        where, (_, record) = f"{path}, line {number}", _split(line)
        if _USER_TURN.search(line) and (not record or "role" in record):
            raise InputError(
                f"{where}: this is part of a chat, but the line holds no whole JSON record. "
                "Save the log's requests as JSONL, one on each line."
            )
        if columns.is_header(record) or _USER_TURN.search(line):
            yield record, where
        elif line.strip():
            yield IgnoredRowError("with no JSON request (for other names, pass --column prompt=NAME)"), where


def _split(line: str) -> tuple[str, Mapping[str, object]]:
    """What stands before the line's JSON object, and that object, which is empty if there is none."""
    start = _OBJECT.search(line)
    record = decoded(line[start.start() : line.rfind("}") + 1]) if start else None
    return (line[: start.start()], record) if start and isinstance(record, Mapping) else (line, {})
