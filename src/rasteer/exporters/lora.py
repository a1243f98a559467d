"""An exact LoRA adapter for peft: A picks the scaled inputs, and B holds what each of them gains."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from rasteer.exporters.adapter import write_adapter
from rasteer.exporters.plan import Plan
from rasteer.exporters.result import Written

VLLM_LARGEST_RANK = 512


def write(plan: Plan, draft: Path) -> Written:
    factors = {}
    for key, edit in plan.edits_by_key().items():
        weight = plan.weights.read(key)
        factors[edit.path] = _factors(weight.T if edit.transposed else weight, edit.gains)
    plan.weights.close()
    # Servers read one rank and one scale for a whole adapter, so smaller factors are padded with zeros.
    rank = max(len(down) for down, _ in factors.values())
    tensors = {}
    for path, (down, up) in factors.items():
        tensors[f"{path}.lora_A.weight"] = pad(down, (0, 0, 0, rank - len(down)))
        tensors[f"{path}.lora_B.weight"] = pad(up, (0, rank - len(down)))
    if rank > VLLM_LARGEST_RANK:
        plan.warn(
            f"This adapter's rank is {rank}, and vLLM loads at most {VLLM_LARGEST_RANK}. peft loads it; "
            "for vLLM, export with --format checkpoint."
        )
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "lora_dropout": 0.0, "bias": "none"}
    return write_adapter(plan, draft, f"a LoRA adapter of rank {rank}", settings, tensors)


def _factors(weight: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """A [rank, inputs] and B [outputs, rank] with weight + B A = weight * gains, for [outputs, inputs]."""
    outputs, inputs = weight.shape
    scaled = (gains != 1).nonzero()[:, 0]
    if len(scaled) > outputs:
        # No matrix has a higher rank than its shorter side.
        return weight.float() * (gains - 1), torch.eye(outputs)
    return one_hot(scaled, inputs).float(), weight[:, scaled].float() * (gains[scaled] - 1)
