"""What a repair did, or why there is none."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rasteer.patches.patch import Patch
from rasteer.results.base import Result, known_fields
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.folder import PATCH, REPORT, SCORES, write_folder
from rasteer.results.simple import Evaluation


@dataclass(frozen=True, repr=False)
class Repair(Result):
    """docs/formats.md describes each field. Without a repair, `patch`, `after` and `kl` are None.

    generation: `prompts`, `tokens`, `degraded`; `before` and `after` each hold `repetition` and `stopped`.
    examples: lists `fixed`, `broken` and `still_wrong`, of `prompt`, `answer`, `group`, `before`, `after`
        and `respelled`.
    passages: each has `opening`, `tokens`, `token_kl` and `kl`.
    """

    kind = "repair"
    _unlisted = ("patch",)

    repaired: bool
    reason: str | None
    message: str
    advice: list[str]
    split: str
    before: Evaluation
    options: dict[str, Any]
    command: str
    diagnosis: Diagnosis
    after: Evaluation | None = None
    kl: float | None = None
    fixed: int | None = None
    broken: int | None = None
    size: dict[str, int] | None = None
    verdict: dict[str, Any] | None = None
    over_production: dict[str, Any] | None = None
    generation: dict[str, Any] | None = None
    kept: dict[str, Any] | None = None
    candidates: list[dict[str, Any]] = field(default_factory=list)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    passages: list[dict[str, Any]] = field(default_factory=list)
    leading_gains: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    patch: Patch | None = None
    folder: Path | None = None

    def to_frame(self) -> Any:
        """A pandas DataFrame of every component, with its scores and its gain."""
        frame = self.diagnosis.to_frame()
        gains = self.patch.gains if self.patch else {}
        return frame.assign(gain=[gains.get(name, 1.0) for name in frame["name"]])

    def save(self, folder: str | os.PathLike, *, force: bool = False) -> "Repair":
        """Write results.json, report.html, scores.safetensors and any patch.json."""
        from rasteer.report import page

        saved = replace(self, folder=Path(folder))
        files: dict[str, str | bytes] = {REPORT: page(saved), SCORES: self.diagnosis.scores.to_bytes()}
        if self.patch:
            files |= self.patch.files()
        write_folder(Path(folder), saved.to_dict(), files, force)
        return saved

    @classmethod
    def from_stored(cls, fields: dict[str, Any], folder: Path) -> "Repair":
        def evaluation(stored: dict[str, Any] | None) -> Evaluation | None:
            return Evaluation(**known_fields(Evaluation, stored)) if stored else None

        typed = {
            "before": evaluation(fields["before"]),
            "after": evaluation(fields["after"]),
            "diagnosis": replace(Diagnosis.from_stored(fields["diagnosis"], folder), folder=None),
            "patch": Patch.load(folder / PATCH) if fields["repaired"] else None,
            "folder": folder,
        }
        return cls(**known_fields(cls, fields) | typed)
