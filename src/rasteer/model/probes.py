"""Which ways of batching leave a model's output as it is, found by trying them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rasteer.errors import log
from rasteer.model.anatomy import Anatomy
from rasteer.model.batching import Span
from rasteer.model.layout import unsupported
from rasteer.model.tracing import probe_tokens

# The states of some spans, laid out for a widest line and a prefix.
Read = Callable[[list[Span], int, int], Tensor]


def check_causal(model: Any, read: Read, dtype: torch.dtype) -> None:
    a, b, c, d = probe_tokens(model, 4).tolist()
    states = read([Span((a, b, c), 0), Span((a, b, d), 0)], 0, 0)
    if not _agree(states[:2], states[3:5], dtype):
        raise unsupported(model, "its tokens see later ones, so it is not a causal language model")


def widest_tree(model: Any, read: Read, anatomy: Anatomy, limit: int) -> int:
    """How wide a prefix tree may be, or 0 if trees change this model's output."""
    if any(weight.dim() > 2 and "conv" in name for name, weight in anatomy.trunk.named_parameters()):
        return 0  # Convolutions and recurrences read their neighbours whatever the mask says.
    config = model.config.get_text_config()
    if getattr(config, "alibi", False) or getattr(config, "attn_config", None):
        return 0  # ALiBi measures distance along the line, too faintly for a 16-bit probe to notice.
    names = "sliding_window", "window_size", "attention_chunk_size", "original_max_position_embeddings"
    windows = [size for name in names if isinstance(size := getattr(config, name, None), int) and size > 0]
    widest = min(limit, 8192, *windows)
    return widest if _same_as_plain(model, read, anatomy.dtype, widest, 0) else 0


def takes_prefix_cache(model: Any, read: Read, dtype: torch.dtype, widest: int) -> bool:
    return bool(widest) and _same_as_plain(model, read, dtype, widest, 2)


def _same_as_plain(model: Any, read: Read, dtype: torch.dtype, widest: int, prefix: int) -> bool:
    tokens = probe_tokens(model, 12).tolist()
    spans = [Span((*tokens[:2], *tokens[start : start + 4]), 2) for start in (2, 5, 8)]
    try:
        return _agree(read(spans, widest, prefix), read(spans, 0, 0), dtype)
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        log.debug("This model takes no %s (%s).", "prefix cache" if prefix else "tree masks", error)
        return False


def _agree(ours: Tensor, plain: Tensor, dtype: torch.dtype) -> bool:
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    return bool((ours - plain).norm() <= tolerance * plain.norm())
