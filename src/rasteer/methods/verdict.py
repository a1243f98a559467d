"""Making a patch with a method, and putting it to the test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rasteer.errors import log
from rasteer.measure.accuracy import Outcome, score_gains
from rasteer.measure.drift import Drift, drift
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.methods.candidates import HEADROOM, Brief, Candidate, Method, Race, interleaved
from rasteer.methods.evidence import FEWEST_ERRORS, Judge, Standard, distinct

_FOLDS = 4
_ERRORS_TO_CHOOSE_BY = 30
_ATTEMPTS = 3


@dataclass(frozen=True)
class Verdict:
    """With no `reason`, `chosen` is a repair, and `drift` is its effect on `passages`."""

    reason: str | None = None
    message: str = ""
    evidence: dict[str, Any] | None = None
    candidates: list[Candidate] = field(default_factory=list)
    chosen: Candidate | None = None
    passages: list[Passage] = field(default_factory=list)
    drift: Drift | None = None


class Trial:
    def __init__(self, brief: Brief, method: Method, standard: Standard) -> None:
        self._brief, self._method, self._standard = brief, method, standard

    def run(self, train: list[Example], dev: list[Example], has_test: bool) -> Verdict:
        errors = self._errors(dev)
        if not errors and not self._errors(train):
            message = f"The model already gets all {len(train) + len(dev):,} train and dev rows right."
            return Verdict("nothing_to_repair", message)
        few = self._standard.cross_validate_below
        # A small dev part with a handful of errors could not pass the test even if all were fixed.
        if (
            not dev
            or len(distinct(train + dev)) < few
            or (len(distinct(dev)) < few and errors < FEWEST_ERRORS)
        ):
            return self._cross_validated(train + dev, train + dev if has_test else train)
        return self._on_dev(train, dev)

    def _base(self, rows: Sequence[Example]) -> list[Outcome]:
        return score_gains(self._brief.runner, rows, {}, "Scoring the base model")

    def _errors(self, rows: Sequence[Example]) -> int:
        pairs = zip(rows, self._base(rows), strict=True)
        return len(
            distinct([example for example, outcome in pairs if not outcome.correct(self._brief.match)])
        )

    def _on_dev(self, train: list[Example], dev: list[Example]) -> Verdict:
        race = Race(self._brief, dev)
        base = dict(zip(map(id, dev), self._base(dev), strict=True))
        judge = Judge(self._standard, self._brief.match, "dev", race.rows, [base[id(e)] for e in race.rows])
        # Every candidate makes the test stricter, and a few errors cannot tell candidates apart anyway.
        candidates = self._method.propose(train, self._errors(dev) >= _ERRORS_TO_CHOOSE_BY)
        verdict = self._within_budget(race, candidates)
        if verdict.chosen:
            found = judge.weigh(verdict.chosen.outcomes, sum(bool(c.outcomes) for c in candidates))
            verdict = replace(verdict, reason=found.reason, message=found.message, evidence=found.evidence)
        if verdict.reason and (dear := self._best_over_budget(race, candidates)):
            race.run(dear)
            if judge.weigh(dear.outcomes, sum(bool(c.outcomes) for c in candidates)).reason is None:
                return replace(verdict, reason="over_budget", message=self._budget_needed([dear]))
        return verdict

    def _cross_validated(self, rows: list[Example], final: list[Example]) -> Verdict:
        folds = _folds(rows, self._brief.seed)
        if len(folds) < 2:
            return Verdict("chance", "One prompt is too few to show that a repair is more than chance.")
        log.info("There are few rows, so the verdict is cross-validated over %d folds.", len(folds))
        before = [outcome for fold in folds for outcome in self._base(fold)]
        tested = [example for fold in folds for example in fold]
        judge = Judge(self._standard, self._brief.match, "cross-validation", tested, before)
        rests = [[example for fold in folds if fold is not held for example in fold] for held in folds]
        heats = [(Race(self._brief, rest), self._method.propose(rest, False)) for rest in rests]
        winners = [race.winner(candidates) for race, candidates in heats]
        found = judge.weigh(self._held_out(folds, winners), 1)
        if found.reason is None:
            made = self._within_budget(Race(self._brief, final), self._method.propose(final, False))
            return replace(made, evidence=found.evidence)
        dear = [self._best_over_budget(*heat) or winner for heat, winner in zip(heats, winners, strict=True)]
        if dear != winners and judge.weigh(self._held_out(folds, dear), 1).reason is None:
            return Verdict("over_budget", self._budget_needed(list(filter(None, dear))), found.evidence)
        return Verdict(found.reason, found.message, found.evidence)

    def _held_out(self, folds: list[list[Example]], patches: list[Candidate | None]) -> list[Outcome]:
        return [
            outcome
            for fold, patch in zip(folds, patches, strict=True)
            for outcome in score_gains(
                self._brief.runner, fold, patch.gains if patch else {}, "Cross-validating"
            )
        ]

    def _within_budget(self, race: Race, candidates: list[Candidate]) -> Verdict:
        """The race's winner, if it keeps to the budget on text that played no part in choosing it."""
        brief, field = self._brief, list(candidates)
        if not any(candidate.gains for candidate in candidates):
            message = "No train row gives anything to learn from: the failures are all in other rows."
            return Verdict("chance", message, candidates=candidates)
        for attempt in range(_ATTEMPTS):
            chosen = race.winner(field)
            if chosen is None:
                break
            passages = brief.guard.held_out("verdict", attempt)
            found = drift(brief.runner, passages, brief.runner.steer(chosen.gains))
            if found.kl <= brief.max_kl:
                return Verdict(candidates=candidates, chosen=chosen, passages=passages, drift=found)
            # That text has now shaped the patch, so the next attempt draws new text.
            share = brief.allowance / found.kl
            candidates.append(chosen.at_strength(math.sqrt(share)))
            field = [candidates[-1], *(c for c in field if c.kl < share * chosen.kl)]
        return Verdict(
            "over_budget", f"No patch fits the KL budget of {brief.max_kl:g}.", candidates=candidates
        )

    def _best_over_budget(self, race: Race, candidates: list[Candidate]) -> Candidate | None:
        """If this one would have been a repair, the budget is to blame."""
        over = [c for c in candidates if self._brief.allowance < c.kl < math.inf]
        return race.heat(over, 48)[0] if over else None

    def _budget_needed(self, patches: list[Candidate]) -> str:
        self._brief.measure(patches)
        kl = max(patch.kl for patch in patches)
        unit = 10 ** math.floor(math.log10(max(kl / HEADROOM, 1e-12)))
        return (
            f"No repair fits the KL budget of {self._brief.max_kl:g}, of which {1 - HEADROOM:.0%} is kept as "
            f"headroom for other text. A patch with a KL of {kl:.2g} would be one: "
            f"it needs --max-kl {math.ceil(1.1 * kl / HEADROOM / unit) * unit:g}."
        )


def _folds(rows: list[Example], seed: int) -> list[list[Example]]:
    """Balanced over groups, with equal prompts kept together."""
    folds: list[list[Example]] = [[] for _ in range(_FOLDS)]
    homes: dict[str, int] = {}
    for example in sorted(interleaved(rows, seed), key=lambda example: example.row.group):
        folds[homes.setdefault(example.row.prompt.key, len(homes) % _FOLDS)].append(example)
    return [fold for fold in folds if fold]
