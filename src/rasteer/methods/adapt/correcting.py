"""`adapt` on a model that is mostly right: raise the tokens that it gets wrong, and hold all the others."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rasteer.config.methods import CorrectingConfig
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.methods import training
from rasteer.methods.adapt.sampling import epochs
from rasteer.methods.adapt.targets import OutOfBounds, Target
from rasteer.methods.adapt.update import Update
from rasteer.methods.losses import Divergence, RowLoss
from rasteer.methods.training import Plan, Score, Term
from rasteer.model.execution.runner import Runner

_WARM_UP = 3


class Failure(NamedTuple):
    """`right_start` is how many of the target's first tokens the model writes already.

    A row with distractors, or of raw text that must not run on, has itself as its target.
    """

    target: Target | Example
    right_start: int = 0
    weight: float = 1.0


@dataclass(frozen=True)
class TrainingSet:
    """`guard` is replies to keep in the task's job, those most like the failures first.

    `others` are to keep too, and need fewer draws. `varied(a failure, a step's guard)` gives a new failure.
    `everyday` has the unpatched model's states on its guard text.
    """

    failures: Sequence[Failure]
    guard: Sequence[Target]
    follow_ups: Sequence[Target]
    others: Sequence[Target]
    everyday: Mapping[Passage, Tensor]
    varied: Callable[[Target, Sequence[Target]], Target] | None = None


class Correcting(Plan):
    # So small that every gradient is normalised to this length, as in `Teaching`.
    clip = 1e-3

    def __init__(
        self, runner: Runner, rows: TrainingSet, config: CorrectingConfig, steps: int | None, seed: int
    ) -> None:
        self._runner, self._rows, self._config = runner, rows, config
        needed = math.ceil(config.epochs * len(rows.failures) / config.failures)
        self._least_steps = steps or min(max(config.least_steps, needed), config.most_steps)
        self.steps, self._is_right = steps or 2 * self._least_steps, dict[int, bool]()
        self._loss, self._row_loss = OutOfBounds(runner, config.slack), RowLoss(runner, config.raised_odds)
        self._divergence = Divergence(runner, rows.everyday)
        rng, self._rng = random.Random(seed), np.random.default_rng(seed)
        self._others, self._follow_ups = epochs(rows.others, rng), epochs(rows.follow_ups, rng)
        self._everyday = epochs(list(rows.everyday), rng)
        ranks = np.arange(len(rows.guard)) / max(len(rows.guard), 1)
        # Rows are drawn by their last loss. Until they have one, those like the failures come first.
        self._failure_losses = np.full(len(rows.failures), config.hard_loss)
        self._guard_losses = config.hard_loss / (1 + config.likeness_decay * ranks)
        # A reply is reworded where the model nearly chose another token.
        self._close_calls = np.array([1 + float((one.floor < 1).sum()) for one in rows.guard])
        self._drawn: tuple[Sequence[int], Sequence[int]] = [], []

    def run(self, update: Update) -> None:
        config = self._config
        optimiser = torch.optim.AdamW(
            update.new_weights, config.learning_rate, config.betas, 1e-12, config.weight_decay
        )
        training.train(self._runner, self, optimiser, update.applied, "Training a low-rank update")

    def learning_rate_scale(self, step: int) -> float:
        return min((step + 1) / _WARM_UP, 1, 2 * (1 - step / self.steps))

    def terms(self, step: int) -> list[Term]:
        config, rows = self._config, self._rows
        drawn = self._draw(self._failure_losses + config.least_loss, config.failures)
        if rows.varied:  # A few failures are each drawn several times, since they differ each time.
            drawn = (drawn * config.failures)[: config.failures]
        near = self._draw(self._guard_losses + config.least_loss, config.near_rows)
        self._drawn, failures = (drawn, near), [rows.failures[at] for at in drawn]
        guard = [_as_far_as(rows.guard[at], failures[n % len(failures)]) for n, at in enumerate(near)]
        whole = self._whole_replies()
        whole += [*islice(self._follow_ups, config.follow_ups), *islice(self._others, config.other_rows)]
        terms = [
            self._raising(one.target, [rows.guard[at] for at in near], one.weight / len(failures))
            for one in failures
        ]
        terms += [Term(self._loss, target, config.guard_weight) for target in guard + whole]
        everyday = islice(self._everyday, config.everyday_passages)
        return terms + [Term(self._divergence, passage, config.everyday_weight) for passage in everyday]

    def observe(self, step: int, terms: list[Term], scores: list[Score]) -> None:
        (failures, near), losses = self._drawn, np.nan_to_num([score.loss for score in scores])
        losses = losses.clip(max=2 * self._config.hard_loss)
        self._failure_losses[failures] = losses[: len(failures)]
        self._guard_losses[near] = losses[len(failures) : len(failures) + len(near)]
        # The learning rate holds until most failures are right, and falls over as many steps again.
        self._is_right |= {at: score.lead > 0 for at, score in zip(failures, scores, strict=False)}
        weights = [self._rows.failures[at].weight for at in self._is_right]
        if np.average(list(self._is_right.values()), weights=weights) >= self._config.learnt:
            self.steps = min(self.steps, max(2 * (step + 1), self._least_steps))

    def _whole_replies(self) -> list[Target]:
        """As many as fit a budget of tokens, since long ones would take most of a step."""
        drawn = [self._rows.guard[at] for at in self._draw(self._close_calls, self._config.whole_rows)]
        starts = accumulate((len(target.passage) for target in drawn), initial=0)
        return [
            target for target, start in zip(drawn, starts, strict=False) if start < self._config.whole_tokens
        ]

    def _raising(self, target: Target | Example, guard: Sequence[Target], weight: float) -> Term:
        if isinstance(target, Example):
            return Term(self._row_loss, target, weight)
        return Term(self._loss, self._rows.varied(target, guard) if self._rows.varied else target, weight)

    def _draw(self, weights: np.ndarray, count: int) -> list[int]:
        if len(weights) <= count:
            return list(range(len(weights)))
        return self._rng.choice(len(weights), count, replace=False, p=weights / weights.sum()).tolist()


def _as_far_as(held: Target, failure: Failure) -> Target:
    """A reply that starts as the failure's does is held only up to where that goes wrong, to save time."""
    if isinstance(failure.target, Example):
        return held
    ours, theirs = (
        one.passage.tokens[one.passage.start :][: failure.right_start] for one in (held, failure.target)
    )
    return held.cut(failure.right_start + 1) if ours == theirs else held
