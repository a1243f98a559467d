"""Comparing an export, as another process loads it, with the patched model and with its base."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from torch.nn.functional import linear

from rasteer.errors import RasteerError, log
from rasteer.exporters import reload
from rasteer.exporters.chat import verify_turns
from rasteer.exporters.factors import Lora
from rasteer.exporters.options import Verification, Written
from rasteer.exporters.plan import ExportPlan, dtype_name
from rasteer.exporters.programs import run
from rasteer.model.anatomy.tracing import probe_tokens
from rasteer.model.loading.adapter_merging import attached
from rasteer.model.loading.pretrained import explained_failures, load_config, model_class

_TOKENS = 48
# Errors are root mean squares, as shares of the logits' own spread.
_FLOAT32_NOISE = 2e-4
_ROUNDING_STEPS = 4
# An export without the edit is a whole effect away from the patched model, so it cannot come this close.
_SHARE_OF_EFFECT = 0.5
# Below this share of the effect, an error counts as none.
_TRACE_OF_EFFECT = 0.05


def verify(plan: ExportPlan, written: Written) -> Verification:
    log.info("Verifying the export.")
    try:
        return written.verify()
    except ImportError as error:  # A quantised model may need a package that is missing.
        return unverified(plan, f"transformers cannot load {plan.name} here. {error}")


def verify_in_transformers(plan: ExportPlan, export: dict[str, str], dtype: torch.dtype) -> Verification:
    """`export` gives the "folder" of a checkpoint or an "adapter", whose edits are stored in `dtype`."""
    is_adapter = "adapter" in export
    (folder,) = map(Path, export.values())
    has_turns = not is_adapter or (folder / "tokenizer_config.json").is_file()
    turns = verify_turns(plan.chat, folder, plan.options.trust_remote_code) if has_turns and plan.chat else ""
    # The base is rounded as the export's other weights were, so that only the edits can differ.
    base_dtype = plan.stored_dtype if is_adapter else dtype
    tokens, base, patched = probe(plan, load_base(plan, base_dtype))
    exported = _logits_elsewhere(plan, _request(plan, base_dtype) | export, tokens)
    how = f"reloaded by {'transformers and peft' if is_adapter else 'transformers'} in a fresh process"
    verification = judge(plan, exported, patched, base, _noise(plan, dtype), how)
    return replace(verification, account=verification.account + turns)


def verify_factors(plan: ExportPlan, factors: dict[str, Lora], dtype: torch.dtype) -> Verification:
    """For an adapter that peft cannot load. `factors` are what its file holds, by module path."""
    model = load_base(plan, plan.stored_dtype)
    tokens, base, patched = probe(plan, model)
    if plan.source.adapter:
        model = model.unload()  # The factors hold that adapter too.
    for path, lora in factors.items():
        model.get_submodule(path).register_forward_hook(partial(_add_lora, lora))
    how = "read back, and run in transformers"
    return judge(plan, reload.logits_of(model, tokens), patched, base, _noise(plan, dtype), how)


def _add_lora(lora: Lora, module: Any, inputs: tuple, output: Tensor) -> Tensor:
    return output + linear(linear(inputs[0].to(lora.a), lora.a), lora.b).to(output)


def probe(plan: ExportPlan, model: Any) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Some tokens, and the base's and the patched model's logits on them: both [tokens, vocabulary]."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _TOKENS
    tokens = probe_tokens(model, min(_TOKENS, limit) if limit > 0 else _TOKENS).tolist()
    (base,), (patched,) = _before_and_after(plan, model, [tokens])
    return tokens, base, patched


def _noise(plan: ExportPlan, dtype: torch.dtype) -> float:
    return allowance(torch.bfloat16 if plan.is_quantised else dtype)


def last_logits(plan: ExportPlan, prompts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The base's and the patched model's logits after each prompt: both [prompts, vocabulary]."""
    model = load_base(plan, plan.stored_dtype)
    base, patched = _before_and_after(plan, model, prompts)
    return np.stack([logits[-1] for logits in base]), np.stack([logits[-1] for logits in patched])


def allowance(dtype: torch.dtype) -> float:
    return _FLOAT32_NOISE + _ROUNDING_STEPS * torch.finfo(dtype).eps


def judge(
    plan: ExportPlan, exported: np.ndarray, patched: np.ndarray, base: np.ndarray, noise: float, how: str
) -> Verification:
    """All logits are [positions, vocabulary]. Raises if the export is wrong by more than `noise` allows."""
    error, effect = _centred(exported - patched), _centred(patched - base)
    difference, change = float(np.abs(error).max()), float(np.abs(effect).max())
    spread = max(_rms(_centred(patched)), _rms(effect))
    if _rms(effect) > _FLOAT32_NOISE * spread and _rms(error + effect) < _TRACE_OF_EFFECT * _rms(effect):
        raise RasteerError(
            f"The export holds no edit, so it was not kept: {how}, it gives the base model's logits. "
            "A very gentle patch rounds away in a 16-bit dtype; try --dtype float32."
        )
    # The median, because a model can amplify rounding a hundredfold at the odd position.
    typical_error = np.median([_rms(position) for position in error])
    if not (np.isfinite(difference) and typical_error <= noise * spread):
        raise RasteerError(
            f"The export failed verification, so it was not kept: {how}, its logits are up to "
            f"{difference:.2g} from the patched model's, and the patch moves them by up to {change:.2g}."
        )
    account = (
        f"{how}, its logits are within {difference:.2g} of the patched model's; "
        f"the patch moves them by up to {change:.2g}."
    )
    if _rms(error) < _TRACE_OF_EFFECT * _rms(effect):
        return Verification(True, account, difference, change)
    advice = "" if noise <= allowance(torch.float32) else " A wider dtype keeps more of a gentle patch."
    if _rms(error) < _SHARE_OF_EFFECT * _rms(effect):
        account += (
            f" Rounding leaves an error {_rms(error) / _rms(effect):.0%} as large as the patch's effect. "
            "That shows that the edit is there, not that every reply is the same, so evaluate the export."
            f"{advice}"
        )
        return Verification(True, account, difference, change, is_approximate=True)
    verification = unverified(plan, f"{account} That is too little to tell the edit from rounding.{advice}")
    return replace(verification, largest_logit_difference=difference, largest_logit_change=change)


def unverified(plan: ExportPlan, reason: str) -> Verification:
    plan.warn(f"The export is not verified: {reason}")
    return Verification(False, reason)


def largest_difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(_centred(first - second)).max())


def _centred(logits: np.ndarray) -> np.ndarray:
    """A shift of all the logits at one position changes no probability."""
    return logits - logits.mean(-1, keepdims=True)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _request(plan: ExportPlan, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "loader": plan.loader,
        "folder": str(plan.source.folder),
        "dtype": dtype_name(dtype),
        "device": plan.device,
        "trust_remote_code": plan.options.trust_remote_code,
    }


def load_base(plan: ExportPlan, dtype: torch.dtype) -> Any:
    """The model that the patch was made for. The user's adapter is on it as peft runs it, unmerged."""
    source, request = plan.source.merged_from or plan.source, _request(plan, dtype)
    if plan.source.merged_from and source.adapter:
        config = load_config(str(source.folder), None, plan.options.trust_remote_code)
        loader = model_class(source.name, config, source.adapter.is_text_only).__name__
        request |= {"folder": str(source.folder), "loader": loader}
    with explained_failures(source.name or str(source.folder)):
        model = reload.load(**request)
    return attached(model, source.adapter) if source.adapter else model


def _before_and_after(plan: ExportPlan, model: Any, prompts: list[list[int]]) -> tuple[list[np.ndarray], ...]:
    """The patch acts through hooks here, so the comparison shares no arithmetic with the export."""
    base = [reload.logits_of(model, tokens) for tokens in prompts]
    # Without the record of its weights, since the plan has warned if they differ.
    with replace(plan.patch, model={"name": plan.name}).applied(model):
        return base, [reload.logits_of(model, tokens) for tokens in prompts]


def _logits_elsewhere(plan: ExportPlan, model: dict[str, Any], tokens: list[int]) -> np.ndarray:
    # The other process needs the memory that the base model took here.
    clear_device_cache(garbage_collection=True)
    file = plan.scratch / "logits.npy"
    request = json.dumps({"model": model, "tokens": tokens, "logits": str(file)})
    # -P keeps the script's own folder off the path, where gguf/ would hide that package.
    run([sys.executable, "-P", reload.__file__], "Reloading the export to verify it", request)
    return np.load(file)
