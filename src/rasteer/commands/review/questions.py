"""Which reply to ask about next."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from rasteer.commands.review.answers import GIVEN
from rasteer.commands.review.options import REVIEW
from rasteer.config.traffic import PREDICTION
from rasteer.measure.traffic.prediction import Predictor

_LIKE_GIVEN, _NEIGHBOUR = "like a given failure", "neighbour"
REASONS = {
    _LIKE_GIVEN: "it is like the failures that you gave",
    _NEIGHBOUR: "it is like a reply that was wrong",
    "suspect": "the model was unsure of it",
    "edge": "the answers so far do not tell whether it is right",
    "cluster": "it stands for many prompts that nobody has looked at",
}


class Asked(NamedTuple):
    """A row of the pool that has had its answer. `bug` names the failure, and is "" for a right reply."""

    row: int
    wrong: bool | None
    strategy: str
    bug: str


def answers_of(asked: Sequence[Asked]) -> dict[int, bool]:
    return {one.row: one.wrong for one in asked if one.wrong is not None}


def choose(predictor: Predictor, asked: Sequence[Asked]) -> tuple[int, str] | None:
    """A row and its strategy. They depend on the pool and the answers alone, so a resumed review agrees."""
    if len(done := list({one.row for one in asked})) == len(predictor.kernel):
        return None
    answers, number = answers_of(asked), sum(one.strategy != GIVEN for one in asked)
    if number % 5 != 4 and (cases := _cases_to_follow(asked)):
        strategy, merits = _LIKE_GIVEN, predictor.likeness(cases, list(answers))
    elif number % 2 and (lone := _lone_case(asked)) is not None:
        strategy, merits = _NEIGHBOUR, predictor.kernel[lone] / np.sqrt(predictor.kernel.diagonal())
    else:
        turn = sum(one.strategy in REVIEW.strategies for one in asked)
        strategy = REVIEW.strategies[turn % len(REVIEW.strategies)]
        merits = _merits(predictor, answers, strategy)
    merits[done] = -np.inf
    return int(merits.argmax()), strategy


def is_saturated(predictor: Predictor, asked: Sequence[Asked]) -> bool:
    """Whether the last few answers were all foreseen, so that more would add little."""
    judged = [one for one in asked if one.wrong is not None]
    earlier, last = judged[: -REVIEW.predicted_in_a_row], judged[-REVIEW.predicted_in_a_row :]
    if len(earlier) < REVIEW.predicted_in_a_row or _cases_to_follow(asked):
        return False
    # A question at a bug's edge is a coin toss by design, so there only a new kind of bug is a surprise.
    mean, known = predictor.posterior(answers_of(earlier))[0], {one.bug for one in earlier} | {""}
    return all(
        one.bug in known and (one.strategy == "edge" or (mean[one.row] > 0) >= bool(one.wrong))
        for one in last
    )


def _cases_to_follow(asked: Sequence[Asked]) -> list[int]:
    """The given failures and those found from them, while their neighbours still prove wrong."""
    followed = [one for one in asked if one.strategy == _LIKE_GIVEN]
    misses = len(list(takewhile(lambda one: not one.wrong, reversed(followed))))
    found = [one.row for one in followed if one.wrong]
    if misses >= REVIEW.patience or len(found) >= REVIEW.enough_cases:
        return []
    return [one.row for one in asked if one.strategy == GIVEN and one.wrong] + found


def _lone_case(asked: Sequence[Asked]) -> int | None:
    """The latest failure of a kind that has few cases, and whose neighbours have not been asked about."""
    cases, tries, lone = Counter[str](), Counter[str](), list[Asked]()

    def is_open(one: Asked) -> bool:
        return cases[one.bug] < REVIEW.few_cases and tries[one.bug] < REVIEW.neighbour_questions

    for one in asked:
        if one.strategy == _NEIGHBOUR and lone:
            tries[lone[-1].bug] += 1
        cases[one.bug] += 1
        lone = list(filter(is_open, [*lone, one] if one.wrong else lone))
    return lone[-1].row if lone else None


def _merits(predictor: Predictor, answers: Mapping[int, bool], strategy: str) -> np.ndarray:
    mean, covariance = predictor.posterior(answers, with_signs=True)
    variance = covariance.diagonal().clip(1e-6)
    if strategy == "edge":
        return -np.abs(mean) / np.sqrt(variance)
    if strategy == "cluster":  # The answer that would tell most about all the other rows.
        return np.square(covariance).sum(0) / (variance + PREDICTION.noise)
    # One more case of a known bug would tell little.
    return mean + np.sqrt(variance) - 10 * (predictor.posterior(answers)[0] > 0)
