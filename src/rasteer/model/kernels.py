"""Faster ways for a CPU to compute what two slow modules compute, equal to within fp32 rounding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import FastGELUActivation, NewGELUActivation

_TOKENS_AT_ONCE = 1024


@contextmanager
def fast_cpu_kernels(model: Any) -> Iterator[None]:
    """Only for fp32 on a CPU: in 16 bits the rounding would differ from that of the model as it ships."""
    with ExitStack() as undo:
        if all(w.device.type == "cpu" and w.dtype == torch.float32 for w in model.parameters()):
            for module, forward in _replacements(model):
                # A forward of the instance's own is someone else's: accelerate's, or the user's.
                if "forward" not in vars(module):
                    module.forward = forward
                    undo.callback(delattr, module, "forward")
        yield


def _replacements(model: Any) -> Iterator[tuple[nn.Module, Callable]]:
    unembedding = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if type(unembedding) is nn.Linear:
        yield unembedding, partial(_unembed_in_slices, unembedding)
    for module in model.modules():
        # These spell the formula out, in eight passes over memory.
        if type(module) in (NewGELUActivation, FastGELUActivation):
            yield module, partial(functional.gelu, approximate="tanh")


def _unembed_in_slices(module: nn.Linear, hidden: Tensor) -> Tensor:
    """With few positions and a whole vocabulary, one product falls out of the cache."""
    slices = [functional.linear(hidden, rows) for rows in module.weight.split(_TOKENS_AT_ONCE)]
    logits = torch.cat(slices, dim=-1)
    return logits if module.bias is None else logits + module.bias
