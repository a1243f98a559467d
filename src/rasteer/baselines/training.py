"""Training an adapter on `fit`'s rows and margins, with a KL penalty on `fit`'s guard text."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rasteer.baselines.adapter import Adapter
from rasteer.baselines.bench import Bench
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.measure.readout import margin, read
from rasteer.methods.candidates import HEADROOM
from rasteer.methods.fit.sampling import Sampler
from rasteer.model.batching import Batch
from rasteer.progress import track

_ROWS = 16
_GUARD_PASSAGES = 2
_KEEP_WEIGHT, _NEIGHBOURHOOD_WEIGHT = 0.5, 0.1
_LEAST_MARGIN = 1.0
_FIRST_PENALTY, _LEAST_PENALTY, _MOST_PENALTY = 20.0, 0.5, 300.0
_PENALTY_STEP = 1.1
_WARM_UP = 3


class Training:
    """The KL penalty tunes itself towards what the race prefers: accuracy within the budget, then low KL."""

    def __init__(self, bench: Bench, adapter: Adapter) -> None:
        self._runner, self._adapter = bench.runner, adapter
        self._weights = list(adapter.weights.values())
        self._allowance = HEADROOM * bench.max_kl
        self._margin = max(_LEAST_MARGIN, bench.recipe().margin_for(len(bench.train)))
        self._sampler = Sampler(bench.train, bench.failing(), bench.held(), bench.seed)
        chance, guard = random.Random(bench.seed), bench.guard
        self._texts = [
            (cycle(chance.sample(passages, len(passages))), count, weight)
            for passages, count, weight in (
                (guard.samples("fit"), _GUARD_PASSAGES, 1.0),
                (guard.kept("fit"), 1, _KEEP_WEIGHT),
                (guard.neighbourhood(bench.train), 1, _NEIGHBOURHOOD_WEIGHT),
            )
            if passages
        ]
        self._penalty, self._recent_kl = _FIRST_PENALTY, 0.0

    def run(self, steps: int, learning_rate: float) -> Iterator[int]:
        """Yield the number of each finished step."""
        self._adapter.load(self._adapter.initial)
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
        rows = self._sampler.take(_ROWS)
        shortfalls = torch.zeros(len(rows))
        for indices, found in self._add_gradient(rows, Example.spans, self._shortfalls, 1 / len(rows)):
            shortfalls[indices] = found
        self._sampler.note(rows, (1 - shortfalls / self._margin).tolist())
        return bool((shortfalls < self._margin).all())

    def _guard(self) -> float:
        """Add the penalty's gradient, and return the KL on the model's own samples."""
        kls = []
        for stream, count, weight in self._texts:
            passages = list(islice(stream, count))
            scale = self._penalty * weight / sum(map(len, passages))
            batches = self._add_gradient(passages, Passage.spans, self._divergences, scale)
            kls.append(float(torch.cat([found for _, found in batches]).mean()))
        return kls[0]

    def _adjust_penalty(self, all_right: bool, kl: float) -> None:
        self._recent_kl += 0.3 * (kl - self._recent_kl)
        tighten = all_right or self._recent_kl > self._allowance
        penalty = self._penalty * _PENALTY_STEP ** (1 if tighten else -1)
        self._penalty = min(max(penalty, _LEAST_PENALTY), _MOST_PENALTY)

    def _add_gradient(
        self, items: Sequence[Any], spans: Callable, losses: Callable[[list, Batch], Tensor], scale: float
    ) -> list[tuple[list[int], Tensor]]:
        """Return each batch's indices and losses."""
        found = []
        work = partial(self._differentiate, losses, scale)
        for indices, (values, gradients) in self._runner.batches(items, spans, work, "Training"):
            found.append((indices, values))
            for weight, gradient in zip(self._weights, gradients, strict=True):
                weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return found

    def _differentiate(
        self, losses: Callable[[list, Batch], Tensor], scale: float, items: list, batch: Batch
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        with torch.enable_grad():
            values = losses(items, batch)
            gradients = torch.autograd.grad(scale * values.sum(), self._weights, materialize_grads=True)
        return values.detach().cpu(), gradients

    def _shortfalls(self, examples: list[Example], batch: Batch) -> Tensor:
        """A hinge, so that a row that is safely right asks for no more change: [rows]."""
        with self._adapter.applied():
            readings = read(self._runner.encoder, examples, batch, self._runner.logits(batch))
        return functional.relu(self._margin - torch.stack([margin(own) for own in readings]))

    def _divergences(self, passages: list[Passage], batch: Batch) -> Tensor:
        """KL(base || adapted): [wanted]."""
        with torch.no_grad():
            base = self._runner.logits(batch).log_softmax(-1)
        with self._adapter.applied():
            adapted = self._runner.logits(batch).log_softmax(-1)
        return functional.kl_div(adapted, base, reduction="none", log_target=True).sum(-1)
