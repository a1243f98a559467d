"""Where an export may be written, which files there are an earlier one's, and replacing them. No torch."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rasteer.errors import InputError, RasteerError
from rasteer.storage import parse_json
from rasteer.storage.files import locked, unused_path

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and tokenizers raise a failed write as an exception of any kind, with this in its text.
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
_TAG = "[0-9a-z_]" * 8
MANIFEST = "rasteer-export.json"
# A GGUF file has this in its general.name, which is among the first fields.
_GGUF_MARK = "with rasteer patch"
_GGUF_HEAD_BYTES = 2**16


def check_free(output: Path, is_file: bool, force: bool) -> None:
    """An empty folder counts as free, since nothing in it can be lost."""
    if is_file and output.is_dir():
        raise InputError(f"{output} is a folder. Name the file to write, such as {output / 'model.gguf'}.")
    if Path.cwd().is_relative_to(output.resolve()):
        raise InputError(
            f"The export would replace {output}, which holds the current folder. Name a new one."
        )
    if not (any(output.iterdir()) if output.is_dir() else output.exists()):
        return
    if output.is_dir() == is_file or not _is_export(output):
        example = f", such as {output / 'repaired'}" if output.is_dir() else ""
        raise InputError(
            f"{output} exists already, and is not an earlier export of this kind, so it is never replaced. "
            f"Name a new output{example}."
        )
    if not force:
        raise InputError(
            f"{output} exists already. Name another output, or pass --force to replace that earlier export."
        )


def check_apart(output: Path, sources: Iterable[Path], what: str) -> None:
    """Refuse an output that is one of `sources`, holds one, or lies in one, even with --force."""
    target = output.resolve()
    for source in sources:
        if target.is_relative_to(source.resolve()) or source.resolve().is_relative_to(target):
            raise InputError(
                f"The output {output} overlaps {what}, {source}, which an export never changes. "
                "Name an output outside it."
            )


@contextmanager
def scratch_beside(output: Path) -> Iterator[Path]:
    """A hidden folder for the draft and for other files as large as the model: /tmp is often small."""
    target = output.resolve()
    folder = target.with_name(f".rasteer-{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(target)
        with _owning(folder):
            folder.mkdir()
            yield folder
    except RasteerError:
        raise
    except Exception as error:
        code = _RUST_OS_ERROR.search(str(error))
        if not (code or isinstance(error, OSError)):
            raise
        number = int(code[1]) if code else getattr(error, "errno", None)
        kind = InputError if number in _UNWRITABLE else RasteerError
        remedy = " The disk is full: free some space, or export to another." if number in _NO_ROOM else ""
        raise kind(
            f"Could not export to {output}, and nothing was written there: {error}.{remedy}"
        ) from error


@contextmanager
def _owning(scratch: Path) -> Iterator[None]:
    """Lock a scratch folder, and delete it afterwards."""
    with locked(scratch.with_suffix(".lock"), timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _clear_abandoned(target: Path) -> None:
    for scratch in target.parent.glob(f".rasteer-{_TAG}.partial"):
        # The folder may be another user's, or locked by a running export.
        with suppress(OSError), _owning(scratch):
            pass


def publish(draft: Path, output: Path, force: bool) -> dict[Path, Path]:
    """Move a finished draft to `output`. Returns the new name of each user's file that was in its way."""
    if draft.is_dir():
        _write_manifest(draft)
    # Again, since something may have appeared there during the run.
    check_free(output, draft.is_file(), force)
    if draft.is_dir() and output.is_dir():
        return _merge(draft, output)
    draft.replace(output.resolve())
    return {}


def _merge(draft: Path, output: Path) -> dict[Path, Path]:
    """Exchange the files of an earlier export for the draft's. On failure, every file returns."""
    renamed = {}
    with ExitStack() as undo:

        def move(source: Path, target: Path) -> None:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            undo.callback(target.replace, source)

        # The manifest arrives first, so that even after a kill the folder is known as an export.
        names = sorted(_files_in(draft), key=lambda name: name != MANIFEST)
        for name in _unchanged_files(output):
            move(output / name, draft.with_name("replaced") / name)
        for name in names:
            if (output / name).exists() or (output / name).is_symlink():
                # The suffix changes, so that no server takes the file for weights.
                renamed[output / name] = unused_path(output, f"{name}.kept")
                move(output / name, renamed[output / name])
            move(draft / name, output / name)
        undo.pop_all()
    return renamed


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def gguf_name(model: str, patch_id: str) -> str:
    return f"{Path(model).name or 'model'} {_GGUF_MARK} {patch_id[:8]}"


def _is_export(path: Path) -> bool:
    if path.is_dir():
        return (path / MANIFEST).is_file()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_GGUF_HEAD_BYTES)
    return head.startswith(b"GGUF") and _GGUF_MARK.encode() in head


def _files_in(folder: Path) -> list[str]:
    """Relative paths. An export holds no links, so a link is always the user's."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sorted(file.relative_to(folder).as_posix() for file in files)


def _write_manifest(folder: Path) -> None:
    sums = {name: _sha256(folder / name) for name in _files_in(folder) if name != MANIFEST}
    (folder / MANIFEST).write_text(json.dumps({"sha256": sums}, indent=1) + "\n", encoding="utf-8")


def _unchanged_files(export: Path) -> list[str]:
    """The files of an earlier export that are as its manifest lists them. An empty folder has none."""
    if MANIFEST not in (files := _files_in(export)):
        return []
    sums = _read_manifest(export / MANIFEST)
    names = [name for name in files if name in sums and sums[name] == _sha256(export / name)]
    # The manifest goes last, so that even after a kill the folder is known as an export.
    return [*names, MANIFEST]


def _read_manifest(file: Path) -> dict[str, str]:
    fields = parse_json(file.read_text(encoding="utf-8", errors="replace"), str(file))
    if not isinstance(fields, dict) or not isinstance(fields.get("sha256"), dict):
        raise InputError(f"{file} is damaged, so the earlier export's files are unknown. Name a new output.")
    return fields["sha256"]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def known_homes(model: Any) -> list[Path]:
    """Where the source lies, as far as that can be told before torch is imported."""
    from huggingface_hub import constants

    name = str(model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", ""))
    if name and Path(name).exists():
        return [Path(name)]
    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    return [cached] if cached.is_dir() else []
