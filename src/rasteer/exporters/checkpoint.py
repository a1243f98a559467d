"""A Hugging Face folder: the source's own files, with the patch folded into its output projections."""

import shutil
from collections.abc import Set
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch

from rasteer.errors import InputError
from rasteer.exporters import vllm
from rasteer.exporters.chat import save_stops, save_tokenizer
from rasteer.exporters.options import Written
from rasteer.exporters.plan import ExportPlan, dtype_name, narrowed
from rasteer.exporters.sources.shards import read_shard, write_shard
from rasteer.exporters.sources.source import fetch_other_files, other_files, read_object, write_json
from rasteer.exporters.verifying import verify_in_transformers
from rasteer.patches.patch import FOLDED_KEY
from rasteer.progress import track
from rasteer.storage import JsonObject

_NAMES_SHOWN = 5
# Data sets and rasteer's results, which people keep in a model's folder too. No model needs them.
_ROW_FILES = (
    *(f"*.{end}" for end in ("jsonl", "jsonl.gz", "ndjson", "csv", "tsv", "parquet", "arrow", "xlsx")),
    *("results.json", "regressions.json", "changes.json", "patch.json", "report.html"),
)


def write(plan: ExportPlan, draft: Path) -> Written:
    left_out = write_folder(plan, draft, plan.asked_dtype)
    if left_out:
        plan.warn(f"Left out, since they would hold the unpatched weights: {_listed(left_out)}.")
    if not any(draft.glob("*token*")) and not any(draft.glob("vocab*")):
        plan.warn(f"The export has no tokenizer, since none came with {plan.name}.")
    stored = (plan.weights.headers[key].dtype for key in plan.edits_by_key())
    dtype = plan.asked_dtype or max(stored, key=lambda dtype: torch.finfo(dtype).eps)
    return Written(
        description=f"{plan.name} with the patch folded into {len(plan.edits)} of its tensors",
        dtype=dtype_name(dtype),
        usage=f"model = transformers.{plan.loader}.from_pretrained({str(plan.options.output)!r})",
        verify=partial(verify_in_transformers, plan, {"folder": str(draft)}, dtype),
        cautions=vllm.on_penalty(plan),
    )


def write_folder(
    plan: ExportPlan, folder: Path, dtype: torch.dtype | None, without: Set[str] = frozenset()
) -> list[Path]:
    """Write the patched model in `dtype`, if given, `without` some tensors. Returns the files left out."""
    source = plan.source
    plan.edits_by_key()  # It refuses a weight that cannot be folded into, before any file is copied.
    if dtype and plan.is_quantised:
        raise InputError(f"{plan.name} is quantised, so its dtype cannot be changed. Leave out --dtype.")
    if not fetch_other_files(source):
        plan.warn(f"The Hub did not serve every file of {plan.name}, so only those in the cache are copied.")

    def place(path: Path) -> Path:
        target = folder / path.relative_to(source.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    kept, copies = other_files(source)
    if private := [file for file in kept if _may_hold_rows(file, plan)]:
        plan.warn(f"Left out, since they may hold your prompts or replies: {_listed(private)}.")
    for file in (file for file in kept if file not in private):
        # copyfile follows links, and a hub snapshot is nothing but links into the cache.
        shutil.copyfile(source.folder / file, place(source.folder / file))
    if plan.tokenizer is not None:
        save_tokenizer(plan.tokenizer, source, folder)
    save_stops(plan.chat, source, plan.config, folder)
    shards = track(source.shards, "Folding the patch in")
    size = sum(_fold_shard(plan, shard, place(shard), dtype, without) for shard in shards)
    if source.index and (dtype or without):
        write_json(place(source.index), _updated_index(read_object(source.index), size, without))
    elif source.index:
        shutil.copyfile(source.index, place(source.index))
    config = source.config()
    if dtype:
        config = _with_dtype({"dtype": None} | config, dtype_name(dtype))
    folded = [*(config.get(FOLDED_KEY) or []), *plan.patch_ids]
    write_json(folder / "config.json", config | {FOLDED_KEY: folded})
    return copies


def _may_hold_rows(file: Path, plan: ExportPlan) -> bool:
    task = plan.patch.details.get("task")
    is_task = isinstance(task, dict) and task.get("name") == file.name
    return is_task or any(fnmatch(file.name, pattern) for pattern in _ROW_FILES)


def _listed(files: list[Path]) -> str:
    more = f" and {len(files) - _NAMES_SHOWN} more" if len(files) > _NAMES_SHOWN else ""
    return ", ".join(file.as_posix() for file in files[:_NAMES_SHOWN]) + more


def _fold_shard(
    plan: ExportPlan, shard: Path, target: Path, dtype: torch.dtype | None, without: Set[str]
) -> int:
    """Returns the bytes of the tensors written."""
    tensors, edits = read_shard(shard), plan.edits_by_key()
    changed = {}
    for key, tensor in tensors.items():
        # Unused tensors stay as they are: an old attention mask would overflow fp16.
        is_weight = tensor.is_floating_point() and key not in plan.naming.unused
        wanted = dtype if dtype and is_weight else tensor.dtype
        if key in edits or wanted != tensor.dtype:
            changed[key] = narrowed(edits[key].folded(tensor) if key in edits else tensor, wanted, key)
    result = {key: changed.get(key, tensor) for key, tensor in tensors.items() if key not in without}
    if changed or len(result) < len(tensors):
        write_shard(target, result, like=shard)
    else:
        shutil.copyfile(shard, target)
    return sum(tensor.nbytes for tensor in result.values())


def _updated_index(index: JsonObject, size: int, without: Set[str]) -> JsonObject:
    homes = {key: file for key, file in index["weight_map"].items() if key not in without}
    return index | {"metadata": index.get("metadata", {}) | {"total_size": size}, "weight_map": homes}


def _with_dtype(config: JsonObject, dtype: str) -> JsonObject:
    """A multimodal config repeats its dtype in each part."""
    parts = {key: _with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | {key: dtype for key in ("dtype", "torch_dtype") if key in config}
