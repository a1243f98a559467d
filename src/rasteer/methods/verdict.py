"""Whether a method's best patch is a repair, and if not, why."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from scipy import stats

from rasteer.errors import log
from rasteer.measure.accuracy import Outcome, score_gains
from rasteer.measure.drift import Drift, drift
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.measure.statistics import changes, mcnemar
from rasteer.methods.candidates import HEADROOM, Brief, Candidate, Method, Race, interleaved

_FOLDS = 4
_FEWEST_DEV_ERRORS = 12
_ERRORS_TO_CHOOSE_BY = 30
_ATTEMPTS = 3


@dataclass(frozen=True)
class Standard:
    """What counts as a repair."""

    min_error_drop: float = 0.1
    alpha: float = 0.05
    cross_validate_below: int = 100


@dataclass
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
    """Makes a patch with a method, and puts it to the test."""

    def __init__(self, brief: Brief, method: Method, standard: Standard) -> None:
        self._brief, self._method, self._standard = brief, method, standard

    def run(self, train: list[Example], dev: list[Example], has_test: bool) -> Verdict:
        errors = self._errors(dev)
        if not errors and not self._errors(train):
            rows = len(train) + len(dev)
            return Verdict(
                "nothing_to_repair", f"The model already gets all {rows:,} train and dev rows right."
            )
        few = self._standard.cross_validate_below
        # A small dev part with a handful of errors could not pass the test even if all were fixed.
        if not dev or len(train) + len(dev) < few or (len(dev) < few and errors < _FEWEST_DEV_ERRORS):
            return self._cross_validated(train + dev, train + dev if has_test else train)
        return self._on_dev(train, dev)

    def _base(self, rows: Sequence[Example]) -> list[Outcome]:
        return score_gains(self._brief.runner, rows, {}, "Scoring the base model")

    def _errors(self, rows: Sequence[Example]) -> int:
        return sum(not outcome.correct(self._brief.match) for outcome in self._base(rows))

    def _on_dev(self, train: list[Example], dev: list[Example]) -> Verdict:
        race = Race(self._brief, dev)
        base = dict(zip(map(id, dev), self._base(dev), strict=True))
        before = [base[id(example)] for example in race.rows]
        # Every candidate makes the test stricter, and a few errors cannot tell candidates apart anyway.
        candidates = self._method.propose(train, self._errors(dev) >= _ERRORS_TO_CHOOSE_BY)
        verdict = self._within_budget(race, candidates)
        if verdict.chosen:
            tried = sum(bool(candidate.outcomes) for candidate in candidates)
            self._judge(verdict, "dev", race.rows, before, verdict.chosen.outcomes, tried)
        if verdict.reason:
            self._blame_budget(verdict, race, before)
        return verdict

    def _cross_validated(self, rows: list[Example], final: list[Example]) -> Verdict:
        folds = _folds(rows, self._brief.seed)
        if len(folds) < 2:
            return Verdict("chance", "One prompt is too few to show that a repair is more than chance.")
        log.info("There are few rows, so the verdict is cross-validated over %d folds.", len(folds))
        after: list[Outcome] = []
        limited = False
        for held in folds:
            rest = [example for fold in folds if fold is not held for example in fold]
            candidates = self._method.propose(rest, False)
            best = Race(self._brief, rest).winner(candidates)
            limited |= any(candidate.kl > self._brief.allowance for candidate in candidates)
            after += score_gains(self._brief.runner, held, best.gains if best else {}, "Cross-validating")
        tested = [example for fold in folds for example in fold]
        verdict = Verdict()
        self._judge(
            verdict, "cross-validation", tested, [o for fold in folds for o in self._base(fold)], after, 1
        )
        if verdict.reason:
            verdict.message += " The KL budget held some patches back." if limited else ""
            return verdict
        made = self._within_budget(Race(self._brief, final), self._method.propose(final, False))
        made.evidence = verdict.evidence
        return made

    def _within_budget(self, race: Race, candidates: list[Candidate]) -> Verdict:
        """The race's winner, if it keeps to the budget on text that played no part in choosing it."""
        brief, field = self._brief, list(candidates)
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
        message = f"No patch fits the KL budget of {brief.max_kl:g}."
        return Verdict("over_budget", message, candidates=candidates)

    def _judge(
        self,
        verdict: Verdict,
        basis: str,
        rows: list[Example],
        before: list[Outcome],
        after: list[Outcome],
        tried: int,
    ) -> None:
        match, standard = self._brief.match, self._standard
        fixed, broken = changes(before, after, match)
        errors = sum(not outcome.correct(match) for outcome in before)
        p_value = min(1.0, tried * mcnemar(fixed, broken))
        counts = {"rows": len(rows), "errors": errors, "fixed": fixed, "broken": broken}
        verdict.evidence = {"basis": basis, **counts, "p_value": p_value, "candidates": tried}
        where = "On dev rows" if basis == "dev" else "In cross-validation"
        found = f"{where}, the best patch fixes {fixed} of {errors} errors and breaks {broken} other rows"
        if errors >= _FEWEST_DEV_ERRORS and fixed - broken < standard.min_error_drop * errors:
            verdict.reason = "no_mechanism"
            verdict.message = f"{found}. The model seems to have no mechanism for this task to turn up."
        elif p_value > standard.alpha or fixed - broken < standard.min_error_drop * errors:
            verdict.reason, verdict.message = "chance", f"{found}, which could be chance (p = {p_value:.2g})."
        elif _is_guessing(rows, errors - fixed + broken, standard.alpha):
            verdict.reason = "no_mechanism"
            verdict.message = f"{found}, but it does no better than guessing among the answers."

    def _blame_budget(self, verdict: Verdict, race: Race, before: list[Outcome]) -> None:
        """If a patch over the budget would have been a repair, the budget is the reason."""
        over = [c for c in verdict.candidates if self._brief.allowance < c.kl < math.inf]
        if not over:
            return
        for candidate in over:
            race.run(candidate, 48)
        best = max(over, key=lambda c: (sum(o.correct(self._brief.match) for o in c.outcomes[:48]), -c.kl))
        race.run(best)
        unbounded = Verdict()
        self._judge(unbounded, "dev", race.rows, before, best.outcomes, len(over))
        if unbounded.reason is None:
            self._brief.measure([best])
            verdict.reason = "over_budget"
            verdict.message = (
                f"No repair fits the KL budget of {self._brief.max_kl:g}. A patch with a KL of {best.kl:.2g} "
                f"reaches {best.accuracy(self._brief.match):.0%} on dev rows; "
                f"it needs --max-kl {_round_up(best.kl / HEADROOM):g}."
            )


def _round_up(value: float) -> float:
    unit = 10 ** math.floor(math.log10(max(value, 1e-12)))
    return math.ceil(1.1 * value / unit) * unit


def _folds(rows: list[Example], seed: int) -> list[list[Example]]:
    """Balanced over groups, with equal prompts kept together."""
    folds: list[list[Example]] = [[] for _ in range(_FOLDS)]
    homes: dict[str, int] = {}
    for example in sorted(interleaved(rows, seed), key=lambda example: example.row.group):
        folds[homes.setdefault(example.row.prompt.key, len(homes) % _FOLDS)].append(example)
    return [fold for fold in folds if fold]


def _is_guessing(rows: list[Example], errors: int, alpha: float) -> bool:
    """Even on random labels, a patch can gain by teaching the model to say one of them."""
    counts = Counter(example.answer.text for example in rows).values()
    luck = sum((count / len(rows)) ** 2 for count in counts)
    if luck > 0.6 or any(example.has_distractors for example in rows):
        return False  # Nearly one answer throughout: saying it is the task.
    return bool(stats.binom.sf(len(rows) - errors - 1, len(rows), luck) > alpha)
