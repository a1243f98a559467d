"""Whether a change on held-out rows shows a repair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scipy import stats

from rasteer.measure.accuracy import Outcome
from rasteer.measure.examples import Example
from rasteer.measure.statistics import changes, mcnemar

# Fewer errors than this say little about the model, and much about luck.
FEWEST_ERRORS = 12
_FEWEST_ROWS_OF_AN_ANSWER = 5


@dataclass(frozen=True)
class Standard:
    """What counts as a repair."""

    min_error_drop: float = 0.1
    alpha: float = 0.05
    cross_validate_below: int = 100


@dataclass(frozen=True)
class Finding:
    """`reason` is None for a repair."""

    reason: str | None
    message: str
    evidence: dict[str, Any]


def distinct(rows: Sequence[Example]) -> list[int]:
    """The index of one row for each prompt. A repeat is no new evidence."""
    return list({example.row.prompt.key: index for index, example in enumerate(rows)}.values())


@dataclass(frozen=True)
class Judge:
    """`basis` is "dev" or "cross-validation", and `before` holds the base model's outcomes on `rows`."""

    standard: Standard
    match: str
    basis: str
    rows: Sequence[Example]
    before: Sequence[Outcome]

    def weigh(self, outcomes: Sequence[Outcome], tried: int) -> Finding:
        """`outcomes` are those of the best of `tried` candidates."""
        indices, alpha = distinct(self.rows), self.standard.alpha
        before, after = ([side[index] for index in indices] for side in (self.before, outcomes))
        fixed, broken = changes(before, after, self.match)
        errors = sum(not outcome.correct(self.match) for outcome in before)
        p_value = min(1.0, tried * mcnemar(fixed, broken))
        counts = {"rows": len(indices), "errors": errors, "fixed": fixed, "broken": broken}
        evidence = {"basis": self.basis, **counts, "p_value": p_value, "candidates": tried}
        where = "On dev rows" if self.basis == "dev" else "In cross-validation"
        found = f"{where}, the best patch fixes {fixed} of {errors} errors and breaks {broken} other rows"
        too_little = fixed - broken < self.standard.min_error_drop * errors
        if too_little and errors >= FEWEST_ERRORS:
            message = f"{found}. The model seems to have no mechanism for this task to turn up."
            return Finding("no_mechanism", message, evidence)
        if too_little or p_value > alpha:
            return Finding("chance", f"{found}, which could be chance (p = {p_value:.2g}).", evidence)
        answers = [self.rows[index].answer.text for index in indices]
        if chance_of_guessing(answers, [outcome.correct(self.match) for outcome in after]) > alpha:
            message = f"{found}, but it does no better than guessing among the answers."
            return Finding("no_mechanism", message, evidence)
        return Finding(None, "", evidence)


def chance_of_guessing(answers: Sequence[str], right: Sequence[bool]) -> float:
    """A p-value for "the prompt plays no part", or 0 where the answers are too few or too many to tell.

    Even on random labels, a patch can gain by teaching the model to say one of them. But whatever a
    blind guesser favours, its accuracies on the different answers sum to at most 1.
    """
    by_answer: dict[str, list[bool]] = {}
    for answer, is_right in zip(answers, right, strict=True):
        by_answer.setdefault(answer, []).append(is_right)
    common = [own for own in by_answer.values() if len(own) >= _FEWEST_ROWS_OF_AN_ANSWER]
    if len(common) < 2 or sum(map(len, common)) < 0.8 * len(answers):
        return 0.0
    total = sum(sum(own) / len(own) for own in common)
    # Half a row each way keeps the variance above zero.
    smoothed = [((sum(own) + 0.5) / (len(own) + 1), len(own)) for own in common]
    variance = sum(share * (1 - share) / rows for share, rows in smoothed)
    return float(stats.norm.sf((total - 1) / math.sqrt(variance)))
