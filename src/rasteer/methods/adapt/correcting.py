"""`adapt` on a model that is mostly right: lift the tokens that it gets wrong, and hold all the others."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rasteer.config.methods import CorrectingConfig
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.methods import training
from rasteer.methods.adapt.sampling import epochs
from rasteer.methods.adapt.update import Update
from rasteer.methods.losses import Divergence, RowLoss, by_item
from rasteer.methods.training import Plan, Score, Term
from rasteer.model.execution.batching import Span
from rasteer.model.execution.runner import Runner
from rasteer.model.execution.vocabulary import token_log_odds

_WARM_UP = 3


class Marked(NamedTuple):
    """Some of a passage's guarded tokens, by their places among those. `odds` overrides the usual lift."""

    passage: Passage
    places: Sequence[int]
    odds: float | None = None

    @classmethod
    def whole(cls, passage: Passage) -> "Marked":
        return cls(passage, range(len(passage)))

    def others(self) -> "Marked":
        return Marked(self.passage, [place for place in range(len(self.passage)) if place not in self.places])


@dataclass(frozen=True, eq=False)
class _OnMarked:
    runner: Runner
    config: CorrectingConfig

    def spans(self, marked: Marked) -> list[Span]:
        return marked.passage.spans()

    def odds(self, items: list[Marked], states: Tensor) -> tuple[Tensor, Tensor]:
        """The marked tokens' log-odds and leads, from the states of all the passages' tokens."""
        places, tokens, offset = [], [], 0
        for passage, marks, _ in items:
            places += [offset + mark for mark in marks]
            tokens += [passage.tokens[passage.start + mark] for mark in marks]
            offset += len(passage)
        return token_log_odds(self.runner.anatomy, states[places], tokens)


class Lift(_OnMarked):
    """How far the marked tokens' log-odds fall short of where they should be."""

    def __call__(self, items: list[Marked], states: Tensor) -> tuple[Tensor, Tensor]:
        odds, leads = self.odds(items, states)
        usual = self.config.lifted_odds
        due = odds.new_tensor(
            [usual if item.odds is None else item.odds for item in items for _ in item.places]
        )
        return by_item([len(item.places) for item in items], huber((due - odds).relu(), 1), leads)


@dataclass(frozen=True, eq=False)
class Hold(_OnMarked):
    """How far the marked tokens' log-odds have moved. KL would not notice until a sure token nearly flips."""

    base: Mapping[Passage, Tensor]

    def __call__(self, items: list[Marked], states: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            before, _ = self.odds(items, torch.cat([self.base[item.passage] for item in items]).to(states))
        (odds, leads), cap = self.odds(items, states), self.config.held_odds
        moved = odds.clamp_max(cap) - before.clamp_max(cap)
        return by_item([len(item.places) for item in items], huber(moved, self.config.held_slack), leads)


def huber(distances: Tensor, slack: float) -> Tensor:
    return functional.smooth_l1_loss(distances, torch.zeros_like(distances), reduction="none", beta=slack)


# The tokens to lift in a reply, or a row that only `RowLoss` can judge.
Failure = Marked | Example


@dataclass(frozen=True)
class Lesson:
    """`guard` is replies to keep under the task's system prompt, those most like the failures first.

    `others` are to keep too, and need fewer draws. `varied(failure, a step's guard)` gives a new failure.
    `states` are the base model's on all these, and `everyday` has the unpatched model's on its guard text.
    """

    failures: Sequence[Failure]
    guard: Sequence[Passage]
    others: Sequence[Passage]
    states: Mapping[Passage, Tensor]
    everyday: Mapping[Passage, Tensor]
    varied: Callable[[Failure, Sequence[Passage]], Failure] | None = None


class Correcting(Plan):
    # As in `Teaching`, every gradient gets one length.
    clip = 1e-3

    def __init__(
        self, runner: Runner, lesson: Lesson, config: CorrectingConfig, steps: int | None, seed: int
    ) -> None:
        self._runner, self._lesson, self._config = runner, lesson, config
        needed = math.ceil(config.epochs * len(lesson.failures) / config.failures)
        self._least_steps = steps or min(max(config.least_steps, needed), config.most_steps)
        self.steps, self._recently_right = steps or max(self._least_steps, config.slow_steps), 0.0
        self._lift, self._row_loss = Lift(runner, config), RowLoss(runner, config.lifted_odds)
        self._hold, self._divergence = (
            Hold(runner, config, lesson.states),
            Divergence(runner, lesson.everyday),
        )
        rng, self._draws = random.Random(seed), np.random.default_rng(seed)
        self._failures, self._others = epochs(lesson.failures, rng), epochs(lesson.others, rng)
        self._everyday = epochs(list(lesson.everyday), rng)
        ranks = np.arange(len(lesson.guard)) / max(len(lesson.guard), 1)
        self._chances = 1 + (config.likeness_boost - 1) / (1 + 12 * ranks)

    def run(self, update: Update) -> None:
        config = self._config
        optimiser = torch.optim.AdamW(
            update.new_weights, config.learning_rate, config.betas, 1e-12, config.weight_decay
        )
        training.train(self._runner, self, optimiser, update.applied, "Training a low-rank update")

    def learning_rate_scale(self, step: int) -> float:
        return min((step + 1) / _WARM_UP, 1, 2 * (1 - step / self.steps))

    def terms(self, step: int) -> list[Term]:
        config, lesson = self._config, self._lesson
        guard, held_weight = self._drawn_guard(), config.guard_weight / config.guard_rows
        # A lone failure is drawn several times if it can be varied.
        count = config.failures if lesson.varied else min(config.failures, len(lesson.failures))
        terms = []
        for failure in islice(self._failures, count):
            failure = lesson.varied(failure, guard) if lesson.varied else failure
            terms.append(
                Term(self._lift if isinstance(failure, Marked) else self._row_loss, failure, 1 / count)
            )
            if isinstance(failure, Marked) and (rest := failure.others()).places:
                # The base model has not read a varied failure, so there its other tokens need only be right.
                is_read = failure.passage in lesson.states
                unread = Term(self._lift, rest._replace(odds=config.moved_odds), 1 / count)
                terms.append(Term(self._hold, rest, held_weight) if is_read else unread)
        kept = [*guard, *islice(self._others, config.other_rows)]
        terms += [Term(self._hold, Marked.whole(passage), held_weight) for passage in kept]
        everyday = islice(self._everyday, config.everyday_passages)
        weight = config.everyday_penalty / config.everyday_passages
        return terms + [Term(self._divergence, passage, weight) for passage in everyday]

    def observe(self, step: int, terms: list[Term], scores: list[Score]) -> None:
        """The learning rate holds until most failures are right, and falls over as many steps again."""
        pairs = zip(terms, scores, strict=True)
        right = [score.lead > 0 for term, score in pairs if term.loss in (self._lift, self._row_loss)]
        self._recently_right += (sum(right) / len(right) - self._recently_right) / 3
        if self._recently_right >= self._config.learnt:
            self.steps = min(self.steps, max(2 * (step + 1), self._least_steps))

    def _drawn_guard(self) -> list[Passage]:
        guard, count = self._lesson.guard, self._config.guard_rows
        if len(guard) <= count:
            return list(guard)
        drawn = self._draws.choice(len(guard), count, replace=False, p=self._chances / self._chances.sum())
        return [guard[index] for index in drawn]
