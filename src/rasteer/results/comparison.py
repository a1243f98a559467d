"""Methods and their rivals, side by side."""

import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from rasteer.errors import require
from rasteer.results.base import Result, known_fields, plain
from rasteer.results.folder import REPORT, write_folder
from rasteer.results.records import CandidateRecord, ModelRecord, RowTime, TaskRecord
from rasteer.results.simple import Evaluation


@dataclass(frozen=True)
class ComparisonRow:
    """docs/compare.md describes each field. A figure that a row does not have is None.

    status: "done", "over_budget", "not_applicable" or "skipped"; `note` says why.
    kl: on the verdict's guard text. `text_kl` is on the user's text.
    size: how many numbers must be shipped.
    time: `seconds` and `cpu_seconds` from an empty cache, and the same for each of its `parts`.
    generality: for `control` alone: by model and kind, how many components are accurate in 0, 1 ... groups.
    """

    name: str
    status: str
    note: str = ""
    setting: str | None = None
    dev_accuracy: float | None = None
    test: Evaluation | None = None
    kl: float | None = None
    text_kl: float | None = None
    over_production: dict[str, Any] | None = None
    size: int | None = None
    time: RowTime | None = None
    candidates: list[CandidateRecord] = field(default_factory=list)
    generality: dict[str, dict[str, list[int]]] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {own.name: plain(getattr(self, own.name)) for own in fields(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ComparisonRow":
        test = Evaluation(**known_fields(Evaluation, stored["test"])) if stored.get("test") else None
        return cls(**known_fields(cls, stored) | {"test": test})


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """`comparison["lora"]` is the row of that name."""

    kind = "comparison"

    model: ModelRecord
    task: TaskRecord
    options: dict[str, Any]
    command: str
    rows: list[ComparisonRow]
    folder: Path | None = None

    def __getitem__(self, name: str) -> ComparisonRow:
        return {row.name: row for row in self.rows}[name]

    def records(self) -> list[dict[str, Any]]:
        """The table as flat records, one for each row."""
        return [self._record(row) for row in self.rows]

    def _record(self, row: ComparisonRow) -> dict[str, Any]:
        groups, time, produced = (
            row.test.groups if row.test else {},
            row.time or {},
            row.over_production or {},
        )
        return {
            "name": row.name,
            "status": row.status,
            "accuracy": row.test.accuracy if row.test else None,
            **{f"accuracy[{group}]": groups.get(group) for group in self.task["groups"]},
            "kl": row.kl,
            "text_kl": row.text_kl,
            **{f"over_production_{side}": produced.get(side) for side in ("before", "after")},
            "size": row.size,
            **{name: time.get(name) for name in ("seconds", "cpu_seconds")},
            "setting": row.setting,
            "dev_accuracy": row.dev_accuracy,
            "note": row.note,
        }

    def to_frame(self) -> Any:
        """A pandas DataFrame of the table."""
        return require("pandas", "tables", "to_frame").DataFrame(self.records())

    def save(self, folder: str | os.PathLike, *, force: bool = False) -> "Comparison":
        """Write results.json and report.html. `rasteer.load` reads them back."""
        from rasteer.report import page

        saved = replace(self, folder=Path(folder))
        write_folder(Path(folder), saved.to_dict(), {REPORT: page(saved)}, force)
        return saved

    @classmethod
    def from_stored(cls, fields: dict[str, Any], folder: Path) -> "Comparison":
        rows = [ComparisonRow.from_dict(row) for row in fields["rows"]]
        return cls(**known_fields(cls, fields) | {"rows": rows, "folder": folder})
