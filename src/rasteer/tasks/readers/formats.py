"""Picks the reader for a file, by its content first and its name second."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.files import first_bytes, read_lines
from rasteer.tasks.readers import grid
from rasteer.tasks.readers.delimited import find_header, read_delimited
from rasteer.tasks.readers.json_rows import read_json
from rasteer.tasks.readers.parquet import read_parquet
from rasteer.tasks.readers.workbook import read_workbook
from rasteer.tasks.values import brief

Records = Iterator[tuple[object, str]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook, or one with a password. Save it as a plain .xlsx or CSV.",
    b"\x1f\x8b": "is compressed. Unpack it first.",
    b"\x28\xb5\x2f\xfd": "is compressed. Unpack it first.",
}


def read_file(path: Path) -> Records:
    """The records of a file that must hold rows."""
    records = read_unless_plain_text(path)
    if records is not None:
        return records
    if _first_line(path).startswith(("{", "[")):
        return read_json(path)
    if header := find_header(path):
        return read_delimited(path, header)
    raise _no_header(path)


def read_unless_plain_text(path: Path) -> Records | None:
    start = first_bytes(path)
    if start == b"PAR1":
        return read_parquet(path)
    if start == b"PK\x03\x04":
        return read_workbook(path)
    for mark, problem in _UNSUPPORTED.items():
        if start.startswith(mark):
            raise InputError(f"{path} {problem}")
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES or _holds_json_rows(path):
        return read_json(path)
    if not _first_line(path):
        raise InputError(f"{path} is empty.")
    header = find_header(path)
    if header and (suffix in _TABLE_SUFFIXES or header.is_unmistakable):
        return read_delimited(path, header)
    if suffix in (*_TABLE_SUFFIXES, ".xlsx", ".parquet"):
        raise _no_header(path)
    return None


def _holds_json_rows(path: Path) -> bool:
    """Plain text may start with a brace too, as prompts for the `json` rule do."""
    try:
        first, _ = next(read_json(path), (None, ""))
    except InputError:
        return False
    return isinstance(first, Mapping) and grid.is_header(first)


def _first_line(path: Path) -> str:
    return next((line.strip() for line in read_lines(path) if line.strip()), "")


def _no_header(path: Path) -> InputError:
    return InputError(f"{path}: {grid.NO_HEADER}. The file starts with {brief(_first_line(path))}.")
