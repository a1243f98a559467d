"""The regression suite: rows that a patch gets right, kept in a file beside it and never in an export."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from rasteer.commands.shared.folder import REGRESSIONS, read_stored, validating
from rasteer.commands.shared.result import Unlisted
from rasteer.config.shared import Match
from rasteer.errors import InputError
from rasteer.patches.patch import PATCH_FILE
from rasteer.storage import JsonObject, expanded
from rasteer.tasks import SPLITS, Row, Rule, load_task
from rasteer.tasks.rules.choosing import restore_rule

# Format 1 is the same without rules.
FORMAT = 2


@dataclass(frozen=True)
class Suite:
    """One task's rows, as the records of a task file, and the measure by which they were right.

    That is `rule`, if it names one. Its code runs only if the user has `named` the same rule again.
    `guarded` has the templates of the logged prompts that guarded its repair, which `check` leaves out.
    """

    task: str
    match: Match
    records: list[JsonObject]
    rule: tuple[str, ...] = ()
    max_new_tokens: int | None = None
    guarded: tuple[str, ...] = ()
    named: Unlisted[Any] = field(default=None, compare=False, repr=False)

    @property
    def can_run(self) -> bool:
        return not self.rule or self.restored_rule() is not None

    def restored_rule(self) -> Rule | None:
        return restore_rule(self.rule, self.named if isinstance(self.named, Rule) else None)

    def rows(self) -> list[Row]:
        if not self.records:
            return []
        # Loading would deal some train rows to dev if there were none, so they get their own splits back.
        as_dev = [record | {"split": "dev"} for record in self.records]
        try:
            loaded = load_task(as_dev, answers=not self.rule).rows
        except InputError as error:
            raise InputError(f"{REGRESSIONS} is damaged, in the suite of {self.task}: {error}") from error
        if len(loaded) != len(self.records):
            raise InputError(
                f"{REGRESSIONS} is damaged: the suite of {self.task} has a blank or repeated row."
            )
        # A row that was added by hand has no split. No patch was trained on it, so it is a test row.
        splits = [record["split"] if record.get("split") in SPLITS else "test" for record in self.records]
        return [
            replace(row, split=split, where=f"{REGRESSIONS}, {self.task}, row {number}")
            for number, (row, split) in enumerate(zip(loaded, splits, strict=True), 1)
        ]


def without_rows(suites: Sequence[Suite], requests: Sequence[str]) -> list[Suite]:
    """Each request is TASK or TASK:ROW,ROW. An emptied suite stays, to show that it was not mislaid."""
    dropped: dict[str, set[int]] = {suite.task: set() for suite in suites}
    sizes = {suite.task: len(suite.records) for suite in suites}
    for request in requests:
        task, _, numbers = (request, "", "") if request in sizes else request.rpartition(":")
        if task not in sizes:
            names = ", ".join(sizes) or "there are none, since no suite lies beside a --patch"
            raise InputError(f"--drop-rows {request} names none of the earlier tasks: {names}.")
        every_row = range(1, sizes[task] + 1)
        if request == task:
            numbers = ",".join(map(str, every_row))
        elif not all(n.strip().isdecimal() and int(n) in every_row for n in numbers.split(",")):
            raise InputError(f"--drop-rows {request}: give row numbers from 1 to {sizes[task]}, with commas.")
        dropped[task].update(map(int, filter(None, numbers.split(","))))
    return [
        replace(suite, records=[r for n, r in enumerate(suite.records, 1) if n not in dropped[suite.task]])
        for suite in suites
    ]


def suites_to_json(suites: list[Suite]) -> str:
    stored = TypeAdapter(list[Suite]).dump_python(suites, exclude_defaults=True)
    return json.dumps({"format": FORMAT, "suites": stored}, indent=1) + "\n"


def suites_beside(patch: Any) -> list[Suite]:
    """Those in the folder of a patch.json. A patch in memory, or under another name, has none."""
    if not isinstance(patch, str | os.PathLike):
        return []
    path = expanded(patch)
    file = (path if path.is_dir() else path.parent) / REGRESSIONS
    if not file.exists() or not (path.is_dir() or path.name == PATCH_FILE):
        return []
    with validating(file):
        return TypeAdapter(list[Suite]).validate_python(read_stored(file, FORMAT).get("suites"))
