"""A peft adapter's folder as the model: its files, and where its base lies."""

import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from rasteer.errors import InputError
from rasteer.model.loading.identity import adapter_digest
from rasteer.storage import JsonObject, parse_json
from rasteer.tasks import read_text

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# An exported adapter lists the ids of its patches under this key of its tensor file's metadata.
PATCHES_KEY = "rasteer_patches"


@dataclass(frozen=True)
class AdapterFolder:
    """`base` is a hub id or a folder's full path, and `settings` holds adapter_config.json."""

    folder: Path
    base: str
    revision: str | None
    settings: JsonObject
    weights: Path

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json"))

    @property
    def chat_template(self) -> str | None:
        """The template in a file of its own, which may lie there without a tokenizer."""
        file = self.folder / "chat_template.jinja"
        return read_text(file) if file.is_file() else None

    @property
    def has_generation_config(self) -> bool:
        return (self.folder / "generation_config.json").is_file()

    @property
    def last_trained_token(self) -> int:
        """The highest of the tokens whose embeddings alone were trained, or -1."""
        tokens = self.settings.get("trainable_token_indices") or self.settings.get("token_indices") or []
        by_module = tokens.values() if isinstance(tokens, dict) else [tokens]
        return max((token for listed in by_module for token in listed), default=-1)

    @property
    def is_text_only(self) -> bool:
        """Whether its tensors are named as in a model with no multimodal wrapper round its decoder."""
        keys = self.tensors().keys()
        return any(".model.model.layers." in key for key in keys) and "language_model" not in " ".join(keys)

    @property
    def patch_ids(self) -> list[str]:
        """The patches that an export put into it."""
        if self.weights.suffix != ".safetensors":
            return []
        with safe_open(self.weights, "pt") as file:
            return (file.metadata() or {}).get(PATCHES_KEY, "").split()

    @cached_property
    def digest(self) -> str:
        return adapter_digest(self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        import peft

        try:
            return peft.load_peft_weights(str(self.folder), device="cpu")
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{self.weights} is damaged ({cause}). Download or save it again.") from error


def is_adapter(name: str) -> bool:
    """A folder that holds a whole model as well is left to transformers."""
    if not name or not Path(name, _CONFIG).is_file():
        return False
    whole = (file for stem in ("model", "pytorch_model") for file in Path(name).glob(f"{stem}*"))
    return not any(file.suffix in (".safetensors", ".bin") for file in whole)


def read_adapter(name: str, revision: str | None = None) -> AdapterFolder:
    """`revision` is the base's, in case the adapter names none."""
    folder = Path(name).resolve()
    file = folder / _CONFIG
    settings = parse_json(read_text(file), str(file))
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if not isinstance(base, str) or not base:
        raise InputError(f'{file} must name its base model in "base_model_name_or_path".')
    # Without this, peft would look for the weights on the Hub.
    weights = next((folder / choice for choice in _WEIGHTS if (folder / choice).is_file()), None)
    if weights is None:
        raise InputError(f"The adapter {name} holds no {_WEIGHTS[0]}.")
    if settings.get("num_virtual_tokens") or settings.get("alora_invocation_tokens"):
        raise InputError(
            f"The adapter {name} acts on certain tokens, and rasteer needs one that changes weights."
        )
    revision = settings.get("revision") or revision
    return AdapterFolder(folder, _located(base, folder), revision, settings, weights)


def _located(base: str, folder: Path) -> str:
    """peft records the base as it was typed, so a relative path is tried from near the adapter too."""
    places = [Path(base), folder.parent / base, folder / base]
    local = next((place.resolve() for place in places if (place / "config.json").is_file()), None)
    is_path = Path(base).exists() or base.startswith((".", "~", "/")) or base.count("/") > 1
    if (local is None and is_path) or (local and is_adapter(str(local))):
        raise InputError(
            f"The adapter {folder} was made on {base}, which is not a whole model's folder here. "
            f'Correct "base_model_name_or_path" in its {_CONFIG}.'
        )
    return str(local or base)
