"""A LoRA adapter for llama.cpp, written with the gguf package alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rasteer.errors import require
from rasteer.exporters.destination import gguf_name
from rasteer.exporters.factors import Lora, lora_dtype, lora_factors
from rasteer.exporters.gguf import serving
from rasteer.exporters.gguf.model import convert
from rasteer.exporters.gguf.names import gguf_names, row_order
from rasteer.exporters.gguf.verifying import verify_in_llama_cpp
from rasteer.exporters.gguf.writing import FLOAT_DTYPES, FLOAT_TYPES, finish, packed
from rasteer.exporters.options import Verification, Written
from rasteer.exporters.plan import ExportPlan, narrowed
from rasteer.exporters.verifying import verify_factors


def write(plan: ExportPlan, draft: Path) -> Written:
    require("gguf", "gguf", "The format gguf-lora")
    architecture, names = gguf_names(plan)
    factors, dtype = lora_factors(plan), lora_dtype(plan)
    kind = FLOAT_TYPES[dtype]
    tensors = {
        f"{names[path]}.lora_{part}": narrowed(tensor, dtype, path)
        for path, lora in factors.items()
        for part, tensor in (("a", lora.a), ("b", lora.b[row_order(plan, names[path], len(lora.b))]))
    }
    _write_file(draft, architecture, gguf_name(plan.source.name, plan.patch.id), tensors, kind)
    return Written(
        description=f"a LoRA adapter for {plan.name} in llama.cpp, whose architecture is {architecture}",
        dtype=kind,
        usage=serving.adapter_command(plan),
        verify=partial(_verify, plan, draft, names, kind),
        rank=max(len(lora.a) for lora in factors.values()),
        cautions=serving.adapter_cautions(plan),
        write_beside=partial(serving.write_adapter_files, plan),
    )


def _write_file(file: Path, architecture: str, name: str, tensors: dict[str, Tensor], kind: str) -> None:
    import gguf

    writer = gguf.GGUFWriter(file, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_name(name)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # llama.cpp scales by alpha / rank, which would differ between projections, or by 1 if alpha is 0.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
    for key, tensor in tensors.items():
        writer.add_tensor(key, packed(tensor, kind), raw_dtype=gguf.GGMLQuantizationType[kind])
    finish(writer, file)


def _verify(plan: ExportPlan, file: Path, names: dict[str, str], kind: str) -> Verification:
    """In llama.cpp if the user names one, since that may take a conversion of the whole base model."""
    tools = plan.options.llama_cpp
    if tools is None:
        return verify_factors(plan, _read_back(plan, file, names), FLOAT_DTYPES[kind])
    if plan.source.gguf:
        return verify_in_llama_cpp(plan, tools, plan.source.gguf, "Q8_0", adapter=file)
    base = plan.scratch / "base.gguf"
    convert(replace(plan, edits=[]), tools, base, "F32")
    return verify_in_llama_cpp(plan, tools, base, kind, adapter=file)


def _read_back(plan: ExportPlan, file: Path, names: dict[str, str]) -> dict[str, Lora]:
    import gguf

    stored = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(file).tensors
    }
    factors = {}
    for path, name in names.items():
        a, b = stored[f"{name}.lora_a"], stored[f"{name}.lora_b"]
        factors[path] = Lora(a, b[row_order(plan, name, len(b)).argsort()])
    return factors
