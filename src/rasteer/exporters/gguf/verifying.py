"""Comparing a GGUF export with the patched model, in llama.cpp or as transformers reads it back."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rasteer.errors import RasteerError
from rasteer.exporters.gguf.writing import FLOAT_DTYPES
from rasteer.exporters.llama_cpp import HOW_TO_INSTALL, LlamaCpp
from rasteer.exporters.options import Verification
from rasteer.exporters.plan import ExportPlan
from rasteer.exporters.reload import logits_of
from rasteer.exporters.verifying import (
    allowance,
    judge,
    largest_difference,
    last_logits,
    load_base,
    probe,
    unverified,
)
from rasteer.model.loading.pretrained import load_model

_PROMPTS = (
    "The old lighthouse keeper climbed the stairs, and",
    "def area(radius):\n    return round(3.14 * pow(radius, 2",
    '{"name": "Ada", "born": 1815, "fields": ["',
    "Question: what is 12 + 30?\nAnswer:",
)
# llama.cpp approximates some activations, and rounds the inputs of a product as its weights are.
_RUNTIME_NOISE = 0.02


def verify_in_llama_cpp(
    plan: ExportPlan,
    tools: LlamaCpp,
    file: Path,
    kind: str,
    adapter: Path | None = None,
    quantised: Path | None = None,
) -> Verification:
    """Quantising can move the logits further than a gentle patch does.

    So the edit is checked in `file`, and of the file `quantised` from that, only the distance is given.
    """
    if not tools.program("llama-debug"):
        return unverified(plan, f"llama.cpp's program llama-debug was not found. {HOW_TO_INSTALL}")
    tokens, exported = _run(plan, tools, file, adapter)
    base, patched = last_logits(plan, tokens)
    # Either side may pad the vocabulary.
    size = min(exported.shape[1], patched.shape[1])
    exported, patched, base = exported[:, :size], patched[:, :size], base[:, :size]
    verification = judge(plan, exported, patched, base, _noise(kind), "run by llama.cpp")
    if quantised is None:
        return verification
    difference = _distance(_run(plan, tools, quantised)[1], patched)
    account = (
        f"as {kind}, {verification.account} The {plan.options.gguf_type} file made from that runs too, and "
        f"its rounding leaves its logits up to {difference:.2g} from the patched model's."
    )
    return replace(verification, account=account, largest_logit_difference=difference)


def verify_merged(plan: ExportPlan, file: Path, kind: str) -> Verification:
    """In transformers, since on a quantised file llama.cpp's own rounding can exceed a gentle patch."""
    tokens, base, patched = probe(plan, load_base(plan, plan.stored_dtype))
    exported = logits_of(load_model(str(file), device="cpu"), tokens)
    noise = allowance(FLOAT_DTYPES[kind]) if kind in FLOAT_DTYPES else _noise(kind)
    verification = judge(plan, exported, patched, base, noise, "read back whole, and run in transformers")
    tools = plan.options.llama_cpp
    if not (tools and tools.program("llama-debug")):
        return verification
    prompts, served = _run(plan, tools, file)
    difference = _distance(served, last_logits(plan, prompts)[1])
    account = f"llama.cpp runs it too, and its rounding leaves the logits up to {difference:.2g} away."
    return replace(verification, account=f"{verification.account} {account}")


def _run(
    plan: ExportPlan, tools: LlamaCpp, file: Path, adapter: Path | None = None
) -> tuple[list[list[int]], np.ndarray]:
    """Each prompt's tokens, and the logits after them: [prompts, vocabulary]."""
    runs = [tools.logits(file, prompt, plan.scratch, adapter) for prompt in _PROMPTS]
    return [tokens for tokens, _ in runs], np.stack([logits for _, logits in runs])


def _noise(kind: str) -> float:
    """A quantised product rounds its inputs to eight bits, as many as BF16 has."""
    return _RUNTIME_NOISE + 4 * allowance(FLOAT_DTYPES.get(kind, torch.bfloat16))


def _distance(served: np.ndarray, patched: np.ndarray) -> float:
    difference = largest_difference(served[:, : patched.shape[1]], patched)
    if not np.isfinite(difference):
        raise RasteerError(
            "The export was not kept: in llama.cpp, its logits are not finite. Try another --gguf-type."
        )
    return difference
