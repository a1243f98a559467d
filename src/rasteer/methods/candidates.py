"""Candidate patches, and the choice among them on dev rows and held-out guard text."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Protocol

from rasteer.measure.accuracy import Outcome, score_gains
from rasteer.measure.drift import drifts
from rasteer.measure.examples import Example
from rasteer.measure.guard import Guard
from rasteer.measure.statistics import by_group
from rasteer.model.runner import Runner

# A patch may use this share of the budget on the text that it is chosen by, so that it holds on other text.
HEADROOM = 0.75
_FINALISTS = 3


@dataclass
class Candidate:
    """`kl` is on the guard text to choose by; until `kl_measured`, it is scaled from a like candidate's.

    `outcomes` covers the first rows of the race.
    """

    label: str
    gains: dict[str, float]
    kl: float = math.inf
    kl_measured: bool = False
    outcomes: list[Outcome] = field(default_factory=list)

    def accuracy(self, match: str) -> float:
        return sum(outcome.correct(match) for outcome in self.outcomes) / len(self.outcomes)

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
    def propose(self, train: Sequence[Example], has_dev: bool) -> list[Candidate]:
        """Candidates, within the budget or not. Without dev rows, they are chosen among on `train` itself."""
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
            candidate.outcomes += score_gains(self._brief.runner, more, candidate.gains, "Choosing a patch")

    def winner(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of those within the budget, and within one standard error of the best in every group,
        the one with the lowest KL, and then the smallest. It has met every row.
        """
        allowance = self._brief.allowance
        field = [c for c in candidates if c.gains and c.kl <= allowance * (1 if c.kl_measured else 1.25)]
        for rows, places in ((48, 12), (128, _FINALISTS)):
            if len(field) > places:
                for candidate in field:
                    self.run(candidate, rows)
                field = self._standing(field)[: places if rows == 48 else None]
        finalists: list[Candidate] = []
        for candidate in field:
            self._brief.measure([candidate])
            if candidate.kl <= allowance:
                self.run(candidate)
                finalists.append(candidate)
                if len(finalists) == _FINALISTS or candidate.accuracy(self._brief.match) == 1:
                    break
        return self._close_to_best(finalists)[0] if finalists else self._fallback(candidates)

    def _fallback(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Every leader proved over budget, so those that dropped out earlier race again."""
        rest = [c for c in candidates if c.gains and not c.kl_measured and c.kl <= self._brief.allowance]
        for candidate in rest:
            candidate.outcomes = []
        return self.winner(rest) if rest else None

    def _merit(self, candidate: Candidate) -> tuple[float, float]:
        # Margins break ties: on a few rows, many candidates are equally accurate.
        cushion = sum(min(o.margin, 1) if math.isfinite(o.margin) else -100 for o in candidate.outcomes)
        return candidate.accuracy(self._brief.match), cushion

    def _standing(self, field: list[Candidate]) -> list[Candidate]:
        """The cheapest of the leaders and the surest, in turn; then the rest."""
        surest = sorted(field, key=self._merit, reverse=True)
        turns = zip_longest(self._close_to_best(field), surest)
        order = list({id(c): c for turn in turns for c in turn if c}.values())
        return sorted(order[:_FINALISTS], key=lambda candidate: candidate.kl) + order[_FINALISTS:]

    def _close_to_best(self, field: list[Candidate]) -> list[Candidate]:
        """Cheapest first."""
        rows = min(len(candidate.outcomes) for candidate in field)

        def shares(candidate: Candidate) -> list[tuple[float, int]]:
            groups = by_group(self.rows[:rows], candidate.outcomes[:rows]).values()
            return [(sum(o.correct(self._brief.match) for o in own) / len(own), len(own)) for own in groups]

        floors = [
            best - math.sqrt(best * (1 - best) / size) for best, size in shares(max(field, key=self._merit))
        ]
        close = [
            c for c in field if all(own >= floor for (own, _), floor in zip(shares(c), floors, strict=True))
        ]
        return sorted(close, key=lambda candidate: (candidate.kl, len(candidate.gains)))
