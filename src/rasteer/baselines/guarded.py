"""`lora` and `ia3`: one guarded training run, and a choice among its checkpoints and strengths."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch

from rasteer.baselines.adapter import AdapterWeights, State, load_tensors, new_ia3, new_lora
from rasteer.baselines.training import GuardedTraining
from rasteer.config.baselines import BASELINES
from rasteer.config.commands import CompareConfig
from rasteer.measure.examples import Example
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate
from rasteer.model.peft_adapter import PeftAdapter, attention_inputs, output_projections
from rasteer.storage import cached, digest


class Guarded(Method):
    learning_rate: ClassVar[float]

    @abstractmethod
    def new_adapter(self) -> PeftAdapter: ...

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        context, adapter, steps = self.context, self.new_adapter(), CompareConfig.of(self.options).steps

        def build() -> dict[int, State]:
            wanted = {max(1, round(share * steps)) for share in BASELINES.checkpoints}
            run = GuardedTraining(context, train, adapter).run(steps, self.learning_rate)
            return {step: adapter.state() for step in run if step in wanted}

        key = type(self).__name__, self.learning_rate, steps, context.key(train), context.max_kl
        saved = [
            Candidate(f"{step} steps", AdapterWeights(adapter, state, digest(key, step)))
            for step, state in cached("adapter", key, build, torch.save, load_tensors).items()
        ]
        context.measure(saved)
        last, strengths = saved[-1], list(BASELINES.strengths)
        last.preferred = True
        if last.kl > context.allowance > 0:
            strengths += [share * (context.allowance / last.kl) ** 0.5 for share in (0.95, 0.7)]
        return saved + [last.at_strength(strength) for strength in strengths if strength > 0]


class GuardedLora(Guarded):
    """On every attention projection, and on each MLP's down projection."""

    learning_rate = BASELINES.lora_learning_rate

    def new_adapter(self) -> PeftAdapter:
        runner = self.context.runner
        outputs = output_projections(runner, "heads") + output_projections(runner, "neurons")
        return new_lora(self.context, attention_inputs(runner) + outputs)


class GuardedIa3(Guarded):
    """A factor for every query, key and value, and for every MLP neuron."""

    learning_rate = BASELINES.ia3_learning_rate

    def new_adapter(self) -> PeftAdapter:
        return new_ia3(self.context)
