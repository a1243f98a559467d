"""`export`: write a patch in a form that runs without rasteer."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rasteer.commands.opening import check_choice
from rasteer.errors import InputError
from rasteer.exporters.destination import check_apart, check_free, drafting, size_of
from rasteer.exporters.llama_cpp import find_llama_cpp
from rasteer.exporters.options import DTYPES, FORMATS, Options
from rasteer.exporters.result import ExportResult
from rasteer.patches.patch import Patch, as_patch

if TYPE_CHECKING:
    from rasteer.exporters.source import Source


def export(
    patch: Patch | str | os.PathLike,
    format: str,
    output: str | os.PathLike,
    *,
    model: Any = None,
    tokenizer: Any = None,
    force: bool = False,
    verify: bool = True,
    dtype: str | None = None,
    gguf_type: str | None = None,
    llama_cpp: str | os.PathLike | None = None,
    trust_remote_code: bool = False,
) -> ExportResult:
    """Write `patch` to `output` as a "checkpoint", an "ia3" or "lora" adapter, or a "gguf" file.

    model: a hub id, a folder, a loaded model or a (model, tokenizer) pair; by default the patch's own.
    tokenizer: saved with a checkpoint or GGUF file, in place of the model's own.
    force: replace an existing output. The source is never replaced.
    verify: reload the export in another process, and keep it only if its logits are right.
    dtype: of the weights written; by default the source's, and float32 for adapters.
    gguf_type: F32, BF16, F16, or a type of llama-quantize such as Q8_0 or Q4_K_M.
    llama_cpp: the folder of llama.cpp; by default $RASTEER_LLAMA_CPP, and then PATH.
    """
    check_choice("format", format, FORMATS)
    target = Path(output).expanduser()
    patch = _read_patch(patch, target)
    model, tokenizer = model if isinstance(model, tuple) else (model, tokenizer)
    model = patch.model["name"] if model is None else model
    if isinstance(model, str | os.PathLike) and str(model) and Path(model).is_dir():
        check_apart(target, [Path(model)], "the source model")
    check_free(target, format == "gguf", force)
    options = _options(format, target, verify, dtype, gguf_type, llama_cpp, trust_remote_code)

    from rasteer.exporters.plan import make_plan

    with drafting(target) as (draft, scratch):
        plan = make_plan(patch, _source(model, patch, target, scratch), options, scratch, tokenizer)
        written = import_module(f"rasteer.exporters.{format}").write(plan, draft)
    return ExportResult(
        format=format,
        path=target,
        size=size_of(target),
        model=plan.name,
        patch_id=patch.id,
        description=written.description,
        dtype=written.dtype,
        verified=written.verdict.verified,
        verification=written.verdict.account,
        largest_logit_difference=written.verdict.largest_logit_difference,
        largest_logit_change=written.verdict.largest_logit_change,
        usage=written.usage,
        rank=written.rank,
        notes=plan.notes,
    )


def _read_patch(given: Patch | str | os.PathLike, output: Path) -> Patch:
    patch = as_patch(given)
    if all(gain == 1 for gain in patch.gains.values()):
        where = "The patch" if isinstance(given, Patch) else str(given)
        raise InputError(f"{where} changes nothing: it has no gain other than 1.")
    if not isinstance(given, Patch):
        check_apart(output, [Path(given, "patch.json") if Path(given).is_dir() else Path(given)], "the patch")
    return patch


def _options(
    format: str,
    output: Path,
    verify: bool,
    dtype: Any,
    gguf_type: str | None,
    llama_cpp: str | os.PathLike | None,
    trust_remote_code: bool,
) -> Options:
    dtype = None if dtype in (None, "auto") else str(dtype).removeprefix("torch.")
    if dtype is not None:
        check_choice("dtype", dtype, DTYPES)
    if gguf_type and format != "gguf":
        raise InputError(f"A GGUF type applies to the format gguf, not to {format}.")
    gguf_type = gguf_type.upper() if gguf_type else None
    tools = find_llama_cpp(llama_cpp) if format == "gguf" else None
    if tools and gguf_type:
        tools.check_type(gguf_type)
    return Options(output, verify, dtype, gguf_type, tools, trust_remote_code)


def _source(model: Any, patch: Patch, output: Path, scratch: Path) -> "Source":
    from rasteer.exporters.loaded import origin_of, source_for
    from rasteer.exporters.source import find_source

    def checked(source: "Source") -> "Source":
        check_apart(output, [source.folder, *source.shards], "the source model")
        return source

    if not isinstance(model, str | os.PathLike):
        origin = origin_of(model)
        return source_for(model, checked(origin) if origin else None, scratch)
    if str(model) and Path(model).is_dir():
        return checked(find_source(str(Path(model).resolve())))
    return checked(
        find_source(str(model), patch.model.get("revision") if model == patch.model["name"] else None)
    )
