"""Telling models apart: loosely, for patches, and exactly, for the cache."""

import base64
import binascii
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from rasteer.model.parts import is_packed

_VALUES_EACH = 6


def _weights(root: nn.Module) -> Iterator[Tensor]:
    """Every parameter, with offloaded ones fetched one module at a time."""
    for _, module in sorted(root.named_modules(), key=lambda pair: pair[0]):
        if next(module.parameters(recurse=False), None) is not None:
            with align_module_device(module):
                yield from (weight for _, weight in sorted(module.named_parameters(recurse=False)))


def fingerprint(embedding: nn.Module, layers: Sequence[nn.Module]) -> str:
    """A few values of the embedding and of each weight of the middle and last layers, as base64 fp16.

    Values, not a hash, so that rounding to another dtype can be told from training. Quantised
    weights give NaN, which matches anything.
    """
    values: list[float] = []
    for module in (embedding, layers[len(layers) // 2], layers[-1]):
        count = _VALUES_EACH * (4 if module is embedding else 1)
        for weight in _weights(module):
            # Multiples of the golden ratio fall on different rows and columns.
            places = [int(n * 0.6180339887 % 1 * weight.numel()) for n in range(1, count + 1)]
            unreadable = is_packed(weight) or weight.is_meta
            values += [np.nan] * count if unreadable else weight.detach().flatten()[places].tolist()
    return base64.b64encode(np.array(values, dtype="<f2").tobytes()).decode()


def fingerprints_match(first: str, second: str) -> bool:
    try:
        ours, theirs = (
            np.frombuffer(base64.b64decode(text), "<f2").astype(float) for text in (first, second)
        )
    except (binascii.Error, ValueError):
        return False
    if ours.shape != theirs.shape:
        return False
    known = ~(np.isnan(ours) | np.isnan(theirs))
    # Half a bf16 step, and half an fp16 step on each side.
    return bool(np.allclose(ours[known], theirs[known], rtol=2**-8 + 2**-9, atol=2e-7))


def weights_digest(model: Any) -> str:
    """Changes with any weight, dtype or setting of the architecture.

    Exact sums of the weights' bits along rows and columns stand in for the bytes, which may be on a GPU.
    """
    state = hashlib.sha256(model.config.to_json_string(use_diff=False).encode())
    for weight in _weights(model):
        if weight.is_meta:
            continue
        integers = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
        bits = weight.data.flatten().view(integers)
        state.update(str(weight.dtype).encode())
        for chunk in bits.view(-1, math.gcd(len(bits), 1024)).split(4096):
            state.update(torch.cat([chunk.sum(0), chunk.sum(1)]).cpu().numpy().tobytes())
    return state.hexdigest()
