"""Turns a user's file into text."""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from rasteer.errors import InputError
from rasteer.storage import expanded
from rasteer.tasks.limits import (
    MAX_FILE_BYTES,
    MAX_PACKED_LINES,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    check_file_size,
)

PathLike = str | os.PathLike[str]

_GZIP = b"\x1f\x8b"
# Bytes that do not decode become NUL, which no text holds, so that `refuse_binary` can name their line.
codecs.register_error("rasteer.nul", lambda error: ("\0", error.end))


def read_text(path: PathLike) -> str:
    """The whole of a UTF-8 or UTF-16 file, without its BOM, and with "\\n" for every line ending."""
    with open_text(Path(path)) as file:
        return refuse_binary(path, file.read())


def read_paragraphs(path: Path) -> list[str]:
    """The parts of a text file between blank lines. A line of spaces or tabs counts as blank."""
    parts = re.split(r"\n(?:[^\S\n]*\n)+", "\n" + read_text(path) + "\n")
    return [part.strip("\n") for part in parts if part.strip()]


def read_lines(path: Path) -> Iterator[str]:
    """The lines that `read_text` would give, each with its "\\n", one at a time."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"{path}, line {number}: {TOO_LONG}")
            yield refuse_binary(path, line, number)


def open_text(path: Path) -> TextIO:
    """Open a file as `read_text` would, to read it a piece at a time. Pass each to `refuse_binary`."""
    encoding = json.detect_encoding(first_bytes(path))
    with expanded(path).open("rb") as file:
        opener = gzip.open if file.read(2) == _GZIP else open
    return opener(expanded(path), "rt", encoding=encoding, errors="rasteer.nul")


def refuse_binary(path: PathLike, text: str, first_line: int = 1) -> str:
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text, is cut off, or holds a NUL byte. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        )
    return text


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
        start, lines = file.read(4), 0
        while piece := file.read(1 << 20):
            lines += max(piece.count(b"\n"), piece.count(b"\r"))
            if file.tell() > MAX_FILE_BYTES or lines > MAX_PACKED_LINES:
                raise InputError(
                    f"{path} unpacks to more than the limit of {MAX_FILE_BYTES / 1e6:,.0f} MB "
                    f"or {MAX_PACKED_LINES:,} lines. Use a sample of it."
                )
    return start


def damaged(path: Path, kind: str, cause: str) -> InputError:
    return InputError(f"{path} is not {kind}, or it is damaged or cut off ({cause}).")
