"""Turns a user's file into text."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rasteer.errors import InputError
from rasteer.tasks.limits import MAX_ROW_CHARACTERS, TOO_LONG, check_file_size

PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """The whole of a UTF-8 or UTF-16 file, without its BOM, and with "\\n" for every line ending."""
    with open_text(Path(path)) as file:
        text = file.read()
    _refuse_binary(path, text)
    return text


def read_paragraphs(path: Path) -> list[str]:
    """The parts of a text file between blank lines. A line of spaces or tabs counts as blank."""
    parts = re.split(r"\n(?:[^\S\n]*\n)+", "\n" + read_text(path) + "\n")
    return [part.strip("\n") for part in parts if part.strip()]


def read_lines(path: Path) -> Iterator[str]:
    """The lines that `read_text` would give, each with its "\\n", one at a time."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            _refuse_binary(path, line, number)
            if len(line) > MAX_ROW_CHARACTERS:
                raise InputError(f"{path}, line {number}: {TOO_LONG}")
            yield line


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as `read_text` would, to read it a piece at a time."""
    encoding = json.detect_encoding(first_bytes(path))
    try:
        with path.expanduser().open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {_first_undecodable_line(path, encoding)}: this is not UTF-8 or UTF-16 text, "
            'or it is cut off. Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from error


def first_bytes(path: Path) -> bytes:
    """The bytes that tell a file's format and encoding, once it has proved readable and not too large."""
    found = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if found.is_dir():
            raise InputError(f"{path} is a folder; a file is needed.")
        check_file_size(path, found.stat().st_size)
        if not found.is_file():
            raise InputError(f"{path} is a pipe or a device. Save its contents to a file first.")
        with found.open("rb") as file:
            return file.read(4)
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _refuse_binary(path: PathLike, text: str, first_line: int = 1) -> None:
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise InputError(f"{path}, line {line}: this is not text; it holds a NUL byte.")


def _first_undecodable_line(path: Path, encoding: str) -> int:
    number = 1
    with path.expanduser().open(encoding=encoding, errors="replace") as file:
        while (piece := file.readline(65536)) and "\ufffd" not in piece:
            number += piece.endswith("\n")
    return number
