"""Training an adapter on `fit`'s rows and margins, with a KL penalty on `fit`'s guard text."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn import functional

from rasteer.config.baselines import BASELINES
from rasteer.config.methods import FitConfig
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.measure.kl import base_states
from rasteer.measure.readout import margin, read
from rasteer.methods.context import Context
from rasteer.methods.fit.descent import Schedule
from rasteer.methods.fit.sampling import Sampler
from rasteer.methods.gradients import add_gradient, passage_kls
from rasteer.model.batching import Batch
from rasteer.model.peft_adapter import PeftAdapter
from rasteer.progress import track

_WARM_UP = 3


class GuardedTraining:
    """The KL penalty tunes itself towards what selection prefers: accuracy within the budget, then low KL."""

    def __init__(self, context: Context, train: Sequence[Example], adapter: PeftAdapter) -> None:
        self._runner, self._allowance = context.runner, context.allowance
        self._weights = list(adapter.weights.values())
        self._add_gradient = partial(add_gradient, context.runner, self._weights, adapter.applied)
        fit, rng, guard = FitConfig(), random.Random(context.seed), context.guard
        schedule = Schedule.of(fit, len(train), context.diagnosis.spread.item())
        self._margin = max(BASELINES.least_margin, schedule.margin)
        self._sampler = Sampler(train, context.failing, context.held, context.seed, fit.sampler)
        texts = [
            (guard.samples("fit"), BASELINES.guard_passages, 1.0),
            (guard.kept("fit"), 1, fit.keep_weight),
            (guard.neighbourhood(train), 1, fit.neighbourhood_weight),
        ]
        self._texts = [
            (cycle(rng.sample(own, len(own))), count, weight) for own, count, weight in texts if own
        ]
        self._base = base_states(context.runner, [passage for own, *_ in texts for passage in own])
        self._penalty, self._recent_kl = BASELINES.first_penalty, 0.0

    def run(self, steps: int, learning_rate: float) -> Iterator[int]:
        """Yield the number of each finished step."""
        optimiser = torch.optim.Adam(self._weights, learning_rate, betas=(0.8, 0.99))
        for step in track(range(steps), "Training an adapter"):
            optimiser.param_groups[0]["lr"] = learning_rate * min((step + 1) / _WARM_UP, 1 - step / steps)
            optimiser.zero_grad()
            self._adjust_penalty(self._learn_rows(), self._guard())
            if torch.nn.utils.clip_grad_norm_(self._weights, 1.0).isfinite():
                optimiser.step()
            yield step + 1

    def _learn_rows(self) -> bool:
        """Add the task's gradient, and say whether every row was right."""
        rows = self._sampler.take(BASELINES.guarded_rows)
        shortfalls = self._add_gradient(rows, Example.spans, self._shortfalls, 1 / len(rows))
        self._sampler.note(rows, (1 - shortfalls / self._margin).tolist())
        return bool((shortfalls < self._margin).all())

    def _guard(self) -> float:
        """Add the penalty's gradient, and return the KL on the model's own samples."""
        kls = []
        for stream, count, weight in self._texts:
            passages = list(islice(stream, count))
            tokens = sum(map(len, passages))
            scale = self._penalty * weight / tokens
            sums = self._add_gradient(passages, Passage.spans, self._divergences, scale)
            kls.append(float(sums.sum()) / tokens)
        return kls[0]

    def _adjust_penalty(self, all_right: bool, kl: float) -> None:
        self._recent_kl += 0.3 * (kl - self._recent_kl)
        tighten, (least, most) = all_right or self._recent_kl > self._allowance, BASELINES.penalty_range
        self._penalty = min(
            max(self._penalty * BASELINES.penalty_step ** (1 if tighten else -1), least), most
        )

    def _shortfalls(self, examples: list[Example], batch: Batch) -> Tensor:
        """A hinge, so that a row that is safely right asks for no more change: [rows]."""
        readings = read(self._runner, examples, batch)
        return functional.relu(self._margin - torch.stack([margin(own) for own in readings]))

    def _divergences(self, passages: list[Passage], batch: Batch) -> Tensor:
        return passage_kls(self._runner, passages, batch, self._base)
