"""Successive halving: candidates meet more and more of the rows, and those that fall behind drop out."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from rasteer.config.selection import SELECTION
from rasteer.measure.accuracy import Outcome
from rasteer.measure.examples import Example
from rasteer.methods.context import Candidate, Context, interleaved


class SuccessiveHalving:
    def __init__(self, context: Context, rows: Sequence[Example]) -> None:
        self.context = context
        self.rows = interleaved(rows, context.seed)

    def run(self, candidate: Candidate, rows: int | None = None) -> None:
        """Score a candidate on that many of the rows, by default on all."""
        if more := self.rows[len(candidate.outcomes) : rows]:
            candidate.outcomes += self._score(candidate, more)

    def best(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Of those within the budget, and within one standard error of the most accurate in every group,
        the one with the lowest KL, and then the smallest. It has met every row.
        """
        contenders = self._survivors(candidates)
        affordable = filter(self._is_affordable, contenders)
        leader = next(affordable, None)
        if leader is None:
            # All proved over the budget, so those that dropped out earlier get another chance.
            return self.best([c for c in candidates if not c.kl_measured]) if contenders else None
        close = self._close_to_best(contenders[contenders.index(leader) :])
        self.run(leader)
        finalists = [leader]
        if leader.accuracy(self.context.match) < 0.99:
            finalists += islice(affordable, 1)
            self.run(finalists[-1])
        cheaper = (
            c for c in close if c.kl < leader.kl and c not in finalists and self._could_match(c, leader)
        )
        for candidate in islice(filter(self._is_affordable, cheaper), SELECTION.cheaper_finalists):
            self.run(candidate)
            finalists.append(candidate)
            if self._close_to_best(finalists)[0] is candidate:
                break
        return self._close_to_best(finalists)[0]

    def round(self, contenders: list[Candidate], rows: int) -> list[Candidate]:
        """Best first, on that many rows."""
        for candidate in contenders:
            self.run(candidate, rows)

        def standing(candidate: Candidate) -> tuple[int, bool, float]:
            right, margins = self._merit(candidate.outcomes[:rows])
            return right, candidate.preferred, margins

        return sorted(contenders, key=standing, reverse=True)

    def _score(self, candidate: Candidate, rows: Sequence[Example]) -> list[Outcome]:
        return self.context.score(candidate, rows, "Choosing a patch")

    def _survivors(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Those left after the rounds, best first."""
        allowance, places = self.context.allowance, SELECTION.second_round_places
        slack = allowance * SELECTION.estimate_slack
        contenders = [c for c in candidates if c.acts and c.kl <= (allowance if c.kl_measured else slack)]
        if len(contenders) > places:
            contenders = self.round(contenders, SELECTION.first_round)
            cheapest = self._close_to_best(contenders)[: places // 3]
            contenders = (cheapest + [c for c in contenders if c not in cheapest])[:places]
        is_small = len(contenders) <= SELECTION.few_candidates
        return self.round(contenders, SELECTION.first_round if is_small else SELECTION.second_round)

    def _is_affordable(self, candidate: Candidate) -> bool:
        if not (candidate.rescaled and candidate.kl <= self.context.allowance / 2):
            self.context.measure([candidate])
        return candidate.kl <= self.context.allowance

    def _merit(self, outcomes: list[Outcome]) -> tuple[int, float]:
        # Margins break ties: on a few rows, many candidates are equally accurate.
        margins = sum(min(o.margin, 0.5) if math.isfinite(o.margin) else -100 for o in outcomes)
        return sum(outcome.correct(self.context.match) for outcome in outcomes), margins

    def _errors(self, rows: Sequence[Example], outcomes: Sequence[Outcome]) -> Counter[str]:
        pairs = zip(rows, outcomes, strict=True)
        return Counter(row.row.group for row, outcome in pairs if not outcome.correct(self.context.match))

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

    def _close_to_best(self, contenders: list[Candidate]) -> list[Candidate]:
        """On the rows that all have met; cheapest first."""
        met = min(len(candidate.outcomes) for candidate in contenders)
        best = max((candidate.outcomes[:met] for candidate in contenders), key=self._merit)
        rows, tolerated = self.rows[:met], self._tolerated(best)
        close = [c for c in contenders if _is_within(self._errors(rows, c.outcomes[:met]), tolerated)]
        return sorted(close, key=lambda candidate: (candidate.kl, candidate.change.size))

    def _could_match(self, candidate: Candidate, leader: Candidate) -> bool:
        """Rules a candidate out cheaply, if it errs too often on the leader's closest calls."""
        unmet = range(len(candidate.outcomes), len(self.rows))
        hardest = sorted(unmet, key=lambda index: abs(leader.outcomes[index].margin))
        rows = [self.rows[index] for index in hardest[: SELECTION.hardest_rows]]
        outcomes = candidate.outcomes + self._score(candidate, rows)
        errors = self._errors(self.rows[: len(candidate.outcomes)] + rows, outcomes)
        return _is_within(errors, self._tolerated(leader.outcomes))


def _is_within(errors: Counter[str], tolerated: dict[str, float]) -> bool:
    return all(errors[name] <= most for name, most in tolerated.items())
