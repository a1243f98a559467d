"""A GGUF file for llama.cpp: a checkpoint put through llama.cpp's converter, or else the user's own file."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rasteer.errors import log, require
from rasteer.exporters.checkpoint import write_folder
from rasteer.exporters.destination import gguf_name
from rasteer.exporters.gguf import serving
from rasteer.exporters.gguf.verifying import verify_in_llama_cpp, verify_merged
from rasteer.exporters.gguf.writing import FLOAT_DTYPES, FLOAT_TYPES, write_copy
from rasteer.exporters.llama_cpp import LlamaCpp
from rasteer.exporters.options import Verification, Written
from rasteer.exporters.plan import ExportPlan
from rasteer.exporters.sources.source import read_object, write_json
from rasteer.model.loading.gguf_file import read_header
from rasteer.tasks.fields import without


def write(plan: ExportPlan, draft: Path) -> Written:
    if plan.source.gguf:
        from rasteer.exporters.gguf.merged import merge

        kind = merge(plan, plan.source.gguf, draft)
        verify: Callable[[], Verification] = partial(verify_merged, plan, draft, kind)
        description = f"{plan.name} with the patch folded into {len(plan.edits)} of its tensors, now {kind}"
    else:
        kind, verify = _convert_and_quantise(plan, draft)
        description = f"{plan.name} with the patch folded in, for llama.cpp"
    usage, beside = serving.model_command(plan), partial(serving.write_model_files, plan)
    return Written(description, kind, usage, verify, cautions=serving.cautions(plan), write_beside=beside)


def _convert_and_quantise(plan: ExportPlan, draft: Path) -> tuple[str, Callable[[], Verification]]:
    """The type of the file, and how to verify it."""
    tools = plan.options.llama_cpp
    assert tools is not None
    plain = FLOAT_TYPES.get(plan.asked_dtype or plan.stored_dtype, "F32")
    kind = plan.options.gguf_type or plain
    if kind == "F32" or not tools.program("llama-quantize"):
        plain = kind
    file = plan.scratch / "plain.gguf"
    convert(plan, tools, file, plain)
    _complete_chat(plan, file)
    if kind == plain:
        return kind, partial(verify_in_llama_cpp, plan, tools, file.rename(draft), plain)
    log.info("Quantising to %s.", kind)
    tools.quantise(file, draft, kind)
    return kind, partial(verify_in_llama_cpp, plan, tools, file, plain, quantised=draft)


def convert(plan: ExportPlan, tools: LlamaCpp, file: Path, kind: str) -> None:
    """Write the model with the plan's edits, in one of the FLOAT_DTYPES."""
    folder = plan.scratch / "folded"
    if plan.is_quantised:
        write_folder(plan, folder, None)
    else:
        # The converter stops at a tensor that it does not know, such as the masks in GPT-2's checkpoint.
        write_folder(plan, folder, FLOAT_DTYPES[kind], without=plan.naming.stale)
    # For some families the converter runs whatever code a model's files point to, without asking.
    for settings in (folder / "config.json", folder / "tokenizer_config.json"):
        if settings.exists() and not plan.options.trust_remote_code:
            write_json(settings, without(read_object(settings), "auto_map"))
    log.info("Converting with %s.", tools.converter)
    tools.convert(folder, file, kind, gguf_name(plan.source.name, plan.patch.id))
    shutil.rmtree(folder)


def _complete_chat(plan: ExportPlan, file: Path) -> None:
    """The converter takes the tokenizer's end of text as the only stop, and ignores the generation config."""
    chat = plan.chat
    if chat is None or (plan.tokenizer is None and chat.turn_end == chat.tokenizer.eos_token_id):
        return
    if changes := serving.chat_metadata(plan, read_header(str(file))[0]):
        gguf = require("gguf", "gguf", "Setting the end of turn in a GGUF file")
        write_copy(gguf.GGUFReader(file), copy := plan.scratch / "completed.gguf", changes, {})
        copy.replace(file)
