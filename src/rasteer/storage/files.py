"""Writing files whole or not at all, and reading and hashing what was stored."""

import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from rasteer.errors import InputError

# An object in a format that others define, or that a user may have typed.
JsonObject = dict[str, Any]

_OWNER_ONLY = 0o600


def expanded(path: str | os.PathLike) -> Path:
    """With `~` as the home folder. `Path.expanduser` raises for a file named like `~rows.csv`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def staged(target: Path, private: bool = False) -> Iterator[Path]:
    """Yield an unused path beside `target`; the file made there replaces `target` on success.

    A `private` file is readable by its owner alone, from its first byte.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if private:
            draft.touch(_OWNER_ONLY)
        yield draft
        if private:  # A writer may have put a new file in its place.
            draft.chmod(_OWNER_ONLY)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text whole, or leave `path` as it was. Only its owner can read it."""
    write_files(path.parent, {path.name: text}, private=[path.name])


def append_line(path: Path, line: str) -> None:
    """To a file that only its owner can read. The line is on disk when this returns."""
    path.touch(_OWNER_ONLY)
    with path.open("r+b") as file:
        # An editor may have left the last line without its end.
        file.seek(max(0, path.stat().st_size - 1))
        start = "" if file.read() in (b"", b"\n") else "\n"
        file.write(f"{start}{line}\n".encode())
        file.flush()
        os.fsync(file.fileno())


def write_files(folder: Path, files: Mapping[str, str | bytes], private: Container[str] = ()) -> None:
    """Every file is written in full before any replaces an earlier one. The first is the last to arrive."""
    with ExitStack() as drafts:
        for name, content in files.items():
            data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
            drafts.enter_context(staged(folder / name, name in private)).write_bytes(data)


def parse_json(text: str, where: str) -> Any:
    """Parse a stored file. A repeated key is refused, since one of its values would be lost."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, times in Counter(key for key, _ in pairs).items():
            if times > 1:
                raise InputError(f'{where} gives "{key}" more than once.')
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}.") from error


def digest(*parts: object) -> str:
    """A short stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


@contextmanager
def locked(lock: Path, timeout: float = -1) -> Iterator[None]:
    """Hold the file `lock`, and delete it afterwards. The system frees the lock of a killed process."""
    with FileLock(lock, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes it on release instead.
                lock.unlink()


def unused_path(folder: Path, stem: str, suffix: str = "") -> Path:
    return next(path for number in count(1) if not (path := folder / f"{stem}-{number}{suffix}").exists())
