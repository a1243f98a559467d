"""LoRA as people train it: every linear layer, cross-entropy on the answer, and neither guard nor budget."""

import math
import random
from collections.abc import Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import torch

from rasteer.baselines.adapter import AdapterWeights, State, cached_training, new_lora
from rasteer.baselines.tuning import climbed, dev_accuracy
from rasteer.config.baselines import BASELINES
from rasteer.errors import log
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, answer_passage
from rasteer.measure.statistics import share_right
from rasteer.measure.traffic.changes import departs
from rasteer.methods import training
from rasteer.methods.adapt.sampling import epochs
from rasteer.methods.base import Method, NotApplicable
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

    def learning_rate_scale(self, step: int) -> float:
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


class _Setting(NamedTuple):
    """`ratio` is the number of replayed replies for each of the task's rows."""

    rate: float
    ratio: int
    steps: int

    def __str__(self) -> str:
        return f"learning rate {self.rate:g}, replay {self.ratio}:1, {self.steps} steps"


class LoraReplay(Method):
    """As a careful engineer trains it: the task's rows, mixed with the model's own replies to traffic."""

    has_budget = False

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        best = self.search(train)[:1]
        self.context.measure(best)
        return best

    def search(self, train: Sequence[Example]) -> list[Candidate]:
        """Every setting that was tried, best first. Merit is accuracy less the share of replies changed."""
        context, (replayed, watched) = self.context, self._traffic_parts()
        adapter, merits = new_lora(context, all_linear(context.runner)), dict[Candidate, float]()

        @cache
        def trial(setting: _Setting) -> Candidate:
            key = "lora-replay", tuple(setting), context.key(train)
            state = cached_training(key, partial(self._trained, adapter, train, replayed, setting))
            candidate = Candidate(str(setting), AdapterWeights(adapter, state, digest(key)))
            changed = sum(departs(context.runner, watched, candidate.change))
            log.info("With %s, %d of %d replies change.", setting, changed, len(watched))
            merits[candidate] = dev_accuracy(context, candidate) - changed / len(watched)
            return candidate

        def merit(rate: float, ratio: int) -> float:
            return merits[trial(_setting(rate, ratio, len(train)))]

        ratios = BASELINES.replay_ratios
        rate = climbed(BASELINES.replay_learning_rates, lambda rate: merit(rate, ratios[len(ratios) // 2]))
        best = _setting(rate, climbed(ratios, partial(merit, rate)), len(train))
        if share_right(context.score(trial(best), train, "Scoring"), context.match) < 1:
            trial(best._replace(steps=2 * best.steps))
        return sorted(merits, key=lambda candidate: -merits[candidate])

    def _traffic_parts(self) -> tuple[list[Passage], list[Passage]]:
        """The guard traffic's replies: those to train on, and those to choose by."""
        traffic = self.context.traffic
        passages = [row.passage for row in traffic.guard if len(row.passage)] if traffic else []
        if len(passages) < 2:
            raise NotApplicable("It needs --traffic, with replies to replay.")
        random.Random(self.context.seed).shuffle(passages)
        count = math.ceil(BASELINES.replay_choosing_share * len(passages))
        return passages[count:], passages[:count]

    def _trained(
        self, adapter: PeftAdapter, train: Sequence[Example], replayed: Sequence[Passage], setting: _Setting
    ) -> State:
        rng, count = random.Random(self.context.seed), _task_rows(setting.ratio)
        answers, replies = epochs(list(map(answer_passage, train)), rng), epochs(replayed, rng)
        batches = [
            [*islice(answers, count), *islice(replies, BASELINES.replay_rows - count)]
            for _ in range(setting.steps)
        ]
        return trained_plainly(self.context.runner, adapter, batches, setting.rate)


def _task_rows(ratio: int) -> int:
    """How many of each batch are the task's own rows."""
    return BASELINES.replay_rows // (ratio + 1)


def _setting(rate: float, ratio: int, train_rows: int) -> _Setting:
    needed = math.ceil(BASELINES.plain_epochs * train_rows / _task_rows(ratio))
    return _Setting(rate, ratio, max(needed, BASELINES.replay_steps))
