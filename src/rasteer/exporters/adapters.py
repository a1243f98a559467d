"""Adapters that peft loads: IA3 and LoRA."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rasteer.exporters import vllm
from rasteer.exporters.chat import save_stops, save_tokenizer
from rasteer.exporters.factors import lora_dtype, lora_factors
from rasteer.exporters.options import Written
from rasteer.exporters.plan import ExportPlan, dtype_name, narrowed
from rasteer.exporters.sources.shards import write_shard
from rasteer.exporters.sources.source import write_json
from rasteer.exporters.verifying import verify_in_transformers
from rasteer.model.loading.adapter_folder import PATCHES_KEY
from rasteer.storage import JsonObject

# What a decoder's paths start with in a multimodal model, and in the same model's text-only class.
_MULTIMODAL, _TEXT_ONLY = "model.language_model.", "model."
_BOTH_CLASSES = (
    "transformers has two classes for this model, which name its layers differently. The adapter holds its "
    "tensors under both names, so it loads on either, and peft warns that the other half is unexpected."
)


def write_ia3(plan: ExportPlan, draft: Path) -> Written:
    """The gains themselves, one for each input of a projection."""
    # peft scales the input only of the modules that it takes for feed-forward ones, and else the output.
    targets = [_target_name(plan, edit.path) for edit in plan.edits]
    settings = {"peft_type": "IA3", "feedforward_modules": targets}
    tensors = {f"{edit.path}.ia3_l": edit.gains[None] for edit in plan.edits}
    return _write_adapter(plan, draft, "an IA3 adapter", settings, tensors, plan.asked_dtype or torch.float32)


def write_lora(plan: ExportPlan, draft: Path) -> Written:
    """An exact LoRA, in which each projection has the rank that it needs."""
    factors = lora_factors(plan)
    by_path = {path: len(lora.a) for path, lora in factors.items()}
    rank = max(by_path.values())
    lower = {re.escape(_target_name(plan, path)): size for path, size in by_path.items() if size < rank}
    # Alpha equals the rank everywhere, so the scale is 1 even in a server that ignores the patterns.
    ranks = {"r": rank, "lora_alpha": rank, "rank_pattern": lower, "alpha_pattern": lower}
    settings = {"peft_type": "LORA", **ranks, "lora_dropout": 0.0, "bias": "none"}
    tensors = {}
    for path, lora in factors.items():
        tensors[f"{path}.lora_A.weight"], tensors[f"{path}.lora_B.weight"] = lora
    title = f"a LoRA adapter of rank {'up to ' if lower else ''}{rank}"
    written = _write_adapter(plan, draft, title, settings, tensors, lora_dtype(plan))
    cautions = written.cautions + vllm.on_lora(plan, rank) + vllm.on_chat(plan) + vllm.on_penalty(plan)
    needs_patch = bool(plan.source.adapter) or any(edit.has_gains for edit in plan.edits)
    usage = written.usage + vllm.lora_options(plan, rank)
    return replace(written, usage=usage, rank=rank, cautions=cautions, needs_patch=needs_patch)


def _write_adapter(
    plan: ExportPlan,
    folder: Path,
    title: str,
    settings: JsonObject,
    tensors: dict[str, Tensor],
    dtype: torch.dtype,
) -> Written:
    """`settings` go into adapter_config.json; `tensors` are named from the root of the base model."""
    folder.mkdir()
    if _fits_both_classes(plan):
        copies = {name.replace(_MULTIMODAL, _TEXT_ONLY, 1): part.clone() for name, part in tensors.items()}
        tensors = tensors | copies
    stored = {f"base_model.model.{name}": narrowed(tensor, dtype, name) for name, tensor in tensors.items()}
    metadata = {PATCHES_KEY: " ".join(plan.patch_ids)}
    write_shard(folder / "adapter_model.safetensors", stored, metadata=metadata)
    write_json(folder / "adapter_config.json", settings | _shared_settings(plan))
    if _carries_tokenizer(plan):
        save_tokenizer(plan.tokenizer, plan.source, folder)
    save_stops(plan.chat, plan.source, plan.config, folder)
    base = f"base_model: {plan.source.name}\n" if plan.source.revision else ""
    (folder / "README.md").write_text(f"---\nlibrary_name: peft\n{base}---\n", encoding="utf-8")
    return Written(
        description=f"{title} for {plan.name}",
        dtype=dtype_name(dtype),
        usage=_usage(plan),
        verify=partial(verify_in_transformers, plan, {"adapter": str(folder)}, dtype),
        cautions=(_BOTH_CLASSES,) if _fits_both_classes(plan) else (),
    )


def _target_name(plan: ExportPlan, path: str) -> str:
    """What adapter_config.json calls the module at `path`. peft matches names by their ends."""
    return path.removeprefix(_MULTIMODAL) if _fits_both_classes(plan) else path


def _fits_both_classes(plan: ExportPlan) -> bool:
    """An export that replaces the user's adapter needs only the class that that one was trained on."""
    is_wrapped = all(edit.path.startswith(f"{_MULTIMODAL}layers.") for edit in plan.edits)
    return plan.has_text_class and is_wrapped and not plan.source.adapter


def _carries_tokenizer(plan: ExportPlan) -> bool:
    has_own_template = plan.chat is not None and plan.chat.has_own_template
    return plan.tokenizer is not None and (plan.source.adapter is not None or has_own_template)


def _shared_settings(plan: ExportPlan) -> JsonObject:
    paths = [edit.path for edit in plan.edits]
    targets = [_target_name(plan, path) for path in paths]
    ends = tuple(f".{target}" for target in targets)
    namesakes = [path for path in plan.modules if path.endswith(ends) and path not in paths]
    return {
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": plan.source.name or None,
        "revision": plan.source.revision,
        "inference_mode": True,
        "fan_in_fan_out": any(edit.transposed for edit in plan.edits),
        "target_modules": targets,
        **({"exclude_modules": namesakes} if namesakes else {}),
    }


def _usage(plan: ExportPlan) -> str:
    source, output, lines = plan.source, str(plan.options.output), []
    if source.name:
        revision = f", revision={source.revision!r}" if source.revision else ""
        lines.append(f"model = transformers.{plan.loader}.from_pretrained({source.name!r}{revision})")
    if plan.chat and plan.chat.new_stops:
        # peft reads neither this file nor the tokenizer from an adapter's folder.
        lines.append(f"model.generation_config = transformers.GenerationConfig.from_pretrained({output!r})")
    lines.append(f"model = peft.PeftModel.from_pretrained(model, {output!r})")
    if _carries_tokenizer(plan):
        lines.append(f"tokenizer = transformers.AutoTokenizer.from_pretrained({output!r})")
    return "\n".join(lines)
