"""What the two peft formats share: the folder, the choice of modules, and the way to load them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rasteer.exporters.checkpoint import write_json
from rasteer.exporters.plan import Plan, dtype_name, narrowed
from rasteer.exporters.shards import write_shard
from rasteer.exporters.verifying import verify_in_transformers
from rasteer.exporters.written import Written


def write_adapter(
    plan: Plan,
    folder: Path,
    title: str,
    settings: dict[str, Any],
    tensors: dict[str, Tensor],
    dtype: torch.dtype,
) -> Written:
    """`settings` go into adapter_config.json; `tensors` are named from the root of the base model."""
    folder.mkdir()
    stored = {f"base_model.model.{name}": narrowed(tensor, dtype, name) for name, tensor in tensors.items()}
    write_shard(folder / "adapter_model.safetensors", stored)
    write_json(folder / "adapter_config.json", settings | _shared_settings(plan))
    if plan.source.adapter and plan.source.adapter.has_tokenizer:
        plan.tokenizer.save_pretrained(folder)
    base = f"base_model: {plan.source.name}\n" if plan.source.revision else ""
    (folder / "README.md").write_text(f"---\nlibrary_name: peft\n{base}---\n", encoding="utf-8")
    return Written(
        description=f"{title} for {plan.name}",
        dtype=dtype_name(dtype),
        usage=_usage(plan),
        verification=verify_in_transformers(plan, {"adapter": str(folder)}, dtype),
    )


def _shared_settings(plan: Plan) -> dict[str, Any]:
    # peft matches names by their ends: list whole paths, and exclude any longer path that ends in one.
    targets = [edit.path for edit in plan.edits]
    ends = tuple(f".{path}" for path in targets)
    namesakes = [path for path in plan.modules if path.endswith(ends)]
    return {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": plan.source.name or None,
        "revision": plan.source.revision,
        "inference_mode": True,
        "fan_in_fan_out": any(edit.transposed for edit in plan.edits),
        "target_modules": targets,
        **({"exclude_modules": namesakes} if namesakes else {}),
    }


def _usage(plan: Plan) -> str:
    attach = f"model = peft.PeftModel.from_pretrained(model, {str(plan.options.output)!r})"
    if not plan.source.name:
        return attach
    return f"model = transformers.{plan.loader}.from_pretrained({plan.source.name!r})\n{attach}"
