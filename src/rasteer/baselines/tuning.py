"""Choosing a rival's setting by `repair`'s own rule: the same budget, guard text and race."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

from rasteer.baselines.rival import Rival, Setting
from rasteer.measure.accuracy import Outcome
from rasteer.measure.drift import drifts
from rasteer.measure.examples import Example, hash_examples
from rasteer.measure.guard import Passage, hash_passages
from rasteer.methods.candidates import Brief, Candidate, Race

_ATTEMPTS = 3


def outcomes_of(rival: Rival, setting: Setting, examples: Sequence[Example]) -> list[Outcome]:
    key = "scores", rival.identity(setting), hash_examples(examples)
    stored = rival.bench.ledger.stage(
        "choosing", key, lambda: list(map(astuple, rival.score(setting, examples)))
    )
    return [Outcome(*fields) for fields in stored]


def kls_of(rival: Rival, settings: Sequence[Setting], passages: Sequence[Passage]) -> list[float]:
    def build() -> list[float]:
        return [drift.kl for drift in drifts(rival.bench.runner, passages, list(map(rival.steer, settings)))]

    key = "kl", list(map(rival.identity, settings)), hash_passages(passages)
    return rival.bench.ledger.stage("choosing", key, build)


@dataclass(frozen=True)
class _RivalBrief(Brief):
    rival: Rival = field(kw_only=True)

    def measure(self, candidates: Sequence[Candidate]) -> None:
        if waiting := [candidate for candidate in candidates if not candidate.kl_measured]:
            found = kls_of(self.rival, [c.gains for c in waiting], self.guard.held_out("choose"))
            for candidate, kl in zip(waiting, found, strict=True):
                candidate.kl, candidate.kl_measured = kl, True


class _RivalRace(Race):
    def __init__(self, brief: _RivalBrief, rows: Sequence[Example]) -> None:
        super().__init__(brief, rows)
        self._rival = brief.rival

    def score(self, candidate: Candidate, rows: Sequence[Example]) -> list[Outcome]:
        return outcomes_of(self._rival, candidate.gains, rows)


def tune(rival: Rival) -> dict[str, Any]:
    """`candidates`, and the winner's `setting`, `label`, `dev_accuracy` and `kl`; or else a `note`."""
    bench = rival.bench
    brief = _RivalBrief(bench.runner, bench.guard, bench.match, bench.max_kl, bench.seed, rival=rival)
    candidates = rival.propose(brief)
    chosen, kl = _within_budget(brief, candidates)
    listed = [c.to_dict(bench.match, c is chosen) | {"size": rival.size(c.gains)} for c in candidates]
    if chosen is None:
        return {"candidates": listed, "setting": None, "note": _why_none(brief, candidates)}
    winner = {"setting": chosen.gains, "label": chosen.label, "dev_accuracy": chosen.accuracy(bench.match)}
    return {"candidates": listed, "kl": kl, **winner}


def _within_budget(brief: _RivalBrief, field: list[Candidate]) -> tuple[Candidate | None, float | None]:
    """The race's winner, if it keeps to the budget on text that played no part in choosing it."""
    race = _RivalRace(brief, brief.rival.bench.dev)
    for attempt in range(_ATTEMPTS):
        chosen = race.winner(field)
        if chosen is None or not brief.rival.changes_model:
            return chosen, None
        [kl] = kls_of(brief.rival, [chosen.gains], brief.guard.held_out("verdict", attempt))
        if kl <= brief.max_kl:
            return chosen, kl
        field = [c for c in field if c.kl * kl <= chosen.kl * brief.allowance and c is not chosen]
    return None, None


def _why_none(brief: Brief, candidates: list[Candidate]) -> str:
    changing = [candidate for candidate in candidates if candidate.gains and math.isfinite(candidate.kl)]
    note = f"Nothing fits the KL budget of {brief.max_kl:g}."
    if not changing:
        return note + " No setting both changes the model and has a finite KL."
    mildest = min(changing, key=lambda candidate: candidate.kl)
    return f"{note} The mildest setting, {mildest.label}, has a KL of about {mildest.kl:.2g}."
