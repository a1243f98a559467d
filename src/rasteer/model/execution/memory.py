"""How much memory a pass takes, and gradient checkpointing for when that is more than there is room for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from rasteer.errors import RasteerError
from rasteer.model.anatomy.sites import Anatomy

REMEDY = "Try --dtype bfloat16, --quantize 4bit or shorter rows."
_FEWEST_BATCH_TOKENS, _MOST_GPU_BATCH_TOKENS = 256, 16384
# Larger batches fall out of the processor's cache, and run no faster.
_MOST_CPU_BATCH_TOKENS, _CPU_ACTIVATION_BYTES = 1024, 2**32
# For each token of a batch, a decoding cache may hold this many tokens, or else this many bytes.
_CACHED_TOKENS, _CACHED_BYTES = 10, 2**20


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or should_reduce_batch_size(error)


@contextmanager
def out_of_memory_explained() -> Iterator[None]:
    """For work outside a batch, which cannot be split."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RasteerError(f"Out of memory. {REMEDY}") from error


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + pooled


def kept_bytes(anatomy: Anatomy) -> int:
    """About what autograd keeps for each token, without checkpointing."""
    shape = anatomy.shape
    return (4 * sum(shape.neurons) + 20 * shape.hidden * shape.layers) * anatomy.dtype.itemsize


def cached_tokens(token_bytes: int) -> float:
    """How many tokens a decoding cache may hold for each token of a batch. `token_bytes` is 0 if unknown."""
    return max(_CACHED_TOKENS, _CACHED_BYTES / token_bytes if token_bytes else 0)


def cpu_batch_tokens(anatomy: Anatomy) -> int:
    return _within(_CPU_ACTIVATION_BYTES // kept_bytes(anatomy), _MOST_CPU_BATCH_TOKENS)


def gpu_batch_tokens(model: nn.Module, anatomy: Anatomy, free: int) -> int:
    """A backward pass may use a quarter of the weights' memory, and half of what is free."""
    weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    return _within(min(free // 2, max(weights // 4, 2**31)) // kept_bytes(anatomy), _MOST_GPU_BATCH_TOKENS)


def gpu_inference_tokens(anatomy: Anatomy, token_bytes: int, free: int) -> int:
    """Without gradients, one layer's activations and a decoding cache may use half of what is free."""
    cache = max(_CACHED_TOKENS * token_bytes, _CACHED_BYTES)
    return _within(free // 2 // (kept_bytes(anatomy) // anatomy.shape.layers + cache), _MOST_GPU_BATCH_TOKENS)


def _within(tokens: int, most: int) -> int:
    return max(_FEWEST_BATCH_TOKENS, min(most, tokens))


@contextmanager
def checkpointed(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Autograd keeps only each layer's input, and runs the layer again in the backward pass.

    So whatever steers the model must stay in place until then. transformers' own switch would need training
    mode, with its dropout, and would discard the key-value cache.
    """
    with ExitStack() as undo:
        # Stopping early would skip the hook with which accelerate puts an offloaded weight away.
        undo.enter_context(set_checkpoint_early_stop(False))
        for layer in layers:
            if "forward" in vars(layer):
                undo.callback(setattr, layer, "forward", layer.forward)
            else:
                undo.callback(delattr, layer, "forward")
            layer.forward = partial(recomputed, layer.forward)
        yield


def recomputed(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return checkpoint(partial(function, **keywords), *args, use_reentrant=False, preserve_rng_state=False)
