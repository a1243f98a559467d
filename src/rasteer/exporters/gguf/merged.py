"""A copy of the user's own GGUF file with the patch folded in, written with the gguf package alone."""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch

from rasteer.errors import InputError, log
from rasteer.exporters.destination import gguf_name
from rasteer.exporters.gguf.names import gguf_names
from rasteer.exporters.gguf.serving import chat_metadata
from rasteer.exporters.gguf.writing import FLOAT_DTYPES, FLOAT_TYPES, packed, write_copy
from rasteer.exporters.plan import Edit, ExportPlan, narrowed
from rasteer.model.loading.gguf_file import PATCHES_KEY, read_header
from rasteer.progress import track


def merge(plan: ExportPlan, source: Path, draft: Path) -> str:
    """Returns the type of the changed tensors. Every other keeps its bytes."""
    reader, names = gguf.GGUFReader(source), gguf_names(plan)[1]
    stored = {tensor.name: tensor for tensor in reader.tensors}
    kind = _type(plan, {stored[name].tensor_type.name for name in names.values()})
    changed = {
        names[edit.path]: (_folded(edit, stored[names[edit.path]], kind), kind)
        for edit in track(plan.edits, "Folding the patch in")
    }
    before = read_header(str(source))[0]
    metadata = {
        # The old name stays in the new one, since llama.cpp picks some tokenizer rules by it.
        "general.name": gguf_name(before.get("general.name") or source.stem, plan.patch.id),
        PATCHES_KEY: " ".join([*before.get(PATCHES_KEY, "").split(), plan.patch.id]),
    }
    log.info("Copying %s.", source)
    write_copy(reader, draft, metadata | chat_metadata(plan, before), changed)
    return kind


def _type(plan: ExportPlan, stored: set[str]) -> str:
    """Never the file's own by default: a gentle patch rounds away in four bits, and blurs in eight."""
    if plan.options.gguf_type:
        return plan.options.gguf_type
    if plan.asked_dtype:
        return FLOAT_TYPES[plan.asked_dtype]
    return "F32" if "F32" in stored else "F16"


def _folded(edit: Edit, tensor: gguf.ReaderTensor, kind: str) -> np.ndarray:
    weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0]
    if weight.shape[1] % block:
        raise InputError(
            f"{kind} needs a multiple of {block} inputs, and {tensor.name} has {weight.shape[1]}. "
            "Leave out --gguf-type."
        )
    # GGUF stores every projection as [outputs, inputs], GPT-2's too.
    folded = replace(edit, transposed=False).folded(weight)
    return packed(narrowed(folded, FLOAT_DTYPES.get(kind, torch.float32), tensor.name), kind)
