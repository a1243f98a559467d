"""One forward pass, with what went into and came out of every module."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rasteer.model.anatomy.parts import device_of, frozen

TRACED_TOKENS = 7


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """The first tensor in and out, or None. Calls are listed in the order in which they finish."""

    path: str
    module: nn.Module
    input: Tensor | None
    output: Tensor | None

    def is_inside(self, path: str) -> bool:
        return self.path == path or self.path.startswith(path + ".")


def first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else None
    values = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return next((tensor for item in values if (tensor := first_tensor(item)) is not None), None)


def probe_tokens(model: Any, count: int = TRACED_TOKENS) -> Tensor:
    """[count] distinct ordinary tokens: special ones gather at both ends of a vocabulary."""
    embedding = model.get_input_embeddings()
    size = embedding.weight.shape[0]
    return torch.linspace(size * 0.05, size * 0.6, count, device="cpu").long().to(device_of(embedding))


@torch.no_grad()
def trace(model: Any) -> list[ModuleCall]:
    """The last call is the model's own, whose output is the logits."""
    calls: list[ModuleCall] = []
    inputs: list[Tensor | None] = []

    # Copies, because some families add the residual in place.
    def copy(value: Any) -> Tensor | None:
        tensor = first_tensor(value)
        return None if tensor is None else tensor.detach().clone()

    def enter(module: nn.Module, args: tuple, kwargs: dict) -> None:
        inputs.append(copy([args, kwargs.get("hidden_states"), kwargs]))

    def leave(path: str, module: nn.Module, args: tuple, output: Any) -> None:
        calls.append(ModuleCall(path, module, inputs.pop(), copy(output)))

    with ExitStack() as hooks, frozen(model):
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(leave, path)))
        model(input_ids=probe_tokens(model)[None], use_cache=False)
    return calls
