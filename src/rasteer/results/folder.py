"""A result's folder: results.json, report.html, and whatever else the result has."""

import json
import os
import re
from itertools import count
from pathlib import Path
from typing import Any

from rasteer import workers
from rasteer.errors import InputError
from rasteer.storage import parse_json, write_files
from rasteer.tasks import read_text

FORMAT = 1
RESULTS, PATCH, REPORT, SCORES = "results.json", "patch.json", "report.html", "scores.safetensors"


def new_folder(command: str, model: str, task: str) -> Path:
    """An unused folder under rasteer-runs/. It is made at once, so that a second run takes another."""
    stem = re.sub(r"[^\w.-]+", "-", f"{command}-{Path(model).name[:40]}-{Path(task).stem[:40]}")
    folders = (Path("rasteer-runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    for folder in folders:
        try:
            if workers.is_first():
                folder.mkdir(parents=True)
            elif folder.exists():
                continue
        except FileExistsError:
            continue
        break
    return folder


def check_free(folder: str | os.PathLike | None, force: bool) -> None:
    """Refuse, before any work, a folder that cannot or must not be written."""
    if folder is None:
        return
    folder = Path(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot write into {folder}: {nearest} is a file.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write into {folder}: {nearest} is not writable.")
    for name in (RESULTS, PATCH):
        if (folder / name).exists() and not force:
            raise InputError(f"{folder} already holds {name}. Choose another folder, or pass --force.")


def write_folder(folder: Path, results: dict[str, Any], files: dict[str, str | bytes], force: bool) -> None:
    """Every file is written in full before any replaces an earlier one. Other files are left alone."""
    if not workers.is_first():
        return
    check_free(folder, force)
    contents = {RESULTS: json.dumps({"format": FORMAT, **results}, indent=1) + "\n", **files}
    write_files(folder, contents)  # results.json, the mark of a finished result, arrives last.
    for name in {PATCH, SCORES} - set(contents):
        (folder / name).unlink(missing_ok=True)


def read_results(path: str | os.PathLike) -> tuple[Path, dict[str, Any]]:
    """The folder and the fields of a results.json, given either the file or its folder."""
    file = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    fields = parse_json(read_text(file), str(file))
    if not isinstance(fields, dict) or "kind" not in fields:
        raise InputError(f"{file} is not a result that rasteer saved.")
    if fields.get("format") != FORMAT:
        raise InputError(
            f"{file} has format {fields.get('format')!r}, and this rasteer reads format {FORMAT}. "
            "If a later rasteer wrote it, upgrade."
        )
    return file.parent, fields
