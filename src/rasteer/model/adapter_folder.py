"""A peft adapter's folder as the model: finding its base, and putting the adapter on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rasteer.errors import InputError, require
from rasteer.storage import parse_json
from rasteer.tasks import read_text

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class AdapterFolder:
    """`base` is a hub id or a folder's full path, and `settings` holds adapter_config.json."""

    folder: Path
    base: str
    revision: str | None
    settings: dict[str, Any]
    weights: Path

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json"))


def is_adapter(name: str) -> bool:
    """A folder that holds a whole model as well is left to transformers."""
    if not name or not Path(name, _CONFIG).is_file():
        return False
    whole = (file for stem in ("model", "pytorch_model") for file in Path(name).glob(f"{stem}*"))
    return not any(file.suffix in (".safetensors", ".bin") for file in whole)


def read_adapter(name: str) -> AdapterFolder:
    folder = Path(name).resolve()
    file = folder / _CONFIG
    settings = parse_json(read_text(file), str(file))
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if not isinstance(base, str) or not base:
        raise InputError(f'{file} must name its base model in "base_model_name_or_path".')
    # Without this, peft would look for the weights on the Hub.
    weights = next((folder / own for own in _WEIGHTS if (folder / own).is_file()), None)
    if weights is None:
        raise InputError(f"The adapter {name} holds no {_WEIGHTS[0]}.")
    if settings.get("num_virtual_tokens") or settings.get("alora_invocation_tokens"):
        raise InputError(
            f"The adapter {name} acts on certain tokens, and rasteer needs one that changes weights."
        )
    return AdapterFolder(folder, _located(base, folder), settings.get("revision"), settings, weights)


def _located(base: str, folder: Path) -> str:
    """peft records the base as it was typed, so a relative path is tried from near the adapter too."""
    places = [Path(base), folder.parent / base, folder / base]
    found = next((place.resolve() for place in places if (place / "config.json").is_file()), None)
    is_path = Path(base).exists() or base.startswith((".", "~", "/")) or base.count("/") > 1
    if (found is None and is_path) or (found and is_adapter(str(found))):
        raise InputError(
            f"The adapter {folder} was made on {base}, which is not a whole model's folder here. "
            f'Correct "base_model_name_or_path" in its {_CONFIG}.'
        )
    return str(found or base)


def attached(model: Any, adapter: AdapterFolder) -> Any:
    """peft's wrapper of `model`, whose modules are changed in place."""
    peft = require("peft", "peft", "An adapter as the model")
    try:
        return peft.PeftModel.from_pretrained(
            model, str(adapter.folder), torch_device="cpu", strict_adapter_check="error"
        )
    except (RuntimeError, ValueError, TypeError, KeyError, SafetensorError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"The adapter {adapter.folder} is damaged, or does not fit its base, {adapter.base}: {cause:.300}"
        ) from error


def with_adapter(model: Any, adapter: AdapterFolder, tokens: int) -> Any:
    """The model with the adapter in its weights. `tokens` is the size of the adapter's tokenizer."""
    if tokens > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    wrapped = attached(model, adapter)
    # Quantised weights would round most of an adapter away, so there it stays in modules of its own.
    is_quantised = getattr(model, "is_quantized", False)
    return (wrapped.get_base_model() if is_quantised else wrapped.merge_and_unload()).eval()
