"""Loads tasks, prompts and text to keep, from wherever the user has them."""

import difflib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rasteer.errors import InputError, log
from rasteer.tasks.built_in.code_closers import code_closers
from rasteer.tasks.built_in.generated import arithmetic, parens
from rasteer.tasks.built_in.tickets import tickets
from rasteer.tasks.fields import ColumnOption, Columns, Records
from rasteer.tasks.files import PathLike
from rasteer.tasks.layouts import joined
from rasteer.tasks.readers import formats
from rasteer.tasks.readers.objects import read_object
from rasteer.tasks.reading import Reader
from rasteer.tasks.records import as_chat
from rasteer.tasks.rows import Prompt, Row, Task
from rasteer.tasks.splitting import assign_groups, assign_splits
from rasteer.tasks.warnings import warnings_about

BUILT_IN = ("parens", "arithmetic", "code-closers", "tickets")


def load_task(
    source: Any,
    *,
    seed: int = 0,
    source_folder: PathLike | None = None,
    chat: bool = False,
    column: ColumnOption = None,
    answers: bool = True,
) -> Task:
    """Read a file, a built-in's name, a list of dicts, a DataFrame, a Dataset or a DatasetDict.

    `source_folder` holds the Python code that `code-closers` mines. `chat` makes each raw prompt a user
    turn. `column` reads fields from columns of other names: {"prompt": "question"} or ["prompt=question"].
    Without `answers`, rows need none and all get the answer "", and lines of plain text are prompts.
    Nothing is logged: doubts about the rows are in `Task.warnings`.
    """
    if source_folder is not None and not (_is_built_in(source) and source == "code-closers"):
        raise InputError("A source folder applies only to the built-in task code-closers.")
    columns = Columns.parse(column)
    if columns.pairs and _is_built_in(source):
        raise InputError("--column applies to your own rows, not to a built-in task.")
    reader = Reader(_name(source), columns, chat)
    if _is_built_in(source):
        rows = _built_in(source, seed, source_folder)
    else:
        _refuse_unknown_name(source)
        records = _records(
            source, columns, formats.read_file if answers or columns.pairs else formats.read_prompts
        )
        rows = list(reader.read(joined(records), reader.rows if answers else reader.unanswered))
        reader.check_columns()
    marked = frozenset(row.split for row in rows if row.split)
    rows = assign_splits(assign_groups([_as_asked(row, chat, answers) for row in rows]), seed)
    return Task(
        reader.name, tuple(rows), (*reader.notes.warnings(), *warnings_about(rows, reader.names)), marked
    )


def stream_prompts(
    source: Any, *, chat: bool = False, column: ColumnOption = None
) -> Iterator[tuple[Prompt, str]]:
    """A log's prompts, one at a time, each with where it is. A chat gives one for each of its replies.

    A `column` pair that names no column of the log is ignored, since it may be meant for the task.
    Rows that no text model can be fed are skipped, and a warning at the end counts them.
    """
    if _is_built_in(source):
        yield from ((row.prompt, row.where) for row in load_task(source, chat=chat).rows)
        return
    columns = Columns.parse(column)
    reader = Reader(_name(source), columns, chat)
    for row in reader.read(_records(source, columns, formats.read_prompts), reader.traffic):
        yield (as_chat(row) if chat else row).prompt, row.where
    _log_notes(reader)


def load_keep(source: Any, chat: bool = False) -> list[str | Row]:
    """Passages and task rows on which the model is to stay as it is. Blank lines part a file's passages."""
    if _is_built_in(source):
        return list(load_task(source, chat=chat).rows)
    reader = Reader(_name(source), Columns(), chat)
    kept = list(reader.read(joined(_records(source, Columns(), formats.read_passages)), reader.passages))
    _log_notes(reader)
    return [as_chat(item) if chat and isinstance(item, Row) else item for item in kept]


def _log_notes(reader: Reader) -> None:
    for warning in reader.notes.warnings():
        log.warning("%s", warning)


def _as_asked(row: Row, chat: bool, answers: bool) -> Row:
    if row.answer and not answers:
        columns = {**row.columns, "answer": row.answer}
        row = replace(row, answer="", distractors=(), alternatives=(), columns=columns)
    return as_chat(row) if chat else row


def _is_built_in(source: object) -> bool:
    return isinstance(source, str) and source in BUILT_IN


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _name(source: object) -> str:
    return str(source) if _is_path(source) else "rows"


def _built_in(name: str, seed: int, source_folder: PathLike | None) -> list[Row]:
    if name == "tickets":
        return tickets()
    if name == "code-closers":
        return code_closers(seed, source_folder)
    return parens(seed) if name == "parens" else arithmetic(seed)


def _refuse_unknown_name(source: Any) -> None:
    is_name = isinstance(source, str) and re.fullmatch(r"[\w-]{0,100}", source)
    if is_name and not (source and Path(source).exists()):
        guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(source, BUILT_IN, 1))
        raise InputError(f"{source!r} is neither a file nor a built-in task ({', '.join(BUILT_IN)}).{guess}")


def _records(source: Any, columns: Columns, read: Callable[[Path, Columns], Records]) -> Records:
    return read(Path(source), columns) if _is_path(source) else read_object(source)


def read_passages(source: Any) -> list[str | Row]:
    """As `load_keep`, but in plain text with no blank line to part paragraphs, each line is a passage."""
    if not _is_path(source):
        return load_keep(source)
    passages = load_keep(Path(source))
    is_plain = formats.read_unless_plain_text(Path(source)) is None
    if is_plain and len(passages) == 1 and isinstance(passages[0], str):
        return [line for line in passages[0].split("\n") if line.strip()]
    return passages
