"""Stand-ins for modules that are slow on a CPU, or have no gradient. Results agree within rounding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from rasteer.model.anatomy.parts import replaced
from rasteer.model.execution.products import MOST_COPIED_WEIGHTS, FrozenLinear, fp32_product, gains_by_onednn


@contextmanager
def fast_cpu_kernels(model: Any) -> Iterator[None]:
    with ExitStack() as undo:
        if all(weight.device.type == "cpu" for weight in model.parameters()):
            is_fp32 = model.get_input_embeddings().weight.dtype == torch.float32
            for module, forward in _for_fp32(model) if is_fp32 else _for_bf16(model):
                # A forward of the instance's own is someone else's: accelerate's, or the user's.
                if "forward" not in vars(module):
                    module.forward = forward
                    undo.callback(delattr, module, "forward")
        yield


def _for_fp32(model: Any) -> Iterator[tuple[nn.Module, Callable]]:
    """In 16 bits these would round otherwise than the model as it ships."""
    unembedding = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    may_use_bf16 = sum(weight.numel() for weight in model.parameters()) <= MOST_COPIED_WEIGHTS
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and gains_by_onednn(module.weight):
            yield module, FrozenLinear(module, module is unembedding, may_use_bf16)
        elif type(module) in (NewGELUActivation, FastGELUActivation):
            # These spell the formula out, in eight passes over memory.
            yield module, partial(functional.gelu, approximate="tanh")


def _for_bf16(model: Any) -> Iterator[tuple[nn.Module, Callable]]:
    """Without oneDNN's bf16 kernels, torch takes 8 times as long as in fp32, and 80 times backwards."""
    if _has_bf16():
        return
    for module in model.modules():
        if type(module) in (nn.Linear, Conv1D) and module.weight.dtype == torch.bfloat16:
            yield module, partial(_bf16_through_fp32, module)


def _has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _bf16_through_fp32(module: Any, inputs: Tensor) -> Tensor:
    """A bf16 product also sums in fp32, and then rounds."""
    outputs = fp32_product(inputs, module.weight.T if isinstance(module, Conv1D) else module.weight)
    return (outputs if module.bias is None else outputs + module.bias).to(inputs.dtype)


@contextmanager
def without_hub_kernels(model: Any) -> Iterator[None]:
    """transformers may have given a loaded model kernels from the Hub, which need not have gradients."""
    with ExitStack() as undo:
        if getattr(model, "use_kernels", False) and hasattr(model, "reset_kernels"):
            undo.callback(model.set_use_kernels, True, mode=model.kernels_mode)
            model.reset_kernels()
        yield


@contextmanager
def differentiable_4bit(model: nn.Module) -> Iterator[None]:
    """With AVX-512 BF16, a bitsandbytes layer repacks its weight at its first pass.

    The kernel that it does so for has no gradient, and takes only some shapes.
    """
    with ExitStack() as undo:
        for module in model.modules():
            if not hasattr(module, "support_avx512bf16_for_cpu"):
                continue
            undo.enter_context(replaced(module, "support_avx512bf16_for_cpu", False))
            # The user has run this model already. Unpacking would round its weights again.
            if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
                undo.enter_context(replaced(module, "forward", partial(_Repacked.apply, module.forward)))
        yield


class _Repacked(torch.autograd.Function):
    """The backward pass reads the weight out of the layer, by running it on the identity."""

    @staticmethod
    def forward(ctx: Any, layer: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        ctx.layer, ctx.width = layer, inputs.shape[-1]
        return layer(inputs.detach()).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        # One more row, of zeros, gives the bias.
        outputs = ctx.layer(torch.eye(ctx.width + 1, ctx.width, dtype=gradient.dtype))
        return None, gradient @ (outputs[:-1] - outputs[-1]).T
