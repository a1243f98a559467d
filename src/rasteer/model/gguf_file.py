"""A GGUF file as the model: transformers unpacks the very weights that llama.cpp serves."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from rasteer.errors import InputError, log, require

# Llama 3 and others keep here a divisor for each rotary frequency, which transformers does not read.
ROPE_FACTORS = "rope_freqs.weight"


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
    """The arguments with which `from_pretrained` reads the file."""
    require("gguf", "gguf", "A GGUF file as the model")
    metadata, _ = read_header(name)
    if (kind := metadata.get("general.type", "model")) != "model":
        raise InputError(
            f"{name} is a GGUF {kind}, not a whole model. Give the file that llama.cpp gets as -m."
        )
    if metadata.get("split.count", 0) > 1:
        raise InputError(f"{name} is one part of a model. Join the parts with: llama-gguf-split --merge")
    # An empty folder, because transformers prefers any tokenizer or adapter that lies beside the file.
    with TemporaryDirectory() as empty:
        yield {"pretrained_model_name_or_path": empty, "gguf_file": str(Path(name).absolute())}


def unpacked() -> Any:
    """The quantisation config that gives plain weights, which gradients can pass through."""
    return transformers.GgufConfig(dequantize=True)


def complete(model: Any, name: str) -> None:
    """Apply what transformers leaves out of the file, or else warn that the model is not the served one."""
    import gguf

    sizes, metadata = {}, read_header(name)[0]
    frequencies = [module.inv_freq for module in model.modules() if hasattr(module, "inv_freq")]
    for tensor in gguf.GGUFReader(name).tensors:
        if tensor.name == ROPE_FACTORS and [own.shape for own in frequencies] == [tensor.data.shape]:
            frequencies[0].div_(torch.tensor(tensor.data).to(frequencies[0]))
        else:
            sizes[tensor.name] = int(tensor.n_elements)
    loaded = sum(weight.numel() for weight in model.state_dict().values())
    scaling = metadata.get(f"{metadata['general.architecture']}.rope.scaling.type", "none")
    rope = getattr(model.config, "rope_parameters", None)
    left_out = {
        "some tensors": sum(sizes.values()) + _tied(model, sizes) > loaded,
        f"the {scaling} scaling of positions": scaling != "none" and scaling not in str(rope),
    }
    if parts := [part for part, is_left_out in left_out.items() if is_left_out]:
        log.warning(
            "transformers leaves out %s of %s, so it may answer otherwise than llama.cpp does. Check the "
            "served model with `rasteer evaluate URL`, or give the Hugging Face model instead.",
            *(" and ".join(parts), name),
        )


def _tied(model: Any, sizes: dict[str, int]) -> int:
    """The size of the unembedding, if the file has no copy of its own."""
    return 0 if "output.weight" in sizes else model.get_output_embeddings().weight.numel()
