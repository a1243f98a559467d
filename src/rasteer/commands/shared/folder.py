"""A result's folder: results.json, report.html, and whatever else the result has."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self, TypeVar

from pydantic import ValidationError
from safetensors import SafetensorError

from rasteer import report, workers
from rasteer.commands.shared.result import Result
from rasteer.errors import InputError, log
from rasteer.patches.low_rank import LowRank
from rasteer.patches.patch import TENSOR_FILE
from rasteer.storage import JsonObject, parse_json, write_files
from rasteer.storage.files import locked, unused_path
from rasteer.tasks import read_text

FORMAT = 1
RESULTS, PATCH, REPORT, SCORES = "results.json", "patch.json", "report.html", "scores.safetensors"
CHANGES, JUDGEMENTS, REVIEW, JUDGED = "changes.json", "judgements.jsonl", "review.jsonl", "judged.jsonl"
REGRESSIONS = "regressions.json"
_NAMES = (RESULTS, PATCH, TENSOR_FILE, REPORT, SCORES, REGRESSIONS, CHANGES, JUDGEMENTS, REVIEW, JUDGED)
# These are made for sharing. The others hold prompts, so only their owner can read them.
_SHARED = (PATCH, TENSOR_FILE)
# Beside "format", the field that shows each JSON file to be rasteer's.
_KEY_FIELDS = {RESULTS: "kind", PATCH: "model", REGRESSIONS: "suites"}
# In every page that any release has written.
_REPORT_MARK = b'<body class="rasteer">'


class FolderTaken(InputError):
    """The folder holds another result."""


@dataclass(frozen=True, repr=False)
class Saved(Result):
    """A result that has a `folder` field, and can be written there and read back."""

    def save(self, folder: str | os.PathLike, *, force: bool = False) -> Self:
        """Write results.json, report.html and the result's other files. `rasteer.load` reads them back."""
        files = self.files()
        folder = folder_for(folder, force, has_patch=PATCH in files)
        saved = replace(self, folder=folder)  # type: ignore[call-arg]
        write_folder(folder, saved.to_dict(), {REPORT: report.page(saved), **files}, force)
        return saved

    def files(self) -> dict[str, str | bytes]:
        """The contents of the files that hold the `Unlisted` fields."""
        return {}

    @classmethod
    def from_stored(cls, fields: JsonObject, folder: Path) -> Self:
        """`fields` are those of results.json. A subclass adds what its `files` hold."""
        return cls.from_dict(fields | {"folder": folder})


S = TypeVar("S", bound=Saved)


def new_folder(command: str, model: str, task: str) -> Path:
    """An unused folder under rasteer-runs/. It is made at once, so that a second run takes another."""
    stem = re.sub(r"[^\w.-]+", "-", f"{command}-{Path(model).name[:40]}-{Path(task).stem[:40]}")
    folders = (Path("rasteer-runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    for folder in (folder for folder in folders if not folder.exists()):
        with suppress(FileExistsError):
            if workers.is_first():
                folder.mkdir(parents=True)
            break
    return folder


def check_free(folder: str | os.PathLike | None, force: bool, *, makes_patch: bool = True) -> None:
    """Refuse, before any work, a folder that cannot or must not be written.

    A command that never makes a patch may not take the folder of one, even with `force`.
    """
    if folder is None:
        return
    folder = Path(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot write into {folder}: {nearest} is a file.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write into {folder}: {nearest} is not writable.")
    present = [name for name in _NAMES if (folder / name).exists()]
    _refuse_foreign(folder, present)
    if PATCH in present and not makes_patch:
        raise InputError(
            f"{folder} holds a patch, which even --force does not give up. Choose another folder."
        )
    if present and not force:
        raise FolderTaken(f"{folder} already holds {present[0]}. Choose another folder, or pass --force.")


def folder_for(folder: str | os.PathLike, force: bool, *, has_patch: bool) -> Path:
    """Where a finished result goes. One without a patch leaves an earlier patch, and its result, in place."""
    folder = Path(folder)
    if has_patch or not force or not (folder / PATCH).exists():
        return folder
    aside = unused_path(folder, "no-patch")
    message = "%s keeps its earlier patch and report. This result has no patch, and goes to %s."
    log.warning(message, folder, aside)
    return aside


def write_folder(folder: Path, results: JsonObject, files: dict[str, str | bytes], force: bool) -> None:
    """Every file is written in full before any replaces an earlier one. Other files are left alone."""
    if not workers.is_first():
        return
    check_free(folder, force)
    folder = folder_for(folder, force, has_patch=PATCH in files)
    # They arrive from last to first. The report comes early, since it marks the files beside it as ours
    # if the run is killed, and results.json, the mark of a finished result, comes last.
    names = sorted(files, key=lambda name: name == REPORT)
    contents = {RESULTS: _results_file(folder, results), **{name: files[name] for name in names}}
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".rasteer.lock"):
        # Another run may have saved here since the check above.
        check_free(folder, force, makes_patch=PATCH in files)
        _refuse_foreign(folder, files)
        _write(folder, contents | _earlier_repair(folder, contents))
        for name in set(_NAMES) - set(contents):
            (folder / name).unlink(missing_ok=True)


def rewrite(result: Saved, folder: Path, files: dict[str, str | bytes]) -> None:
    """Bring a saved result's results.json, its report and these files up to date. The others stay."""
    contents = {
        RESULTS: _results_file(folder, result.to_dict()),
        REPORT: report.page(result),
        **files,
    }
    with locked(folder / ".rasteer.lock"):
        # Another repair may have taken the folder since this one was read.
        if PATCH in files and _changed_part(_fields(folder / PATCH)) != _changed_part(
            json.loads(files[PATCH])
        ):
            raise InputError(f"{folder} now holds another patch, so this verdict is not written there.")
        _write(folder, contents)


def _changed_part(patch: JsonObject) -> list[object]:
    return [patch.get(name) for name in ("heads", "neurons", "update")]


def _results_file(folder: Path, results: JsonObject) -> str:
    fields = {"format": FORMAT, **results} | ({"folder": str(folder)} if "folder" in results else {})
    return json.dumps(fields, indent=1) + "\n"


def _write(folder: Path, contents: dict[str, str | bytes]) -> None:
    write_files(folder, contents, private=[name for name in contents if Path(name).name not in _SHARED])


def _earlier_repair(folder: Path, contents: dict[str, str | bytes]) -> dict[str, str | bytes]:
    """Copies, for a subfolder, of a result whose patch or whose user's work `contents` would replace."""
    has_patch = (folder / PATCH).exists() and _fields(folder / PATCH) != json.loads(contents[PATCH])
    has_work = any(
        (folder / name).read_bytes() != str(contents.get(name)).encode(errors="backslashreplace")
        for name in (JUDGEMENTS, REVIEW, JUDGED)
        if (folder / name).exists()
    )
    if not (has_patch or has_work):
        return {}
    aside = unused_path(folder, "earlier").name
    log.info("The earlier result is kept in %s.", folder / aside)
    names = (name for name in sorted({*_NAMES, *contents}) if (folder / name).exists())
    return {f"{aside}/{name}": (folder / name).read_bytes() for name in names}


def _refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    for file in (folder / name for name in names):
        if file.exists() and not _is_ours(file):
            raise InputError(
                f"{file} is not a file that rasteer wrote, so it is never replaced. "
                "Choose another folder, or move the file."
            )


def _is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    if file.name in _KEY_FIELDS:
        return {"format", _KEY_FIELDS[file.name]} <= _fields(file).keys()
    if file.name == REPORT:
        return _REPORT_MARK in file.read_bytes()
    if file.name == TENSOR_FILE:
        # By its content too, since a killed run may have left it without its patch.json.
        return "update" in _fields(file.with_name(PATCH)) or _holds_an_update(file)
    return _is_ours(file.with_name(RESULTS)) or _is_ours(file.with_name(REPORT))


def _holds_an_update(file: Path) -> bool:
    try:
        return bool(LowRank.from_bytes(file.read_bytes(), str(file)))
    except InputError:
        return False


def _fields(file: Path) -> JsonObject:
    """Empty unless the file holds a JSON object."""
    try:
        fields = parse_json(read_text(file), str(file))
    except InputError:
        return {}
    return fields if isinstance(fields, dict) else {}


def load_result(path: str | os.PathLike, *kinds: type[S]) -> S:
    """The result of one of these kinds, given either its results.json or its folder."""
    file = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    fields = read_stored(file, FORMAT)
    if "kind" not in fields:
        raise InputError(f"{file} is not a result that rasteer saved.")
    kind = next((kind for kind in kinds if kind.kind == fields["kind"]), None)
    if kind is None:
        names = " or ".join(kind.kind for kind in kinds)
        raise InputError(f"{path} holds a result of kind {fields['kind']!r}, and only a {names} opens here.")
    try:
        with validating(file):
            return kind.from_stored(fields, file.parent)
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"The result in {file.parent} is incomplete or damaged: {error!r}") from error


def read_stored(file: Path, newest: int) -> JsonObject:
    """The fields of a JSON file whose `format` is from 1 to `newest`."""
    fields = parse_json(read_text(file), str(file))
    if not isinstance(fields, dict) or "format" not in fields:
        raise InputError(f'{file} has no "format", so it is not a file that rasteer saved.')
    if fields["format"] not in range(1, newest + 1):
        raise InputError(
            f"{file} has format {fields['format']!r}, and this rasteer reads up to format {newest}. "
            "If a later rasteer wrote it, upgrade."
        )
    return fields


@contextmanager
def validating(where: str | Path) -> Iterator[None]:
    """Name the first stored field that pydantic refuses in the block."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "its content"
        raise InputError(f"{where} is damaged: {field}: {first['msg']}.") from error
