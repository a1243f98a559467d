"""LoRA as people train it: every linear layer, cross-entropy on the answer, and neither guard nor budget."""

import random
from collections.abc import Sequence
from functools import cache, partial

import torch

from rasteer.baselines.adapter import AdapterWeights, State, load_tensors, new_lora
from rasteer.baselines.tuning import dev_accuracy
from rasteer.config.baselines import BASELINES
from rasteer.measure.examples import Example
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate
from rasteer.methods.gradients import add_gradient, answer_spans, cross_entropy
from rasteer.model.peft_adapter import PeftAdapter, all_linear
from rasteer.progress import track
from rasteer.storage import cached, digest


class LoraPlain(Method):
    has_budget = False

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        context, rates = self.context, BASELINES.plain_learning_rates
        adapter = new_lora(context, all_linear(context.runner))

        @cache
        def trained(index: int) -> tuple[float, Candidate]:
            key = "lora-plain", rates[index], context.key(train)
            build = partial(self._trained, adapter, train, rates[index])
            weights = AdapterWeights(
                adapter, cached("adapter", key, build, torch.save, load_tensors), digest(key)
            )
            candidate = Candidate(f"learning rate {rates[index]:g}", weights)
            return dev_accuracy(context, candidate), candidate

        best, last = len(rates) // 2, None
        while best != last:
            near = [index for index in (best, best - 1, best + 1) if 0 <= index < len(rates)]
            best, last = max(near, key=lambda index: trained(index)[0]), best
        context.measure([trained(best)[1]])
        return [trained(best)[1]]

    def _trained(self, adapter: PeftAdapter, train: Sequence[Example], rate: float) -> State:
        """As transformers' Trainer does by default: AdamW, a linear decay, and gradients clipped at 1."""
        runner, weights, rng = (
            self.context.runner,
            list(adapter.weights.values()),
            random.Random(self.context.seed),
        )
        epochs = [rng.sample(list(train), len(train)) for _ in range(BASELINES.plain_epochs)]
        size = BASELINES.plain_rows
        steps = [epoch[start : start + size] for epoch in epochs for start in range(0, len(epoch), size)]

        adapter.load(adapter.initial)
        optimiser = torch.optim.AdamW(weights, rate, weight_decay=0.0)
        for step, rows in enumerate(track(steps, f"Training a plain LoRA at {rate:g}")):
            optimiser.param_groups[0]["lr"] = rate * (1 - step / len(steps))
            optimiser.zero_grad()
            scale = 1 / sum(len(row.answer.tokens) for row in rows)
            add_gradient(
                runner, weights, adapter.applied, rows, answer_spans, partial(cross_entropy, runner), scale
            )
            if torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                optimiser.step()
        return adapter.state()
