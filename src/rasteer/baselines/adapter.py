"""A peft adapter that lives beside the model, and is part of it only inside a `with` block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rasteer.baselines.rival import NotApplicable
from rasteer.errors import require
from rasteer.model.parts import is_linear
from rasteer.model.runner import Runner


def import_peft() -> ModuleType:
    return require("peft", "peft", "Comparing with LoRA and IA3")


def output_projections(runner: Runner, kind: str) -> list[str]:
    """The paths of the projections that follow the "heads" or the "neurons"."""
    return [site.path for site in runner.anatomy.sites if site.kind == kind]


def attention_inputs(runner: Runner) -> list[str]:
    """The paths of the query, key and value projections: the other linear modules of each attention block."""
    outputs = output_projections(runner, "heads")
    blocks = [path.rpartition(".")[0] for path in outputs]
    return [
        path
        for block in blocks
        for path, module in runner.model.get_submodule(block).named_modules(prefix=block)
        if is_linear(module) and path not in outputs
    ]


def holder_name(path: str) -> str:
    """What peft calls the module at `path`."""
    return path.replace(".", "-")


class Adapter:
    """peft rewrites the model that it is given, so it is given a holder of the target modules alone."""

    def __init__(self, runner: Runner, paths: Sequence[str], config: Any, seed: int) -> None:
        model = runner.model
        if getattr(model, "peft_config", None):
            raise NotApplicable("The model already holds a peft adapter. Merge it first.")
        holder = nn.ModuleDict({holder_name(path): model.get_submodule(path) for path in paths})
        config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in holder.values())
        for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            setattr(holder, flag, getattr(model, flag, False))
        own = set(map(id, holder.parameters()))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                import_peft().inject_adapter_in_model(config, holder)
            except ValueError as error:
                raise NotApplicable(f"peft cannot adapt this model: {str(error)[:200]}") from error
        holder.eval()
        self.weights = {name: weight for name, weight in holder.named_parameters() if id(weight) not in own}
        for weight in self.weights.values():
            weight.data = weight.data.float()  # Adam's small steps would be lost in 16 bits.
        self._swaps = [
            (model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2], holder[holder_name(path)])
            for path in paths
        ]
        self.initial = self.state()

    def state(self) -> dict[str, Tensor]:
        return {name: weight.detach().cpu().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def load(self, state: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(state[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        originals = [getattr(parent, name) for parent, name, _ in self._swaps]
        try:
            for parent, name, wrapped in self._swaps:
                setattr(parent, name, wrapped)
            yield
        finally:
            for (parent, name, _), original in zip(self._swaps, originals, strict=True):
                setattr(parent, name, original)
