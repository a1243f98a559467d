"""LoRA as people train it: every linear layer, cross-entropy on the answer, and neither guard nor budget."""

import random
from collections.abc import Sequence
from functools import cache, partial

import torch

from rasteer.baselines.adapter import AdapterWeights, State, cached_training, new_lora
from rasteer.baselines.tuning import climbed, dev_accuracy
from rasteer.config.baselines import BASELINES
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, answer_passage
from rasteer.methods import training
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate
from rasteer.methods.losses import CrossEntropy
from rasteer.methods.training import Plan, Term
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.peft_adapter import PeftAdapter, all_linear
from rasteer.storage import digest


class LoraPlain(Method):
    has_budget = False

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        context, rates = self.context, BASELINES.plain_learning_rates
        adapter = new_lora(context, all_linear(context.runner))

        @cache
        def trained(rate: float) -> tuple[float, Candidate]:
            key = "lora-plain", rate, context.key(train)
            state = cached_training(key, partial(self._trained, adapter, train, rate))
            candidate = Candidate(f"learning rate {rate:g}", AdapterWeights(adapter, state, digest(key)))
            return dev_accuracy(context, candidate), candidate

        _, best = trained(climbed(rates, lambda rate: trained(rate)[0]))
        context.measure([best])
        return [best]

    def _trained(self, adapter: PeftAdapter, train: Sequence[Example], rate: float) -> State:
        rng, size = random.Random(self.context.seed), BASELINES.plain_rows
        passages = list(map(answer_passage, train))
        epochs = [rng.sample(passages, len(passages)) for _ in range(BASELINES.plain_epochs)]
        batches = [epoch[start : start + size] for epoch in epochs for start in range(0, len(epoch), size)]
        return trained_plainly(self.context.runner, adapter, batches, rate)


class _Batches(Plan):
    def __init__(self, runner: Runner, batches: Sequence[Sequence[Passage]]) -> None:
        self._loss, self._batches, self.steps = CrossEntropy(runner), batches, len(batches)

    def pace(self, step: int) -> float:
        return 1 - step / self.steps

    def terms(self, step: int) -> list[Term]:
        batch = self._batches[step]
        return [Term(self._loss, passage, 1 / sum(map(len, batch))) for passage in batch]


def trained_plainly(
    runner: Runner, adapter: PeftAdapter, batches: Sequence[Sequence[Passage]], rate: float
) -> State:
    """As transformers' Trainer does by default: AdamW, a linear decay, and gradients clipped at 1."""
    adapter.load(adapter.initial)
    optimiser = torch.optim.AdamW(adapter.weights.values(), rate, weight_decay=0.0)
    training.train(
        runner, _Batches(runner, batches), optimiser, adapter.applied, f"Training a plain LoRA at {rate:g}"
    )
    return adapter.state()
