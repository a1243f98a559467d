"""What a repair did, or why there is none."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from rasteer.diagnosis.records import Failures, PatchParts
from rasteer.measure.records import (
    Content,
    Coverage,
    Evidence,
    Exchange,
    Facts,
    FreeGeneration,
    Kept,
    OverProduction,
    Reason,
    Ship,
    SuiteScore,
)
from rasteer.measure.traffic.records import TrafficChanges, Triggers
from rasteer.patches.patch import Patch
from rasteer.results import records
from rasteer.results.base import Unlisted
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.evaluation import Evaluation
from rasteer.results.folder import PATCH, REVIEW, Saved
from rasteer.results.regressions import REGRESSIONS, Suite, suites_beside, suites_to_json
from rasteer.selection.ship import Measurements, Tally, decide, review, sentences, veto
from rasteer.storage import JsonObject
from rasteer.tasks import read_text

_MEASURED = {measure.name for measure in fields(Measurements)}


@dataclass(frozen=True, repr=False)
class Repair(Saved):
    """docs/formats.md describes each field. Without a repair, `patch`, `after` and `kl` are None."""

    kind = "repair"

    repaired: bool
    reason: str | None
    message: str
    advice: list[str]
    split: str
    before: Evaluation
    options: records.RunOptions
    command: str
    diagnosis: Diagnosis
    ship: Ship = "no"
    reasons: list[Reason] = field(default_factory=list)
    caveats: list[Reason] = field(default_factory=list)
    coverage: Coverage | None = None
    after: Evaluation | None = None
    kl: float | None = None
    fixed: int | None = None
    broken: int | None = None
    size: records.PatchSize | None = None
    verdict: Evidence | None = None
    over_production: OverProduction | None = None
    generation: FreeGeneration | None = None
    everyday: list[Exchange] = field(default_factory=list)
    facts: Facts | None = None
    kept: Kept | None = None
    traffic: TrafficChanges | None = None
    triggers: Triggers | None = None
    content: Content | None = None
    review: Unlisted[str] = ""
    candidates: list[records.CandidateRecord] = field(default_factory=list)
    examples: dict[str, list[records.SampleRow]] = field(default_factory=dict)
    passages: list[records.ChangedPassage] = field(default_factory=list)
    leading_gains: list[records.LeadingGain] = field(default_factory=list)
    failures_before: Failures | None = None
    failures_after: Failures | None = None
    parts: PatchParts | None = None
    earlier: list[SuiteScore] = field(default_factory=list)
    suites: Unlisted[list[Suite]] = field(default_factory=list)
    template: JsonObject = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    patch: Unlisted[Patch | None] = None
    folder: Path | None = None

    @property
    def all_warnings(self) -> list[str]:
        return [*self.warnings, *self.diagnosis.skipped_warnings]

    @property
    def is_unproved(self) -> bool:
        """Whether the patch was trained on every row that it was tried on."""
        return any(reason["kind"] == "unproved" for reason in self.reasons)

    @property
    def other_warnings(self) -> list[str]:
        """Those that are not among the `reasons`."""
        reasons = list(map(sentences, self.reasons))
        return [warning for warning in self.all_warnings if warning not in reasons]

    @property
    def measurements(self) -> Measurements:
        """What `ship` is decided from. Fields of the same name are passed on as they are."""
        if not self.repaired:
            return Measurements([veto(self.reason or "", self.message, " ".join(self.advice)), *self.caveats])
        before, after = self.before, self.after
        assert after and self.fixed is not None and self.broken is not None
        errors = round((1 - before.accuracy) * before.rows)
        test = Tally("test rows", before.rows, errors, self.fixed, self.broken)
        return Measurements(
            **{name: value for name, value in vars(self).items() if name in _MEASURED},
            given=self.caveats,
            test=test if self.split == "test" else None,
            fallen_groups={
                name: (share, after.groups[name])
                for name, share in before.groups.items()
                if after.group_intervals[name][1] < share - 0.05
            },
            max_kl=self.options["max_kl"],
        )

    def judged(self) -> Self:
        """With `ship` and its `reasons`."""
        ship, reasons = decide(self.measurements)
        return replace(self, ship=ship, reasons=reasons)

    def to_frame(self) -> Any:
        """A pandas DataFrame of every component, with its scores and its gain."""
        frame = self.diagnosis.to_frame()
        gains = self.patch.gains if self.patch else {}
        return frame.assign(gain=[gains.get(name, 1.0) for name in frame["name"]])

    def files(self) -> dict[str, str | bytes]:
        files = self.diagnosis.files()
        if self.patch:
            files |= self.patch.files()
        if self.suites:
            files[REGRESSIONS] = suites_to_json(self.suites)
        if self.review:
            files[REVIEW] = self.review
        return files

    @classmethod
    def from_stored(cls, fields: JsonObject, folder: Path) -> Self:
        unlisted = {
            "diagnosis": replace(Diagnosis.from_stored(fields["diagnosis"], folder), folder=None),
            "patch": Patch.load(folder / PATCH) if fields["repaired"] else None,
            "suites": suites_beside(folder),
            "review": read_text(folder / REVIEW) if (folder / REVIEW).is_file() else "",
        }
        stored = super().from_stored(fields | unlisted, folder)
        return stored if "ship" in fields else stored._judged_late()

    def _judged_late(self) -> Self:
        """For a result from before there was `ship`. It keeps its patch, so a veto becomes a review."""
        coverage: Coverage = {"one_answer": False, "new_task": False}
        judged = replace(self, coverage=coverage).judged()
        if not (self.repaired and judged.ship == "no"):
            return judged
        reasons = [review(r["kind"], r["finding"], r["remedy"], r["harm"]) for r in judged.reasons]
        return replace(judged, ship="review", reasons=reasons)
