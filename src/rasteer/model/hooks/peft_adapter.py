"""A peft adapter that lives beside the model, and is part of it only inside a `with` block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rasteer.model.anatomy.parts import is_linear
from rasteer.model.execution.runner import Runner


def output_projections(runner: Runner, kind: str) -> list[str]:
    """The paths of the projections that follow the "heads" or the "neurons"."""
    return [site.path for site in runner.anatomy.sites if site.kind == kind]


def attention_inputs(runner: Runner) -> list[str]:
    """The paths of the query, key and value projections: the other linear modules of each attention block."""
    outputs = output_projections(runner, "heads")
    blocks = [runner.model.get_submodule(path.rpartition(".")[0]) for path in outputs]
    return [path for path in _linear_modules(runner, blocks) if path not in outputs]


def all_linear(runner: Runner) -> list[str]:
    return _linear_modules(runner, runner.anatomy.layers)


def _linear_modules(runner: Runner, parents: Sequence[nn.Module]) -> list[str]:
    paths = {module: path for path, module in runner.model.named_modules()}
    linears = [module for parent in parents for module in parent.modules() if is_linear(module)]
    # An unmerged adapter's wrapper holds linear modules of its own.
    inner = {part for module in linears for part in module.modules() if part is not module}
    return [paths[module] for module in linears if module not in inner]


def holder_name(path: str) -> str:
    """What peft calls the module at `path`."""
    return path.replace(".", "-")


def _place_of(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """A projection's parent, and its name there. The user's unmerged adapter stays around it."""
    if hasattr(module := model.get_submodule(path), "base_layer"):
        return module, "base_layer"
    parent, _, name = path.rpartition(".")
    return model.get_submodule(parent), name


class PeftAdapter:
    """peft rewrites the model that it is given, so it is given a holder of the target modules alone."""

    def __init__(self, model: Any, paths: Sequence[str], config: Any, seed: int) -> None:
        import peft

        places = {holder_name(path): _place_of(model, path) for path in paths}
        holder = nn.ModuleDict({name: getattr(*place) for name, place in places.items()})
        config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in holder.values())
        for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit"):
            setattr(holder, flag, getattr(model, flag, False))
        base_weights = set(map(id, holder.parameters()))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            peft.inject_adapter_in_model(config, holder)
        holder.eval()
        weights = holder.named_parameters()
        self.weights = {name: weight for name, weight in weights if id(weight) not in base_weights}
        for weight in self.weights.values():
            weight.data = weight.data.float()  # Adam's small steps would be lost in 16 bits.
        self._swaps = [(*place, holder[name]) for name, place in places.items()]
        self.initial = self.state()

    def state(self) -> dict[str, Tensor]:
        return {name: weight.detach().cpu().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def load(self, state: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(state[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for parent, name, wrapped in self._swaps:
                undo.callback(setattr, parent, name, getattr(parent, name))
                setattr(parent, name, wrapped)
            yield
