"""From a source's records to rows: columns, then layouts, then the replies to learn."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from rasteer.errors import InputError
from rasteer.tasks.answers import SEVERAL_ANSWERS, read_answers, read_rules
from rasteer.tasks.fields import (
    ANSWER_FIELDS,
    OPTIONAL_FIELDS,
    PROMPT_FIELDS,
    Columns,
    Fields,
    Keys,
    Records,
    TableRow,
    has,
    listed_names,
    without,
)
from rasteer.tasks.layouts import in_native_fields, unbundled
from rasteer.tasks.logged import is_logged
from rasteer.tasks.logged_prompts import LoggedPrompts
from rasteer.tasks.notes import Notes, SkippedRowError
from rasteer.tasks.records import (
    is_empty,
    needs_chat,
    read_fields,
    read_prompt,
    read_row,
    system_turn,
    with_turns,
    without_logged_reply,
)
from rasteer.tasks.replies import logged_reply
from rasteer.tasks.rows import Row
from rasteer.tasks.targets import Targets
from rasteer.tasks.values import as_data, as_text, decoded

T = TypeVar("T")

_NATIVE_FIELDS = (*PROMPT_FIELDS, *ANSWER_FIELDS, *OPTIONAL_FIELDS, "validate", "other_columns")
_SYSTEM_PATHS = (
    *("instructions", "system_instruction", "system_instructions", "system_prompt", "system_message"),
    *("config.system_instruction", "response.instructions"),
)
_REPLY_FIELDS = ("answer", "completion", "target", "chosen", "response")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*\Z""", re.DOTALL)
_CHOICES = re.compile(r"""\s*\{\s*["']choices["']\s*:\s*\[\s*["']""")
# Rows with answers seldom need their other columns, so a long one is not worth its memory.
_LONGEST_COLUMN = 1000
# The user can look over this many skipped rows, so they never stop a file.
_FEW_SKIPPED = 7


class Reader:
    """Reads the records of one source. `name` is what messages call it; `names` gathers its fields' names."""

    def __init__(self, name: str, columns: Columns, chat: bool = False) -> None:
        self.name, self.notes = name, Notes()
        self.names: set[str] = set()
        self._columns, self._chat = columns, chat
        self._unmatched = set(columns.pairs)
        self._targets, self._logged_prompts = (
            Targets(self.notes, columns.answer_is_logged),
            LoggedPrompts(self.notes),
        )

    def read(self, records: Records, convert: Callable[[object], list[T]]) -> Iterator[T]:
        """What `convert`, one of the methods below, makes of each record."""
        used = 0
        for record, where in unbundled(records, self._columns):
            self.notes.where, items = where, []
            try:
                with self._skipping(False):
                    if isinstance(record, SkippedRowError):
                        raise record
                    items = [] if is_empty(record) else convert(record)
            except InputError as error:
                raise InputError(f"{where}: {error}") from error
            used += bool(items)
            yield from items
        self._check_enough(used)

    def _check_enough(self, used: int) -> None:
        reasons = " ".join([self.notes.first_error, *self.notes.warnings()]).strip()
        if not used and reasons:
            raise InputError(f"{self.name}: every row was skipped, so none is left. {reasons}")
        if not used and self.name == "rows":
            raise InputError("There are no rows.")
        if not used:
            raise InputError(f"{self.name} is empty: it holds no rows.")
        if self.notes.lost > max(used, _FEW_SKIPPED):
            raise InputError(
                f"{self.name}: most rows were skipped, so the {used:,} that are left may not stand for them. "
                f"To use those, put them in a file of their own. {reasons}"
            )

    @contextmanager
    def _skipping(self, is_log: bool) -> Iterator[None]:
        """A fault in a row that the user wrote is theirs to fix. One in a log costs only that row."""
        try:
            yield
        except InputError as error:
            if not is_log and not isinstance(error, SkippedRowError):
                raise
            self.notes.skip(error)

    def check_columns(self) -> None:
        """Refuse what only the whole source shows to be wrong."""
        self._targets.check_labels()
        if self._unmatched:
            raise InputError(
                f"--column {'='.join(min(self._unmatched))} names no column of {self.name}, "
                f"whose others are {listed_names(sorted(self.names))}."
            )

    def rows(self, record: object) -> list[Row]:
        """A row for each reply that the record teaches."""
        given = read_fields(record)
        fields = self._renamed(given, self._columns)
        if has(given, "label") and self._columns.displaces_label and "label" not in fields:
            self._targets.watch_label(given["label"], fields["answer"])
        if isinstance(record, TableRow):
            fields = self._with_listed_answers(fields)
        columns, rows = _other_columns(given, _LONGEST_COLUMN), []
        prepared = None
        with self._skipping(is_logged(fields)):
            prepared = self._prepared(fields, given)
        for target in self._targets.of(prepared) if prepared else ():
            with self._skipping(is_logged(target)):
                row = read_row(target, given, self.notes)
                rows.append(replace(row, columns=columns if row.answer else _other_columns(given)))
        return rows

    def unanswered(self, record: object) -> list[Row]:
        """The record's prompt, however its reply was rated. Any answer joins its other columns."""
        given = read_fields({"prompt": record} if isinstance(record, str) else record)
        fields = self._renamed(given, self._columns)
        with self._skipping(is_logged(fields)):
            fields = self._prepared(fields, given, needs_answer=False)
            return [_without_answer(fields, given, self.notes.where)]
        return []

    def traffic(self, record: object) -> list[Row]:
        """A prompt for each of a chat's replies, and for its unanswered end. Answers are not even read."""
        given = read_fields({"prompt": record} if isinstance(record, str) else record)
        with self._skipping(True):
            fields = self._renamed(given, self._columns.for_prompts(given))
            return self._logged_prompts.rows(self._prepared(fields, given, needs_answer=False))
        return []

    def passages(self, record: object) -> list[str | Row]:
        """Text to keep as it is, or task rows."""
        if isinstance(record, str):
            return [as_text(record, "passage")]
        fields = read_fields(record)
        if "text" in fields and not any(name in fields for name in PROMPT_FIELDS):
            return [as_text(fields["text"], "text")]
        rows = [row for row in self.rows(record) if row.answer]
        return [replace(row, group=row.group or "all", split=row.split or "train") for row in rows]

    def _renamed(self, given: Fields, columns: Columns) -> Fields:
        self._unmatched.intersection_update(columns.unmatched(given) if self._unmatched else ())
        self.names.update(fields := columns.rename(given))
        # A named column of a table or a trace may hold a whole request or response, as JSON text.
        for name, _ in columns.pairs:
            if name in ("prompt", "messages") and Keys(fields[name]).get("messages", "contents"):
                fields[name] = decoded(fields[name])
            elif name in ANSWER_FIELDS and name != "chosen":
                fields[name] = logged_reply(fields[name]) or fields[name]
        return fields

    def _prepared(self, fields: Fields, given: Fields, needs_answer: bool = True) -> Fields:
        fields = with_turns(in_native_fields(fields), given)
        if needs_answer and has(fields, "unjudged"):
            raise SkippedRowError(fields["unjudged"])
        instructions = Keys(fields).at(*_SYSTEM_PATHS)
        return fields if instructions is None else self._with_instructions(fields, instructions)

    def _with_instructions(self, fields: Fields, instructions: object) -> Fields:
        """Instructions beside a chat are its system turn. Beside raw text they might be an annotator's."""
        turns, system = fields["messages"], system_turn(instructions)
        existing = [system_turn(fields["system"])] if has(fields, "system") else turns[:1]
        existing = [turn for turn in existing if turn.message["role"] == "system"]
        if existing and existing[0].message["content"] == system.message["content"]:
            return fields
        if not existing and (turns or self._chat or fields.get("is_request") or needs_chat(fields)):
            return fields | {"system": instructions}
        if turns and has(fields, "instructions") and not has(fields, "system"):
            # The Responses API feeds both.
            return fields | {"messages": [system, *turns]}
        self.notes.add("a column of instructions is ignored. To feed it, pass --column system=NAME.")
        return fields

    def _with_listed_answers(self, fields: Fields) -> Fields:
        """pandas writes a list into a cell with Python's quotes. With JSON's, the text may be the reply."""
        if has(fields, "ideal"):
            fields = fields | {"ideal": decoded(fields["ideal"])}
        for name in ANSWER_FIELDS:
            cell = fields.get(name)
            if not isinstance(cell, str) or not (_LIST_OF_TEXTS.match(cell) or _CHOICES.match(cell)):
                continue
            if re.match(r'\s*\[\s*"', cell):
                self.notes.add(
                    f"the {name} looks like a list, and is learnt as text. "
                    "If each item is a right answer, name the column answers, or pass --column answers=NAME."
                )
            elif not isinstance(answers := decoded(cell), str):
                fields = fields | {name: answers, "lists_answers": True}
                self.notes.add(f"{SEVERAL_ANSWERS} To learn the cell's text, give the rows as JSONL.")
        return fields


def _without_answer(fields: Fields, given: Fields, where: str) -> Row:
    turns, columns = fields["messages"], _other_columns(given)
    ends_with_reply = bool(turns) and turns[-1].is_reply
    has_reply = ends_with_reply or has(fields, *_REPLY_FIELDS)
    # Beside a reply, a label is a rating or a class, and not the answer.
    if answers := read_answers(without(fields, "label") if has_reply else fields, Notes()):
        fields, columns["answer"] = without_logged_reply(fields, answers[0]), answers[0]
    elif ends_with_reply:
        reply = turns[-1].message
        fields = fields | {"messages": turns[:-1]}
        columns["answer"] = reply if "tool_calls" in reply else reply["content"]
    return replace(read_prompt(fields, where), rules=read_rules(fields), columns=columns)


def _other_columns(given: Fields, longest: int | None = None) -> dict[str, object]:
    columns = without(given, *_NATIVE_FIELDS) | dict(Keys(given.get("other_columns")).mapping)
    names = (name for name in columns if longest is None or len(str(columns[name])) <= longest)
    return {name: _plain(columns[name], name) for name in names}


def _plain(value: object, name: str) -> object:
    """A column that is not read must not stop the run, so one that is not plain data becomes None."""
    try:
        return as_data(value, name)
    except InputError:
        return None
