"""The regression suite: rows that a patch gets right, kept in a file beside it and never in an export."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rasteer.config.shared import Match
from rasteer.errors import InputError
from rasteer.patches.patch import PATCH_FILE
from rasteer.storage import parse_json
from rasteer.tasks import Row, load_task, read_text, row_to_record

REGRESSIONS = "regressions.json"
FORMAT = 1


@dataclass(frozen=True)
class Suite:
    """One task's rows, as the records of a task file, and the measure by which they were right."""

    task: str
    match: Match
    records: list[dict[str, Any]]

    @classmethod
    def of(cls, task: str, match: Match, rows: list[Row]) -> "Suite":
        return cls(task, match, list(map(row_to_record, rows)))

    def rows(self) -> list[Row]:
        # Loading would deal some train rows to dev if there were none, so they get their own splits back.
        loaded = load_task([record | {"split": "dev"} for record in self.records]).rows
        return [
            replace(row, split=record["split"], where=f"{REGRESSIONS}, {self.task}, row {number}")
            for number, (row, record) in enumerate(zip(loaded, self.records, strict=True), 1)
        ]


def suites_to_json(suites: list[Suite]) -> str:
    return json.dumps({"format": FORMAT, "suites": list(map(vars, suites))}, indent=1) + "\n"


def suites_beside(patch: Any) -> list[Suite]:
    """Those in the folder of a patch.json. A patch in memory, or under another name, has none."""
    if not isinstance(patch, str | os.PathLike):
        return []
    path = Path(patch).expanduser()
    file = (path if path.is_dir() else path.parent) / REGRESSIONS
    if not file.exists() or not (path.is_dir() or path.name == PATCH_FILE):
        return []
    fields = parse_json(read_text(file), str(file))
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(
            f"{file} is not a regression suite of format {FORMAT}. If a later rasteer wrote it, upgrade."
        )
    try:
        return TypeAdapter(list[Suite]).validate_python(fields.get("suites"))
    except ValidationError as error:
        raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}.") from error
