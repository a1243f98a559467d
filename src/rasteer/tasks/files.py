"""Turns a user's file into text."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from rasteer.errors import InputError
from rasteer.storage import expanded
from rasteer.tasks.limits import MAX_FILE_BYTES, MAX_ROW_CHARACTERS, TOO_LONG, check_file_size

PathLike = str | os.PathLike[str]

_GZIP = b"\x1f\x8b"


def read_text(path: PathLike) -> str:
    """The whole of a UTF-8 or UTF-16 file, without its BOM, and with "\\n" for every line ending."""
    with open_text(Path(path)) as file:
        text = file.read()
    refuse_binary(path, text)
    return text


def read_paragraphs(path: Path) -> list[str]:
    """The parts of a text file between blank lines. A line of spaces or tabs counts as blank."""
    parts = re.split(r"\n(?:[^\S\n]*\n)+", "\n" + read_text(path) + "\n")
    return [part.strip("\n") for part in parts if part.strip()]


def read_lines(path: Path, longest: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """The lines that `read_text` would give, each with its "\\n", one at a time."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
            refuse_binary(path, line, number)
            if len(line) > longest:
                raise InputError(f"{path}, line {number}: {TOO_LONG}")
            yield line


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as `read_text` would, to read it a piece at a time."""
    encoding = json.detect_encoding(first_bytes(path))
    try:
        with _opened(path, encoding, "strict") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: this is not UTF-8 or UTF-16 text, "
            'or it is cut off. Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from error


def first_bytes(path: Path) -> bytes:
    """The bytes that tell a file's format and encoding, once it has proved readable and not too large."""
    full_path = expanded(path)
    try:
        if full_path.is_dir():
            raise InputError(f"{path} is a folder; a file is needed.")
        check_file_size(path, full_path.stat().st_size)
        if not full_path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save its contents to a file first.")
        with full_path.open("rb") as file:
            start = file.read(4)
        return _unpacked_start(full_path, full_path.stat().st_mtime_ns) if start.startswith(_GZIP) else start
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a gzip file that is damaged or cut off.") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


@lru_cache(maxsize=1)
def _unpacked_start(path: Path, _modified: int) -> bytes:
    """A gzip file does not say how much it holds, so it is unpacked once, to be measured and checked."""
    with gzip.open(path) as file:
        start = file.read(4)
        if file.seek(MAX_FILE_BYTES + 1) > MAX_FILE_BYTES:
            raise InputError(
                f"{path} unpacks to more than the limit of {MAX_FILE_BYTES / 1e6:,.0f} MB. "
                "Use a sample of it."
            )
    return start


def _opened(path: Path, encoding: str, errors: str) -> TextIO:
    with expanded(path).open("rb") as file:
        is_packed = file.read(2) == _GZIP
    return (gzip.open if is_packed else open)(expanded(path), "rt", encoding=encoding, errors=errors)


def damaged(path: Path, kind: str, cause: str) -> InputError:
    return InputError(f"{path} is not {kind}, or it is damaged or cut off ({cause}).")


def refuse_binary(path: PathLike, text: str, first_line: int = 1) -> None:
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise InputError(f"{path}, line {line}: this is not text; it holds a NUL byte.")


def _first_undecodable_line(path: Path, encoding: str) -> int:
    number = 1
    with _opened(path, encoding, "replace") as file:
        while (piece := file.readline(65536)) and "\ufffd" not in piece:
            number += piece.endswith("\n")
    return number
