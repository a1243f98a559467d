"""A LoRA adapter for llama.cpp, written with the gguf package alone, and a Modelfile for Ollama."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from rasteer.errors import require
from rasteer.exporters.factors import Lora, lora_dtype, lora_factors
from rasteer.exporters.gguf import FLOAT_DTYPES, convert, verify_in_llama_cpp
from rasteer.exporters.gguf_names import gguf_names, row_order
from rasteer.exporters.ownership import gguf_name
from rasteer.exporters.plan import Plan, narrowed
from rasteer.exporters.verifying import verify_factors
from rasteer.exporters.written import NOT_ASKED, Verification, Written
from rasteer.storage import write_text

_MODELFILE = """\
# FROM must name the unpatched model: a GGUF file, or its name in Ollama.
FROM {base}
ADAPTER "./{adapter}"
# rasteer measures greedy replies, with no repetition penalty.
PARAMETER temperature 0
PARAMETER repeat_penalty 1
"""


def write(plan: Plan, draft: Path) -> Written:
    gguf = require("gguf", "gguf", "The format gguf-lora")
    architecture, names = gguf_names(gguf, plan)
    factors, dtype = lora_factors(plan), lora_dtype(plan)
    kind = next(kind for kind, own in FLOAT_DTYPES.items() if own == dtype)
    tensors = {
        f"{names[path]}.lora_{part}": narrowed(tensor, dtype, path)
        for path, lora in factors.items()
        for part, tensor in (("a", lora.a), ("b", lora.b[row_order(plan, names[path], len(lora.b))]))
    }
    _write_file(gguf, draft, architecture, gguf_name(plan.source.name, plan.patch.id), tensors, kind)
    base = shlex.quote(str(plan.source.gguf)) if plan.source.gguf else _base_file(plan)
    return Written(
        description=f"a LoRA adapter for {plan.name} in llama.cpp",
        dtype=kind,
        usage=f"llama-server -m {base} --lora {shlex.quote(str(plan.options.output))}",
        verification=_verify(gguf, plan, draft, names, kind),
        rank=max(len(lora.a) for lora in factors.values()),
    )


def write_beside(plan: Plan) -> None:
    """The Modelfile. One that says anything else is the user's, or another adapter's, and stays."""
    output = plan.options.output
    own = plan.source.gguf
    base = f'"./{os.path.relpath(own, output.parent.resolve())}"' if own else f"./{_base_file(plan)}"
    text = _MODELFILE.format(base=base, adapter=output.name)
    for file in (output.with_name("Modelfile"), output.with_name(f"{output.stem}.Modelfile")):
        if not file.exists() or (file.is_file() and file.read_bytes() == text.encode(errors="replace")):
            write_text(file, text)
            plan.beside.append(file)
            return
    plan.warn(
        f"No Modelfile was written for Ollama, since {file} and Modelfile beside it say something else."
    )


def _base_file(plan: Plan) -> str:
    """A likely name for the user's GGUF file of the unpatched model."""
    stem = re.sub(r"[^\w.-]+", "-", Path(plan.source.name).name) or "base"
    return f"{stem}-base.gguf" if f"{stem}.gguf" == plan.options.output.name else f"{stem}.gguf"


def _write_file(
    gguf: ModuleType, file: Path, architecture: str, name: str, tensors: dict[str, Tensor], kind: str
) -> None:
    writer, stored = gguf.GGUFWriter(file, architecture), gguf.GGMLQuantizationType[kind]
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_name(name)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # llama.cpp scales by alpha / rank, which would differ between projections, or by 1 if alpha is 0.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
    for key, tensor in tensors.items():
        writer.add_tensor(key, gguf.quantize(tensor.float().numpy(), stored), raw_dtype=stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _verify(gguf: ModuleType, plan: Plan, file: Path, names: dict[str, str], kind: str) -> Verification:
    """In llama.cpp if the user names one, since that may take a conversion of the whole base model."""
    if not plan.options.verify:
        return NOT_ASKED
    if tools := plan.options.llama_cpp:
        if plan.source.gguf:
            # llama.cpp rounds the inputs of a quantised product to eight bits, as many as BF16 has.
            return verify_in_llama_cpp(plan, tools, plan.source.gguf, "BF16", adapter=file)[0]
        base = plan.scratch / "base.gguf"
        convert(replace(plan, edits=[]), tools, base, "F32")
        return verify_in_llama_cpp(plan, tools, base, kind, adapter=file)[0]
    stored = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(file).tensors
    }
    factors = {}
    for path, name in names.items():
        a, b = stored[f"{name}.lora_a"], stored[f"{name}.lora_b"]
        factors[path] = Lora(a, b[row_order(plan, name, len(b)).argsort()])
    return verify_factors(plan, factors, FLOAT_DTYPES[kind], "read back, and run in transformers")
