"""A GGUF file as the model: transformers unpacks the very weights that llama.cpp serves.

Importing this loads no torch.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from rasteer.errors import InputError, require
from rasteer.model.loading.gguf_settings import ROPE_TENSORS, Settings, refusal

if TYPE_CHECKING:
    from gguf import ReaderTensor
    from transformers import PreTrainedConfig, PreTrainedModel

# A merged export lists the ids of the patches that it holds under this key, with spaces between.
PATCHES_KEY = "rasteer.patches"
TEMPLATE_KEY = "tokenizer.chat_template"
# llama.cpp stops at each: the ends of a text, of a turn and of a tool call.
END_KEYS = tuple(f"tokenizer.ggml.{end}_token_id" for end in ("eos", "eot", "eom"))


def is_gguf(name: str) -> bool:
    """By its first bytes, since the files in Ollama's store and in the Hub's cache have no suffix."""
    if not Path(name).is_file():
        return False
    with Path(name).open("rb") as file:
        return file.read(4) == b"GGUF"


def read_header(name: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The metadata, and the names of the tensors."""
    from transformers.integrations.gguf import read_gguf_metadata

    try:
        return read_gguf_metadata(name)
    except (struct.error, IndexError, ValueError) as error:
        raise InputError(f"The GGUF file {name} is damaged ({error}). Download or write it again.") from error


@contextmanager
def gguf_arguments(name: str) -> Iterator[dict[str, Any]]:
    """The arguments with which `from_pretrained` reads the file, unless that would give another model."""
    require("gguf", "gguf", "A GGUF file as the model")
    metadata, _ = read_header(name)
    if (kind := metadata.get("general.type", "model")) != "model":
        raise InputError(
            f"{name} is a GGUF {kind}, not a whole model. Give the file that llama.cpp gets as -m."
        )
    if metadata.get("split.count", 0) > 1:
        raise InputError(f"{name} is one part of a model. Join the parts with: llama-gguf-split --merge")
    Settings(name, metadata).check()
    # An empty folder, because transformers prefers any tokenizer or adapter that lies beside the file.
    with TemporaryDirectory() as empty:
        yield {"pretrained_model_name_or_path": empty, "gguf_file": str(Path(name).absolute())}


def load_config(name: str) -> "PreTrainedConfig":
    with gguf_arguments(name) as source:
        # The gguf package takes seconds over a large vocabulary.
        has_divisors = set(ROPE_TENSORS) & set(read_header(name)[1])
        return _config(name, source, _tensors(name) if has_divisors else {})


def load_model(name: str, **options: Any) -> "PreTrainedModel":
    """With plain weights, which gradients can pass through. `options` are those of `from_pretrained`."""
    import transformers

    with gguf_arguments(name) as source:
        tensors = _tensors(name)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            config=_config(name, source, tensors),
            quantization_config=transformers.GgufConfig(dequantize=True),
            output_loading_info=True,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **source | options,
        )
    if unread := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise refusal(name, f"transformers finds no tensor of the right name and shape in it for {unread[0]}")
    if _decoder_size(tensors, model) > sum(weight.numel() for weight in model.state_dict().values()):
        raise refusal(name, "transformers leaves out some of its tensors")
    model.name_or_path = model.config.name_or_path = name
    return model


def _tensors(name: str) -> "dict[str, ReaderTensor]":
    import gguf

    return {tensor.name: tensor for tensor in gguf.GGUFReader(name).tensors}


def _config(name: str, source: dict[str, Any], tensors: "dict[str, ReaderTensor]") -> "PreTrainedConfig":
    import transformers

    metadata, names = read_header(name)
    try:
        fields = transformers.PreTrainedConfig.get_config_dict(**source)[0]
    except KeyError as error:
        raise refusal(name, f"it lacks the setting {error}") from error
    divisors = {key: tensors[key].data.tolist() for key in ROPE_TENSORS if key in tensors}
    fields = Settings(name, metadata).config_fields(fields, names, divisors)
    if len(ends := list(dict.fromkeys(metadata[key] for key in END_KEYS if key in metadata))) > 1:
        fields["eos_token_id"] = ends
    if PATCHES_KEY in metadata:
        fields["rasteer_patches"] = metadata[PATCHES_KEY].split()  # As in an exported checkpoint.
    return transformers.AutoConfig.for_model(**fields)


def _decoder_size(tensors: "dict[str, ReaderTensor]", model: "PreTrainedModel") -> int:
    """The number of weights that llama.cpp runs on text, with the unembedding even if it is tied."""
    size = 0 if "output.weight" in tensors else int(tensors["token_embd.weight"].n_elements)
    for name, tensor in tensors.items():
        # Layers past the last only draft tokens, and Ollama keeps a vision tower in the same file.
        layer = re.match(r"blk\.(\d+)\.", name)
        is_draft = layer and int(layer[1]) >= model.config.num_hidden_layers
        if not (is_draft or name in ROPE_TENSORS or name.startswith(("v.", "mm."))):
            size += int(tensor.n_elements)
    return size
