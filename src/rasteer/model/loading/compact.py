"""A large bf16 checkpoint on a CPU: it computes as in fp32, but its large weights stay in bf16.

That halves the memory, and training multiplies by the weights as they lie.
"""

from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from rasteer.model.execution.products import MOST_COPIED_WEIGHTS, FrozenLinear

# A smaller matrix, such as a router's, may be read by its model without being called.
_LEAST_NARROW_WEIGHTS = 2**20


def load_compact(loader: Any, config: Any, source: dict[str, Any], **options: Any) -> tuple[Any, dict] | None:
    """The model and `from_pretrained`'s report, or None if it is better loaded in fp32."""
    if config.dtype != torch.bfloat16 or getattr(config, "quantization_config", None):
        return None
    with init_empty_weights():
        skeleton = loader.from_config(
            config, dtype=torch.float32, trust_remote_code=source["trust_remote_code"]
        )
    if skeleton.num_parameters() <= MOST_COPIED_WEIGHTS:
        return None
    model, report = loader.from_pretrained(**source, **options | {"dtype": torch.bfloat16})
    stored = model.state_dict().keys()
    for path, buffer in model.named_buffers():
        # One that is computed, such as Gemma's embedding scale, has been rounded.
        buffer.data = skeleton.get_buffer(path) if path not in stored else _widened(buffer)
    for module in model.modules():
        if _stays_narrow(module) and module is not model.get_output_embeddings():
            module.forward = FrozenLinear(module)
        else:
            for weight in module.parameters(recurse=False):
                weight.data = _widened(weight)
    return model.requires_grad_(False), report


def _stays_narrow(module: nn.Module) -> bool:
    return type(module) is nn.Linear and module.weight.numel() >= _LEAST_NARROW_WEIGHTS


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.float() if tensor.is_floating_point() else tensor.data
