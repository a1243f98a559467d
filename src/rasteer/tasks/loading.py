"""Loads tasks, prompts and text to keep, from wherever the user has them."""

import difflib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from rasteer.errors import InputError
from rasteer.tasks.built_in.code_closers import code_closers
from rasteer.tasks.built_in.generated import arithmetic, parens
from rasteer.tasks.files import PathLike, read_lines, read_text
from rasteer.tasks.readers.formats import Records, read_file, read_unless_plain_text
from rasteer.tasks.readers.objects import read_object
from rasteer.tasks.records import PROMPT_FIELDS, is_empty, read_example, read_fields, read_row
from rasteer.tasks.review import review
from rasteer.tasks.rows import Prompt, Row, Task
from rasteer.tasks.splitting import assign_groups, assign_splits
from rasteer.tasks.values import as_text

BUILT_IN = ("parens", "arithmetic", "code-closers")

T = TypeVar("T")


def load_task(source: Any, *, seed: int = 0, source_folder: PathLike | None = None) -> Task:
    """Read a file, a built-in's name, a list of dicts, a DataFrame, a Dataset or a DatasetDict.

    `source_folder` holds the Python code that `code-closers` mines. Nothing is logged: doubts about
    the rows are in `Task.warnings`.
    """
    if source_folder is not None and not (_is_built_in(source) and source == "code-closers"):
        raise InputError("A source folder applies only to the built-in task code-closers.")
    if isinstance(source, Task):
        return source
    columns: set[str] = set()
    rows = _built_in(source, seed, source_folder) if _is_built_in(source) else _read_rows(source, columns)
    rows = assign_splits(assign_groups(rows), seed)
    return Task(_name(source), tuple(rows), tuple(review(rows, columns)))


def load_prompts(source: Any) -> list[tuple[Prompt, str]]:
    """Prompts, each with where it is: from any source of a task, strings, or the lines of plain text."""
    if isinstance(source, Task) or _is_built_in(source):
        return [(row.prompt, row.where) for row in load_task(source).rows]
    return _convert(source, _records_or_text(source, _lines), _prompt)


def load_keep(source: Any) -> list[str | Row]:
    """Passages and task rows on which the model is to stay as it is. Blank lines part a file's passages."""
    if isinstance(source, Task) or _is_built_in(source):
        return list(load_task(source).rows)
    return _convert(source, _records_or_text(source, _passages), _kept)


def _is_built_in(source: object) -> bool:
    return isinstance(source, str) and source in BUILT_IN


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _name(source: object) -> str:
    return str(source) if _is_path(source) else "rows"


def _built_in(name: str, seed: int, source_folder: PathLike | None) -> list[Row]:
    if name == "code-closers":
        return code_closers(seed, source_folder)
    return parens(seed) if name == "parens" else arithmetic(seed)


def _read_rows(source: Any, columns: set[str]) -> list[Row]:
    """The source's rows; the names of their fields are added to `columns`."""

    def read(record: object, where: str) -> Row:
        fields = read_fields(record)
        columns.update(fields)
        return read_row(fields, where)

    if isinstance(source, str) and re.fullmatch(r"[\w-]{0,100}", source) and not Path(source).is_file():
        guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(source, BUILT_IN, 1))
        raise InputError(f"{source!r} is neither a file nor a built-in task ({', '.join(BUILT_IN)}).{guess}")
    return _convert(source, read_file(Path(source)) if _is_path(source) else read_object(source), read)


def _convert(source: object, records: Records, read: Callable[[object, str], T]) -> list[T]:
    items = []
    for record, where in records:
        if is_empty(record):
            continue
        try:
            items.append(read(record, where))
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
    if not items:
        raise InputError(
            f"{source} is empty: it holds no rows." if _is_path(source) else "There are no rows."
        )
    return items


def _records_or_text(source: Any, read_plain_text: Callable[[Path], Records]) -> Records:
    if not _is_path(source):
        return read_object(source)
    return read_unless_plain_text(Path(source)) or read_plain_text(Path(source))


def _lines(path: Path) -> Iterator[tuple[object, str]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield line.removesuffix("\n"), f"{path}, line {number}"


def _passages(path: Path) -> Iterator[tuple[object, str]]:
    for number, passage in enumerate(re.split(r"\n(?:[^\S\n]*\n)+", read_text(path)), 1):
        if passage.strip():
            yield passage.strip("\n"), f"{path}, passage {number}"


def _prompt(record: object, where: str) -> tuple[Prompt, str]:
    if isinstance(record, Prompt):
        return record, where
    prompt, _, _ = read_example(read_fields({"prompt": record} if isinstance(record, str) else record))
    return prompt, where


def _kept(record: object, where: str) -> str | Row:
    if isinstance(record, str):
        return as_text(record, "passage")
    fields = read_fields(record)
    if "text" in fields and not any(name in fields for name in PROMPT_FIELDS):
        return as_text(fields["text"], "text")
    row = read_row(fields, where)
    return replace(row, group=row.group or "all", split=row.split or "train")
