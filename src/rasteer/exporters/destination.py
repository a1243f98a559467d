"""Where an export may be written, and writing it whole or not at all. No torch."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rasteer.errors import InputError, RasteerError
from rasteer.storage import staged

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


def check_free(output: Path, is_file: bool, force: bool) -> None:
    """An empty folder counts as free, since nothing in it can be lost."""
    if is_file and output.is_dir():
        raise InputError(f"{output} is a folder. Name the file to write, such as {output / 'model.gguf'}.")
    if Path.cwd().is_relative_to(output.resolve()):
        raise InputError(
            f"The export would replace {output}, which holds the current folder. Name a new one."
        )
    is_taken = any(output.iterdir()) if output.is_dir() else output.exists()
    if is_taken and not force:
        raise InputError(f"{output} exists already. Name another output, or pass --force to replace it.")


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
def drafting(output: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the path to write, which becomes `output` on success, and a scratch folder.

    Scratch files can be as large as the model, so they lie beside the output: /tmp is often small.
    """
    try:
        with staged(output) as draft, TemporaryDirectory(".partial", ".rasteer-", draft.parent) as scratch:
            yield draft, Path(scratch)
    except OSError as error:
        kind = InputError if error.errno in _UNWRITABLE else RasteerError
        raise kind(f"Could not export to {output}, and nothing was written there: {error}") from error


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
