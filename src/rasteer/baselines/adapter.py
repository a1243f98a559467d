"""peft adapters as candidates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import peft
import torch
from torch import Tensor

from rasteer.config.baselines import BASELINES
from rasteer.methods.base import NotApplicable
from rasteer.methods.context import Context
from rasteer.model.execution.runner import Runner, Steer
from rasteer.model.hooks.peft_adapter import PeftAdapter, attention_inputs, holder_name, output_projections
from rasteer.storage import cached, digest

T = TypeVar("T")
State = dict[str, Tensor]
# An adapter's effect is linear in the weights with one of these in their name, so they carry its strength.
_LINEAR_IN = ("lora_B", "ia3_l")


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    adapter: PeftAdapter
    state: State
    id: str

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in self.state.values())

    def at_strength(self, strength: float) -> "AdapterWeights":
        state = {
            name: self.adapter.initial[name].lerp(weight, strength)
            if any(n in name for n in _LINEAR_IN)
            else weight
            for name, weight in self.state.items()
        }
        return replace(self, state=state, id=digest(self.id, strength))

    def steer(self, runner: Runner) -> Steer:
        return self._applied

    @contextmanager
    def _applied(self) -> Iterator[None]:
        self.adapter.load(self.state)
        with self.adapter.applied():
            yield


def new_lora(context: Context, paths: Sequence[str]) -> PeftAdapter:
    rank = BASELINES.lora_rank
    return _new(context, paths, partial(peft.LoraConfig, r=rank, lora_alpha=2 * rank))


def new_ia3(context: Context) -> PeftAdapter:
    neurons = output_projections(context.runner, "neurons")
    config = partial(peft.IA3Config, feedforward_modules=list(map(holder_name, neurons)))
    return _new(context, attention_inputs(context.runner) + neurons, config)


def cached_training(key: object, train: Callable[[], T]) -> T:
    return cached(
        "adapter", key, train, torch.save, partial(torch.load, map_location="cpu", weights_only=True)
    )


def _new(context: Context, paths: Sequence[str], config: Any) -> PeftAdapter:
    model = context.runner.model
    try:
        return PeftAdapter(model, paths, config(target_modules=list(map(holder_name, paths))), context.seed)
    except ValueError as error:
        raise NotApplicable(f"peft cannot adapt this model: {str(error)[:200]}") from error
