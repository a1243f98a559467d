"""The checkpoint that an export starts from: a folder, or the local snapshot of a hub model."""

import json
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from rasteer.errors import InputError
from rasteer.model.loading.adapter_folder import AdapterFolder
from rasteer.model.loading.pretrained import explained_failures
from rasteer.storage import JsonObject, parse_json
from rasteer.tasks import read_text

# In the order in which transformers prefers them.
_ENTRIES = [name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
_WHOLE_MODEL_NAMES = ("model", "pytorch_model", "consolidated", "openvino_model")
_ANY_TENSORS = ("safetensors", "bin", "pt", "pth", "ckpt", "npz", "index.json")
_ONNX = ("onnx", "onnx_data*", "onnx.data")
_OTHER_RUNTIMES = (*_ONNX, "gguf", "tflite", "h5", "keras", "msgpack", "ot", "nemo")
# Files that hold the whole model. Small tensor files, such as training_args.bin, match none of these.
_WEIGHT_PATTERNS = [
    *(f"{at}{name}*.{end}" for at in ("", "*/") for name in _WHOLE_MODEL_NAMES for end in _ANY_TENSORS),
    *(f"*.{end}" for end in _OTHER_RUNTIMES),
    "*.mlmodel",
    "*.mlpackage/*",
    "*.mlmodelc/*",
]
# Version control and the hub client keep their own records, and git a copy of the weights too.
_PRIVATE_FOLDERS = (".git", ".cache")


@dataclass(frozen=True)
class Source:
    """`name` is the hub id or folder that the user knows it by; only a hub model has a `revision`.

    `adapter` is a plain LoRA that belongs on these weights, and `gguf` the file that they were unpacked from.
    If any other adapter was merged into them, `merged_from` is its base, with that adapter.
    """

    name: str
    revision: str | None
    folder: Path
    index: Path | None
    shards: list[Path]
    adapter: AdapterFolder | None = None
    gguf: Path | None = None
    merged_from: "Source | None" = None

    @property
    def user_adapter(self) -> AdapterFolder | None:
        """The adapter that the export must hold, merged already or not."""
        return (self.merged_from or self).adapter

    def config(self) -> JsonObject:
        return read_object(self.folder / "config.json")


def read_object(path: Path) -> JsonObject:
    fields = parse_json(read_text(path), str(path))
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return fields


def write_json(path: Path, fields: JsonObject) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def find_source(name: str, revision: str | None = None) -> Source:
    """Locate a model's config and weights, and download those of a hub model that are not cached."""
    with explained_failures(name):
        is_local = Path(name).is_dir()
        config = Path(cached_file(name, "config.json", revision=revision))
        # A snapshot is named after its commit, which keeps every further file to the same version.
        commit = None if is_local else config.parent.name
        named_entry = read_object(config).get("transformers_weights")
        files = (_fetch(name, commit, entry) for entry in ([named_entry] if named_entry else _ENTRIES))
        entry = next((file for file in files if file), None)
        if entry is None:
            raise InputError(f"{name} holds no weights: it needs model.safetensors or pytorch_model.bin.")
        if entry.suffix != ".json":
            return Source(name, commit, config.parent, None, [entry])
        return Source(name, commit, config.parent, entry, _listed_shards(name, commit, entry))


def _fetch(name: str, revision: str | None, file: str) -> Path | None:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise InputError(f"{name} names a weight file outside its own folder: {file}.")
    path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def fetch_file(source: Source, file: str) -> Path | None:
    """One of the source's small files, if it has it and it can be had."""
    path = cached_file(
        source.name if source.revision else source.folder,
        file,
        revision=source.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


def _listed_shards(name: str, revision: str | None, index: Path) -> list[Path]:
    homes = read_object(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise InputError(f'{index} lists no tensors under "weight_map".')
    shards = []
    for file in sorted(set(homes.values())):
        shard = _fetch(name, revision, file)
        if shard is None:
            raise InputError(f"{name} lacks {file}, which {index.name} lists. Download or save it again.")
        shards.append(shard)
    return shards


def fetch_other_files(source: Source) -> bool:
    """Download a hub model's tokenizer, card, licence and so on. False if the Hub cannot give them."""
    if source.revision is None:
        return True
    try:
        snapshot_download(source.name, revision=source.revision, ignore_patterns=_WEIGHT_PATTERNS)
    except OSError:
        return False
    return True


def other_files(source: Source) -> tuple[list[Path], list[Path]]:
    """All files but the weights in use, as relative paths: those to keep, and further copies of weights."""
    kept: list[Path] = []
    copies: list[Path] = []
    for parent, folders, names in os.walk(source.folder, followlinks=True):
        folders[:] = sorted(set(folders) - set(_PRIVATE_FOLDERS))
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file() and path != source.index and path not in source.shards:
                relative = path.relative_to(source.folder)
                is_copy = any(fnmatch(relative.as_posix(), pattern) for pattern in _WEIGHT_PATTERNS)
                (copies if is_copy else kept).append(relative)
    return kept, copies
