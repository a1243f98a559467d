"""Writing a command's rows to the file that the user names, and never over anything by mistake."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rasteer import workers
from rasteer.errors import InputError
from rasteer.storage import JsonObject, expanded, write_text


def check_free(file: Path, source: Any, force: bool) -> None:
    """`source` is what the command reads its prompts from."""
    read = expanded(source) if isinstance(source, str | os.PathLike) else None
    if read and read.exists() and file.exists() and file.samefile(read):
        raise InputError(f"{file} is the file of prompts. Write the rows to another file.")
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is a folder or a device. Name a file for the rows, such as rows.jsonl.")
    if file.exists() and not force:
        raise InputError(f"{file} already exists. Choose another file, or pass --force.")
    nearest = next(folder for folder in file.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {file}: {nearest} is not a writable folder.")


def write_rows(file: Path, rows: Iterable[JsonObject], source: Any, force: bool) -> None:
    """Checks again, since another run may have written the file meanwhile."""
    if workers.is_first():
        check_free(file, source, force)
        write_text(file, json_lines(rows))


def json_lines(rows: Iterable[JsonObject]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
