"""Loading a model and its tokenizer, with a remedy for each way in which that fails."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub import constants as hub_constants
from huggingface_hub import errors as hub_errors
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError

from rasteer.errors import InputError, require
from rasteer.model.loading import gguf_file
from rasteer.model.loading.adapter_folder import AdapterFolder, is_adapter, read_adapter
from rasteer.model.loading.adapter_merging import with_adapter
from rasteer.model.loading.compact import load_compact
from rasteer.model.loading.placement import ON_CPU, DeviceMap, device_map_for

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(
    name: str,
    *,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | int | None = None,
    trust_remote_code: bool = False,
    may_compact: bool = False,
) -> Any:
    """By default: on the GPUs in the checkpoint's own dtype, or else on the CPU in fp32.

    `name` is a hub id, a model's folder, a peft adapter's folder or a GGUF file. For an adapter,
    `revision` is its base's. A compact model can be run, but not saved or trained.
    """
    placement = device_map_for(
        device, partial(weight_bytes, name, revision, trust_remote_code, dtype, quantize)
    )
    if gguf_file.is_gguf(name):
        if quantize:
            raise InputError(
                f"--quantize does not apply to {name}: a GGUF file's weights are used as they are."
            )
        # On a GPU too the default is fp32, since 16 bits would round the unpacked weights again.
        with explained_failures(name):
            return gguf_file.load_model(name, dtype=_dtype(dtype, ON_CPU), device_map=placement)
    options: dict[str, Any] = {"dtype": _dtype(dtype, placement), "device_map": placement}
    if quantize:
        options["quantization_config"] = _quantization(str(quantize), options["dtype"])
    if not is_adapter(name):
        may_compact &= dtype in (None, "auto") and placement == ON_CPU and not quantize
        return _load_whole(name, revision, trust_remote_code, may_compact=may_compact, **options)
    return load_with_adapter(read_adapter(name, revision), trust_remote_code, **options)


def load_with_adapter(adapter: AdapterFolder, trust_remote_code: bool, **options: Any) -> Any:
    """`options` are those of `from_pretrained`."""
    model = _load_whole(adapter.base, adapter.revision, trust_remote_code, adapter.is_text_only, **options)
    if adapter.has_generation_config:
        with explained_failures(str(adapter.folder)):
            model.generation_config = transformers.GenerationConfig.from_pretrained(adapter.folder)
    return with_adapter(model, adapter)


def _load_whole(
    name: str,
    revision: str | None,
    trust_remote_code: bool,
    text_only: bool = False,
    may_compact: bool = False,
    **options: Any,
) -> Any:
    with _reading(name, revision, trust_remote_code) as source:
        config = transformers.AutoConfig.from_pretrained(**source)
        if is_mxfp4(config):
            # Its kernels have no gradients.
            options.setdefault("quantization_config", transformers.Mxfp4Config(dequantize=True))
        loader = model_class(name, config, text_only)
        # On a GPU, transformers would fetch code from the Hub and run it. Some of that has no gradients.
        options |= {"output_loading_info": True, "use_kernels": False}
        compact = load_compact(loader, config, source, **options) if may_compact else None
        model, report = compact or loader.from_pretrained(**source, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} is not a whole language model: it lacks {len(missing)} weights, such as {missing[0]}."
        )
    return model


def load_tokenizer(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """An adapter has its base's tokenizer and chat template, unless its folder holds its own."""
    if is_adapter(name) and not (adapter := read_adapter(name, revision)).has_tokenizer:
        base, revision = adapter.base, adapter.revision
        tokenizer = load_tokenizer(base, revision=revision, trust_remote_code=trust_remote_code)
        tokenizer.chat_template = adapter.chat_template or tokenizer.chat_template
        return tokenizer
    with _reading(name, revision, trust_remote_code) as source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
    if not tokenizer.encode("a b", add_special_tokens=False):
        raise InputError(f"{name} holds no tokenizer. Save one there with tokenizer.save_pretrained.")
    return tokenizer


def name_of_loaded(model: Any, needs_tokenizer: bool = False) -> str:
    """Where a model in memory came from, or "". Anything else that is given as a model is refused."""
    if not hasattr(model, "config"):
        raise InputError(f"The model must be a hub id, a folder or a transformers model, not {model!r:.60}.")
    if needs_tokenizer and not model.name_or_path:
        raise InputError("This model was not loaded from a hub id or folder, so pass tokenizer= as well.")
    return model.name_or_path


def load_config(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    with _reading(name, revision, trust_remote_code) as source:
        if "gguf_file" in source:
            return gguf_file.load_config(name)
        return transformers.AutoConfig.from_pretrained(**source)


@contextmanager
def _reading(name: str, revision: str | None, trust_remote_code: bool) -> Iterator[dict[str, Any]]:
    """The arguments that tell `from_pretrained` what to read, with its failures explained."""
    with explained_failures(name):
        if gguf_file.is_gguf(name):
            with gguf_file.gguf_arguments(name) as source:
                yield source
        else:
            source = {"pretrained_model_name_or_path": name, "revision": revision}
            yield source | {"trust_remote_code": trust_remote_code}


def is_mxfp4(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None) or {}
    return dict(settings).get("quant_method") == "mxfp4"


def cached_revision(name: str, revision: str | None = None) -> str | None:
    """The commit that a hub id's `revision` stood for when it was last fetched; None for a folder."""
    try:
        file = None if Path(name).exists() else try_to_load_from_cache(name, "config.json", revision=revision)
    except hub_errors.HFValidationError:
        return None
    return Path(file).parent.name if isinstance(file, str) else None


def model_class(name: str, config: Any, text_only: bool = False) -> Any:
    """The auto class that loads a checkpoint whole, vision tower and all, unless it is to be `text_only`."""
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder, and rasteer needs a decoder-only language model.")
    if text_only and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def weight_bytes(
    name: str,
    revision: str | None,
    trust_remote_code: bool,
    dtype: str | torch.dtype | None,
    quantize: str | int | None = None,
) -> int:
    """About what the model takes on a GPU, from its config alone. A quantised weight counts as one byte."""
    if is_adapter(name):
        adapter = read_adapter(name, revision)
        name, revision = adapter.base, adapter.revision
    config = load_config(name, revision, trust_remote_code)
    with explained_failures(name), init_empty_weights():
        stored = config.dtype or torch.float32
        skeleton = model_class(name, config).from_config(config, trust_remote_code=trust_remote_code)
    skeleton.tie_weights()
    is_packed = getattr(config, "quantization_config", None) and not (
        is_mxfp4(config) or gguf_file.is_gguf(name)
    )
    if quantize or is_packed:
        return skeleton.num_parameters()
    loaded = _dtype(dtype, "auto")
    return skeleton.num_parameters() * (stored if loaded == "auto" else loaded).itemsize


def _dtype(dtype: str | torch.dtype | None, placement: DeviceMap) -> Any:
    if dtype in (None, "auto"):
        # Most CPUs multiply fp32 several times faster than bf16.
        return torch.float32 if placement == ON_CPU else "auto"
    if isinstance(dtype, torch.dtype):
        return dtype
    if dtype not in DTYPES:
        raise InputError(f"Unknown dtype {dtype!r}. Use auto, float32, bfloat16 or float16.")
    return DTYPES[dtype]


def _quantization(bits: str, dtype: Any) -> Any:
    bits = bits.removesuffix("bit")
    if bits not in ("4", "8"):
        raise InputError(f"Unknown quantisation {bits!r}. Use 4bit or 8bit.")
    require("bitsandbytes", "quantize", "--quantize")
    if bits == "8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16 if dtype == "auto" else dtype,
    )


@contextmanager
def explained_failures(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read the model `name` into an InputError that names the remedy."""
    _check_path(name)
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError, hub_errors.StrictDataclassError) as error:
        raise InputError(f"Cannot load the model {name}: {_remedy(error)}") from error


def _check_path(name: str) -> None:
    if "://" in name:
        # Not quoted, since it may hold a password.
        raise InputError("The model is a URL, and only `evaluate` takes a server. Give a hub id or a folder.")
    path = Path(name)
    if path.is_file() and not gguf_file.is_gguf(name):
        raise InputError(
            f"The model {name} is a file, but not GGUF. Give a hub id, or a folder that holds config.json."
        )
    if not path.exists() and path.suffix == ".gguf":
        raise InputError(f"There is no file {name}.")
    if path.is_dir() and not (path / "config.json").exists() and not is_adapter(name):
        hint = f" For a GGUF file, name it: {min(files)}" if (files := list(path.glob("*.gguf"))) else ""
        raise InputError(f"The folder {name} holds no config.json, so it is not a Hugging Face model.{hint}")
    if not path.exists() and (path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1):
        raise InputError(f"There is no model folder {name}.")


def _remedy(error: BaseException) -> str:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if "trust_remote_code" in str(error):
        return "it comes with code of its own. Read that code, and pass --trust-remote-code to run it."
    if caused_by(hub_errors.GatedRepoError):
        return "it is gated. Accept its licence on its Hugging Face page, then run: hf auth login"
    if caused_by(hub_errors.HFValidationError, hub_errors.HfHubHTTPError):
        return (
            "there is no such folder, and the Hugging Face Hub does not serve it. Check the spelling; "
            "for a private or gated model, run: hf auth login"
        )
    if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
        remedy = "Unset HF_HUB_OFFLINE" if hub_constants.HF_HUB_OFFLINE else "Connect to the network"
        problem = "it is not in the local cache, and the Hub cannot be reached"
        return f"{problem}. {remedy}, or give a model folder."
    if "Unrecognized model in" in str(error) or "a file named config.json" in str(error):
        return (
            "it has no config.json that names its model type. If it is an adapter on the Hub, fetch it with "
            "`hf download ID --local-dir FOLDER`, and give that folder."
        )
    if caused_by(SafetensorError, json.JSONDecodeError):
        return f"one of its files is damaged ({error}). Download or save it again."
    return str(error).strip().partition("\n")[0]
