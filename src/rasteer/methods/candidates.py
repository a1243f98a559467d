"""Candidate patches, and the choice among them on dev rows and held-out guard text."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, Protocol

from rasteer.measure.accuracy import Outcome, score_gains
from rasteer.measure.drift import drifts
from rasteer.measure.examples import Example
from rasteer.measure.guard import Guard
from rasteer.model.runner import Runner

# A patch may use this share of the budget on the text that it is chosen by, so that it holds on other text.
HEADROOM = 0.75
_FIRST_HEAT, _SECOND_HEAT = 48, 96
_SECOND_HEAT_PLACES = 12
_SMALL_FIELD = 6
_CHEAPER_FINALISTS = 2
_HARDEST = 48


@dataclass(eq=False)
class Candidate:
    """`kl` is on the guard text to choose by; until `kl_measured`, it is scaled from a like candidate's.

    `outcomes` covers the first rows of the race.
    """

    label: str
    gains: dict[str, float]
    kl: float = math.inf
    kl_measured: bool = False
    outcomes: list[Outcome] = field(default_factory=list)
    # The same gains at another strength predict KL well; other gains do not.
    rescaled: bool = False
    # The method's own best. It leads whenever a heat cannot tell it from its variants.
    favourite: bool = False

    def accuracy(self, match: str) -> float:
        return sum(outcome.correct(match) for outcome in self.outcomes) / len(self.outcomes)

    def at_strength(self, strength: float, max_gain: float = math.inf) -> "Candidate":
        """With each gain's distance from 1 multiplied by `strength`. KL grows as its square."""
        scaled = {
            name: round(min(max(1 + strength * (g - 1), 0), max_gain), 3) for name, g in self.gains.items()
        }
        gains = {name: float(gain) for name, gain in scaled.items() if gain != 1}
        return Candidate(f"{self.label} at {strength:.0%}", gains, self.kl * strength**2, rescaled=True)

    def to_dict(self, match: str, chosen: bool) -> dict[str, Any]:
        return {
            "label": self.label,
            "size": len(self.gains),
            "kl": self.kl if math.isfinite(self.kl) else None,
            "kl_measured": self.kl_measured,
            "accuracy": self.accuracy(match) if self.outcomes else None,
            "rows": len(self.outcomes),
            "chosen": chosen,
        }


@dataclass(frozen=True)
class Brief:
    """What every method is given."""

    runner: Runner
    guard: Guard
    match: str = "text"
    max_kl: float = 0.01
    seed: int = 0

    @property
    def allowance(self) -> float:
        return HEADROOM * self.max_kl

    def measure(self, candidates: Sequence[Candidate]) -> None:
        """Give these candidates their measured KL."""
        waiting = [candidate for candidate in candidates if not candidate.kl_measured]
        if waiting:
            steers = [self.runner.steer(candidate.gains) for candidate in waiting]
            found = drifts(self.runner, self.guard.held_out("choose"), steers)
            for candidate, drift in zip(waiting, found, strict=True):
                candidate.kl, candidate.kl_measured = drift.kl, True


class Method(Protocol):
    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        """Candidates, within the budget or not. `varied` asks for several, where one would do."""
        ...


def interleaved(examples: Sequence[Example], seed: int) -> list[Example]:
    """Shuffled, and then taken from each group in turn, so that any first few rows are balanced."""
    groups: dict[str, list[Example]] = {}
    for example in random.Random(seed).sample(list(examples), len(examples)):
        groups.setdefault(example.row.group, []).append(example)
    return [example for turn in zip_longest(*groups.values()) for example in turn if example]


class Race:
    """Candidates meet more and more of the rows, and the ones that fall behind drop out."""

    def __init__(self, brief: Brief, rows: Sequence[Example]) -> None:
        self._brief = brief
        self.rows = interleaved(rows, brief.seed)

    def run(self, candidate: Candidate, rows: int | None = None) -> None:
        """Score a candidate on that many of the rows, by default on all."""
        if more := self.rows[len(candidate.outcomes) : rows]:
            candidate.outcomes += self.score(candidate, more)

    def score(self, candidate: Candidate, rows: Sequence[Example]) -> list[Outcome]:
        """All scoring goes through here, so that `compare` can race rivals that are not gains."""
        return score_gains(self._brief.runner, rows, candidate.gains, "Choosing a patch")

    def winner(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of those within the budget, and within one standard error of the best in every group,
        the one with the lowest KL, and then the smallest. It has met every row.
        """
        allowance = self._brief.allowance
        field = [c for c in candidates if c.gains and c.kl <= allowance * (1 if c.kl_measured else 1.25)]
        if len(field) > _SECOND_HEAT_PLACES:
            field = self.heat(field, _FIRST_HEAT)
            cheapest = self._close_to_best(field)[: _SECOND_HEAT_PLACES // 3]
            field = (cheapest + [c for c in field if c not in cheapest])[:_SECOND_HEAT_PLACES]
        field = self.heat(field, _SECOND_HEAT if len(field) > _SMALL_FIELD else _FIRST_HEAT)
        affordable = (candidate for candidate in field if self._is_affordable(candidate))
        leader = next(affordable, None)
        if leader is None:
            # All proved over the budget, so those that dropped out earlier race again.
            rest = [candidate for candidate in candidates if candidate.gains and not candidate.kl_measured]
            return self.winner(rest) if field else None
        close = self._close_to_best(field[field.index(leader) :])
        self.run(leader)
        finalists = [leader]
        if leader.accuracy(self._brief.match) < 0.99:
            finalists += islice(affordable, 1)
            self.run(finalists[-1])
        cheaper = (
            c for c in close if c.kl < leader.kl and c not in finalists and self._could_match(c, leader)
        )
        for candidate in islice(filter(self._is_affordable, cheaper), _CHEAPER_FINALISTS):
            self.run(candidate)
            finalists.append(candidate)
            if self._close_to_best(finalists)[0] is candidate:
                break
        return self._close_to_best(finalists)[0]

    def heat(self, field: list[Candidate], rows: int) -> list[Candidate]:
        """Best first, on that many rows."""
        for candidate in field:
            self.run(candidate, rows)

        def standing(candidate: Candidate) -> tuple[int, bool, float]:
            right, cushion = self._merit(candidate.outcomes[:rows])
            return right, candidate.favourite, cushion

        return sorted(field, key=standing, reverse=True)

    def _is_affordable(self, candidate: Candidate) -> bool:
        if not (candidate.rescaled and candidate.kl <= self._brief.allowance / 2):
            self._brief.measure([candidate])
        return candidate.kl <= self._brief.allowance

    def _merit(self, outcomes: list[Outcome]) -> tuple[int, float]:
        # Margins break ties: on a few rows, many candidates are equally accurate.
        cushion = sum(min(o.margin, 0.5) if math.isfinite(o.margin) else -100 for o in outcomes)
        return sum(outcome.correct(self._brief.match) for outcome in outcomes), cushion

    def _errors(self, rows: Sequence[Example], outcomes: Sequence[Outcome]) -> Counter[str]:
        pairs = zip(rows, outcomes, strict=True)
        return Counter(
            example.row.group for example, outcome in pairs if not outcome.correct(self._brief.match)
        )

    def _tolerated(self, best: list[Outcome]) -> dict[str, float]:
        """For each group, the errors of the best candidate plus one standard error.

        At 100% that is zero, and one row in hundreds is no reason to pay more KL, so large groups get one.
        """
        rows = self.rows[: len(best)]
        errors, sizes = self._errors(rows, best), Counter(example.row.group for example in rows)
        return {
            name: errors[name] + max(math.sqrt(errors[name] * (1 - errors[name] / size)), int(size >= 100))
            for name, size in sizes.items()
        }

    def _close_to_best(self, field: list[Candidate]) -> list[Candidate]:
        """On the rows that all have met; cheapest first."""
        met = min(len(candidate.outcomes) for candidate in field)
        tolerated = self._tolerated(max((candidate.outcomes[:met] for candidate in field), key=self._merit))
        close = [c for c in field if _is_within(self._errors(self.rows[:met], c.outcomes[:met]), tolerated)]
        return sorted(close, key=lambda candidate: (candidate.kl, len(candidate.gains)))

    def _could_match(self, candidate: Candidate, leader: Candidate) -> bool:
        """Rules a candidate out cheaply, if it errs too often on the leader's closest calls."""
        unmet = range(len(candidate.outcomes), len(self.rows))
        hardest = sorted(unmet, key=lambda index: abs(leader.outcomes[index].margin))[:_HARDEST]
        rows = [self.rows[index] for index in hardest]
        outcomes = candidate.outcomes + self.score(candidate, rows)
        errors = self._errors(self.rows[: len(candidate.outcomes)] + rows, outcomes)
        return _is_within(errors, self._tolerated(leader.outcomes))


def _is_within(errors: Counter[str], tolerated: dict[str, float]) -> bool:
    return all(errors[name] <= most for name, most in tolerated.items())
