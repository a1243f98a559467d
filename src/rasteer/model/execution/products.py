"""Products with frozen fp32 weights, in the fastest form that the CPU has.

With AVX-512, oneDNN's fp32 product can be twice as fast as torch's default, and its bf16 product four times.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

# For a smaller matrix, calling oneDNN costs more than it saves.
_LEAST_WEIGHTS = 2**16


@cache
def prefers_onednn() -> bool:
    """With only AVX2, it is the slower of the two."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def has_bf16_instructions() -> bool:
    return prefers_onednn() and torch.cpu._is_avx512_bf16_supported()


def gains_by_onednn(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    return is_plain and weight.numel() >= _LEAST_WEIGHTS and prefers_onednn()


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """[..., inputs] times [outputs, inputs] -> [..., outputs], in the inputs' dtype, without a gradient."""
    if inputs.numel() and gains_by_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(inputs.float(), weight, None, "none", [], "").to(
            inputs.dtype
        )
    return functional.linear(inputs.to(weight.dtype), weight).to(inputs.dtype)


class FrozenLinear:
    """Stands in for a linear module's `forward`. While `is_rounded`, it multiplies in bf16.

    The unembedding rounds only its gradient, since bf16 would tie many logits.
    """

    def __init__(self, module: Any, is_unembedding: bool, keeps_copy: bool) -> None:
        self._module, self.is_unembedding, self._keeps_copy = module, is_unembedding, keeps_copy
        self.is_rounded = False
        self._copy: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        module = self._module
        if module.weight.requires_grad:
            return type(module).forward(module, inputs)
        outputs = _Product.apply(inputs, self)
        return outputs if module.bias is None else outputs + module.bias

    def weight(self, rounded: bool) -> Tensor:
        """[outputs, inputs]"""
        weight = self._module.weight.T if isinstance(self._module, Conv1D) else self._module.weight
        if not rounded:
            return weight
        copy = weight.bfloat16() if self._copy is None else self._copy
        self._copy = copy if self._keeps_copy else None
        return copy


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer, ctx.is_rounded = layer, layer.is_rounded
        return linear(inputs, layer.weight(layer.is_rounded and not layer.is_unembedding))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return linear(gradient, ctx.layer.weight(ctx.is_rounded).T), None


@contextmanager
def rounded_products(model: nn.Module) -> Iterator[bool]:
    """For work that only shapes a patch, and never for what judges one. Yields whether it rounds any."""
    forwards = (vars(module).get("forward") for module in model.modules())
    layers = [layer for layer in forwards if isinstance(layer, FrozenLinear) and not layer.is_rounded]
    try:
        for layer in layers:
            layer.is_rounded = has_bf16_instructions()
        yield any(layer.is_rounded for layer in layers)
    finally:
        for layer in layers:
            layer.is_rounded = False
