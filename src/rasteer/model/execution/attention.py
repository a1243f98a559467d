"""Which attention function a model runs while rasteer works on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_AFTER_PREFIX, _BF16 = "rasteer_after_prefix", "rasteer_bf16"
# Attention in bf16 keeps every score for the backward pass. Longer lines have too many.
_MOST_BF16_KEYS = 768


@contextmanager
def configured(config: PreTrainedConfig, name: str, value: object) -> Iterator[None]:
    before = getattr(config, name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, before)


def _running(config: PreTrainedConfig, implementation: str) -> AbstractContextManager[None]:
    # The public setter would also overwrite the sub-configs.
    return configured(config, "_attn_implementation_internal", implementation)


def takes_masks(config: PreTrainedConfig) -> bool:
    """Flash attention reads a mask as padding only, and a function of the user's own may do anything."""
    return config._attn_implementation in (None, "eager", "sdpa")


@contextmanager
def maskable_attention(model: nn.Module) -> Iterator[None]:
    """Replace flash and flex attention by PyTorch's, which computes the same and follows any mask."""
    with ExitStack() as undo:
        # Older families build a class for flash attention, which no setting switches afterwards.
        if not any("Flash" in type(module).__name__ for module in model.modules()):
            for part in model.modules():
                name = (part.config._attn_implementation or "") if isinstance(part, PreTrainedModel) else ""
                if isinstance(part, PreTrainedModel) and ("flash" in name or "flex" in name):
                    is_capped = getattr(part.config, "attn_logit_softcapping", None)
                    can_fuse = part._supports_sdpa and not is_capped
                    undo.enter_context(_running(part.config, "sdpa" if can_fuse else "eager"))
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans its attention anew for each shape of batch, and nearly every pass of ours has a new one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def bf16_attention(config: PreTrainedConfig) -> AbstractContextManager[None]:
    """In place of PyTorch's fused attention, which gains nothing from a CPU's bf16 instructions."""
    AttentionInterface.register(_BF16, attend_in_bf16)
    AttentionMaskInterface.register(_BF16, sdpa_mask)
    return _running(config, _BF16) if config._attn_implementation == "sdpa" else nullcontext()


def attend_in_bf16(
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """`query` is [lines, heads, tokens, width]. Only passes under an additive mask of ours use bf16."""
    (lines, heads, tokens, width), (_, key_heads, length, _) = query.shape, keys.shape
    is_worth_it = tokens > 1 and length <= _MOST_BF16_KEYS
    if attention_mask is None or not (attention_mask.is_floating_point() and is_worth_it):
        return sdpa_attention_forward(module, query, keys, values, attention_mask, **keywords)
    queries = (query * (keywords.get("scaling") or width**-0.5)).bfloat16()
    scores = queries.reshape(lines, key_heads, -1, width) @ keys.bfloat16().mT
    weights = (scores.view(lines, heads, tokens, length) + attention_mask.bfloat16()).softmax(-1)
    output = weights.view_as(scores) @ values.bfloat16()
    return output.view(lines, heads, tokens, -1).transpose(1, 2).to(query.dtype).contiguous(), None


def attending_after_prefix(config: PreTrainedConfig) -> AbstractContextManager[None]:
    AttentionInterface.register(_AFTER_PREFIX, attend_after_prefix)
    return _running(config, _AFTER_PREFIX)


def attend_after_prefix(
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """One new token for each line. All lines read the one copy of the prefix, in a single product.

    `query` is [lines, heads, 1, width], `keys` come from a `GrowingCache`, and `s_aux` [heads] are gpt-oss's
    attention sinks. Returns [lines, 1, heads, width].
    """
    prefix_keys, prefix_values = (part[0].float() for part in vars(keys)["prefix"])
    (lines, key_heads, length, width), prefix = keys.shape, prefix_keys.shape[1]
    # Query heads that share a key head become rows of one matrix, so no key is repeated.
    queries = query.reshape(lines, key_heads, -1, width).float() * (scaling or width**-0.5)

    def times_shared(by_line: Tensor, shared: Tensor) -> Tensor:
        return (by_line.transpose(0, 1).flatten(1, 2) @ shared).unflatten(1, (lines, -1)).transpose(0, 1)

    scores = torch.cat([times_shared(queries, prefix_keys.mT), queries @ keys.float().mT], -1)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores += attention_mask
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.view(1, key_heads, -1, 1).expand(lines, -1, -1, -1)], -1)
    weights = scores.softmax(-1)
    output = weights[..., prefix : prefix + length] @ values.float()
    output += times_shared(weights[..., :prefix], prefix_values)
    return output.view(lines, 1, query.shape[1], -1).to(query.dtype), None
