"""Picks the reader for a file, by its content first and its name second."""

import os
from collections.abc import Mapping
from pathlib import Path

from rasteer.errors import InputError
from rasteer.storage import expanded
from rasteer.tasks.fields import Columns, Records
from rasteer.tasks.files import first_bytes, read_lines, read_paragraphs
from rasteer.tasks.layouts import is_bundle
from rasteer.tasks.readers import grid
from rasteer.tasks.readers.arrow import ARROW_FILE, ARROW_STREAM, read_arrow, read_parquet, read_saved_dataset
from rasteer.tasks.readers.delimited import find_header, is_unmistakable, read_delimited
from rasteer.tasks.readers.eval_archive import read_eval_archive
from rasteer.tasks.readers.json_rows import read_json
from rasteer.tasks.readers.server_log import is_server_log, read_server_log
from rasteer.tasks.readers.workbook import read_workbook
from rasteer.tasks.values import brief

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NO_RENAMING = Columns()
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "is an old .xls workbook, or one with a password. Save it as a plain .xlsx or CSV.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or use gzip.",
}


def read_file(path: Path, columns: Columns) -> Records:
    """The records of a file that must hold rows."""
    records = read_unless_plain_text(path, columns)
    if records is not None:
        return records
    if is_server_log(path, columns):
        return read_server_log(path, columns)
    if _first_line(path).startswith(("{", "[")):
        return read_json(path)
    if header := find_header(path, columns):
        return read_delimited(path, header)
    raise _no_header(path, columns)


def read_prompts(path: Path, columns: Columns) -> Records:
    """The records of a file, or else each line of its plain text."""
    if (records := read_unless_plain_text(path, columns)) is not None:
        return records
    if is_server_log(path, columns):
        return read_server_log(path, columns)
    lines = enumerate(read_lines(path), 1)
    return ((line.removesuffix("\n"), f"{path}, line {number}") for number, line in lines if line.strip())


def read_passages(path: Path, columns: Columns) -> Records:
    """The records of a file, or else each paragraph of its plain text."""
    if (records := read_unless_plain_text(path, columns)) is not None:
        return records
    return ((text, f"{path}, passage {number}") for number, text in enumerate(read_paragraphs(path), 1))


def read_unless_plain_text(path: Path, columns: Columns = _NO_RENAMING) -> Records | None:
    if os.path.isdir(folder := expanded(path)):  # noqa: PTH112 (Path.is_dir raises for a long name)
        return read_saved_dataset(folder, columns)
    start = first_bytes(path)
    if start in (ARROW_FILE, ARROW_STREAM):
        return read_arrow(path, columns)
    if start == b"PAR1":
        return read_parquet(path, columns)
    if start == b"PK\x03\x04":
        return read_eval_archive(path) if path.suffix.lower() == ".eval" else read_workbook(path, columns)
    if start in _UNSUPPORTED:
        raise InputError(f"{path} {_UNSUPPORTED[start]}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _JSON_SUFFIXES or _holds_json_rows(path, columns):
        return read_json(path)
    if not _first_line(path):
        raise InputError(f"{path} is empty.")
    header = find_header(path, columns)
    if header and (suffix in _TABLE_SUFFIXES or is_unmistakable(header, columns)):
        return read_delimited(path, header)
    if suffix in (*_TABLE_SUFFIXES, ".xlsx", ".parquet"):
        raise _no_header(path, columns)
    return None


def _holds_json_rows(path: Path, columns: Columns) -> bool:
    """Plain text may start with a brace too, as prompts for the `json` rule do."""
    try:
        first, _ = next(read_json(path), (None, ""))
    except InputError:
        return False
    return isinstance(first, Mapping) and (columns.is_header(first) or is_bundle(first))


def _first_line(path: Path) -> str:
    return next((line.strip() for line in read_lines(path) if line.strip()), "")


def _no_header(path: Path, columns: Columns) -> InputError:
    details = f". The file starts with {brief(_first_line(path))}."
    return InputError(f"{path}: {grid.no_header(columns, details)}")
