"""Loading a model and taking its logits, with no part of rasteer.

Run as a script, it reads a request as JSON on stdin, and saves the logits of that export.
"""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class _InFloat32(TorchFunctionMode):
    """Widens 16-bit weights one at a time, as they are used.

    16-bit arithmetic is noisier than a gentle patch is strong, and a widened copy of the whole model
    would need twice its size in memory.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def load(
    loader: str, folder: str, dtype: str, device: str, trust_remote_code: bool, adapter: str | None = None
) -> Any:
    settings = transformers.PreTrainedConfig.get_config_dict(folder)[0].get("quantization_config") or {}
    # MXFP4's kernels need a GPU.
    is_mxfp4 = settings.get("quant_method") == "mxfp4"
    unpacking = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    model, report = getattr(transformers, loader).from_pretrained(
        folder,
        dtype=dtype,
        device_map={"": device},
        trust_remote_code=trust_remote_code,
        use_kernels=False,
        output_loading_info=True,
        **unpacking,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}.")
    for module in model.modules():
        # bitsandbytes would repack a 4-bit weight for a CPU kernel that rounds more, and refuses some shapes.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter, torch_device=str(model.device))
    return model.eval()


@torch.no_grad()
def logits_of(model: Any, tokens: list[int]) -> np.ndarray:
    """[tokens, vocabulary], in fp32. A quantised model keeps the arithmetic that its kernels need."""
    inputs = torch.tensor([tokens], device=model.device)
    with nullcontext() if getattr(model, "is_quantized", False) else _InFloat32():
        return model(input_ids=inputs, use_cache=False).logits[0].float().cpu().numpy()


if __name__ == "__main__":
    request = json.load(sys.stdin)
    np.save(request["logits"], logits_of(load(**request["model"]), request["tokens"]))
