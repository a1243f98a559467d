"""A GGUF file for llama.cpp: a folded checkpoint, put through llama.cpp's own converter and quantiser."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rasteer.errors import RasteerError, log
from rasteer.exporters.checkpoint import write_folder, write_json
from rasteer.exporters.llama_cpp import HOW_TO_INSTALL, LlamaCpp
from rasteer.exporters.ownership import gguf_name
from rasteer.exporters.plan import Plan
from rasteer.exporters.source import read_object
from rasteer.exporters.verifying import allowance, judge, largest_difference, last_logits, unverified
from rasteer.exporters.written import NOT_ASKED, Verification, Written

FLOAT_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_PROMPTS = (
    "The old lighthouse keeper climbed the stairs, and",
    "def area(radius):\n    return round(3.14 * pow(radius, 2",
    '{"name": "Ada", "born": 1815, "fields": ["',
    "Question: what is 12 + 30?\nAnswer:",
)
# llama.cpp approximates some activations, and rounds the inputs of a product as its weights are.
_RUNTIME_NOISE = 0.02


def write(plan: Plan, draft: Path) -> Written:
    tools = plan.options.llama_cpp
    assert tools is not None
    own = plan.asked_dtype or plan.stored_dtype
    plain = next((kind for kind, dtype in FLOAT_DTYPES.items() if dtype == own), "F32")
    kind = plan.options.gguf_type or plain
    if kind == "F32" or not tools.program("llama-quantize"):
        plain = kind
    file = plan.scratch / "plain.gguf"
    convert(plan, tools, file, plain)
    # A narrower type can move the logits further than a gentle patch does, so the edit is checked first.
    verification, patched = verify_in_llama_cpp(plan, tools, file, plain)
    if kind != plain:
        log.info("Quantising to %s.", kind)
        tools.quantise(file, plan.scratch / "quantised.gguf", kind)
        file = plan.scratch / "quantised.gguf"
        if patched is not None:
            verification = _after_quantising(verification, _run(plan, tools, file)[1], patched, plain, kind)
    file.rename(draft)
    return Written(
        description=f"{plan.name} with the patch folded in, for llama.cpp",
        dtype=kind,
        usage=f"llama-server -m {shlex.quote(str(plan.options.output))}",
        verification=verification,
    )


def convert(plan: Plan, tools: LlamaCpp, file: Path, kind: str) -> None:
    """Write the model with the plan's edits, in one of the FLOAT_DTYPES."""
    folder = plan.scratch / "folded"
    if plan.is_quantised:
        write_folder(plan, folder, None)
    else:
        # The converter stops at a tensor that it does not know, such as the masks in GPT-2's checkpoint.
        write_folder(plan, folder, FLOAT_DTYPES[kind], without=plan.naming.stale)
    if not plan.options.trust_remote_code:
        _disown_code(folder)
    log.info("Converting with %s.", tools.converter)
    tools.convert(folder, file, kind, gguf_name(plan.source.name, plan.patch.id))
    shutil.rmtree(folder)


def _disown_code(folder: Path) -> None:
    """For some families the converter runs whatever code a model's files point to, without asking."""
    for file in (folder / "config.json", folder / "tokenizer_config.json"):
        if file.exists():
            write_json(file, {key: value for key, value in read_object(file).items() if key != "auto_map"})


def _run(
    plan: Plan, tools: LlamaCpp, file: Path, adapter: Path | None = None
) -> tuple[list[list[int]], np.ndarray]:
    """Each prompt's tokens, and the logits after them: [prompts, vocabulary]."""
    runs = [tools.logits(file, prompt, plan.scratch, adapter) for prompt in _PROMPTS]
    return [tokens for tokens, _ in runs], np.stack([logits for _, logits in runs])


def verify_in_llama_cpp(
    plan: Plan, tools: LlamaCpp, file: Path, kind: str, adapter: Path | None = None
) -> tuple[Verification, np.ndarray | None]:
    """The verification, and the patched model's logits if they were needed for it."""
    if not plan.options.verify:
        return NOT_ASKED, None
    if not tools.program("llama-debug"):
        return unverified(plan, f"llama.cpp's program llama-debug was not found. {HOW_TO_INSTALL}"), None
    log.info("Verifying the export in llama.cpp.")
    tokens, exported = _run(plan, tools, file, adapter)
    base, patched = last_logits(plan, tokens)
    # Either side may pad the vocabulary.
    size = min(exported.shape[1], patched.shape[1])
    exported, patched, base = exported[:, :size], patched[:, :size], base[:, :size]
    noise = _RUNTIME_NOISE + 4 * allowance(FLOAT_DTYPES[kind])
    return judge(plan, exported, patched, base, noise, "run by llama.cpp"), patched


def _after_quantising(
    verification: Verification, exported: np.ndarray, patched: np.ndarray, plain: str, kind: str
) -> Verification:
    difference = largest_difference(exported[:, : patched.shape[1]], patched)
    if not np.isfinite(difference):
        raise RasteerError(
            f"The export was not kept: in {kind}, its logits are not finite. Try another type."
        )
    account = (
        f"as {plain}, {verification.account} The {kind} file made from that runs too, and its rounding "
        f"leaves its logits up to {difference:.2g} from the patched model's."
    )
    return replace(verification, account=account, largest_logit_difference=difference)
