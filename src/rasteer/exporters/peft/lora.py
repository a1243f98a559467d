"""An exact LoRA adapter for peft, in which each projection has the rank that it needs."""

import re
from dataclasses import replace
from pathlib import Path

from rasteer.exporters import vllm
from rasteer.exporters.factors import lora_dtype, lora_factors
from rasteer.exporters.formats import Written
from rasteer.exporters.peft.adapter import target_name, write_adapter
from rasteer.exporters.plan import Plan


def write(plan: Plan, draft: Path) -> Written:
    factors = lora_factors(plan)
    by_path = {path: len(lora.a) for path, lora in factors.items()}
    rank = max(by_path.values())
    lower = {re.escape(target_name(plan, path)): size for path, size in by_path.items() if size < rank}
    # Alpha equals the rank everywhere, so the scale is 1 even in a server that ignores the patterns.
    ranks = {"r": rank, "lora_alpha": rank, "rank_pattern": lower, "alpha_pattern": lower}
    settings = {"peft_type": "LORA", **ranks, "lora_dropout": 0.0, "bias": "none"}
    tensors = {}
    for path, lora in factors.items():
        tensors[f"{path}.lora_A.weight"], tensors[f"{path}.lora_B.weight"] = lora
    title = f"a LoRA adapter of rank {'up to ' if lower else ''}{rank}"
    written = write_adapter(plan, draft, title, settings, tensors, lora_dtype(plan))
    cautions = written.cautions + vllm.on_lora(plan, rank) + vllm.on_chat(plan) + vllm.on_penalty(plan)
    needs_patch = bool(plan.source.adapter) or any(edit.has_gains for edit in plan.edits)
    return replace(written, rank=rank, cautions=cautions, needs_patch=needs_patch)
