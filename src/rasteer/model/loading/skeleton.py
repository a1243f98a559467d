"""A model's structure without its weights, and the names under which a checkpoint stores them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from rasteer.model.anatomy.layout import Layout
from rasteer.model.anatomy.sites import traced_layout
from rasteer.model.loading.identity import Identity, identify
from rasteer.model.loading.pretrained import model_class


@dataclass(frozen=True)
class Naming:
    """How a checkpoint's tensors become a model's weights.

    `stored` maps a weight's name in the model to its name in the checkpoint, where loading changes
    nothing but the name. `unused` tensors are never loaded. The `stale` ones among them belong to a
    module that exists, as the attention masks that old versions of transformers saved.
    """

    stored: dict[str, str]
    unused: frozenset[str]
    stale: frozenset[str]


def build_skeleton(
    name: str, folder: Path, trust_remote_code: bool, text_only: bool = False
) -> tuple[Any, Layout]:
    """The model `name`, whose config lies in `folder`, with every weight zero and taking no memory."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with init_empty_weights():
        loader = model_class(name, config, text_only)
        model = loader.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    # Most families branch on values, so they cannot be traced on the meta device. Their weights share
    # one block of zeros instead, which the system leaves unallocated as long as nothing writes to it.
    zeros = torch.from_numpy(np.zeros(max(weight.numel() for weight in model.parameters()), np.float32))
    for path, weight in list(model.named_parameters(remove_duplicate=False)):
        owner, _, attribute = path.rpartition(".")
        blank = nn.Parameter(zeros[: weight.numel()].view(weight.shape), requires_grad=False)
        setattr(model.get_submodule(owner), attribute, blank)
    return model, traced_layout(model)[1]


def find_naming(model: Any, keys: Iterable[str]) -> Naming:
    """Follow each of a checkpoint's `keys` through the renamings that transformers applies on loading."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    weights, prefix = model.state_dict(), model.base_model_prefix
    modules = {path for path, _ in model.named_modules()}
    stored, unused, stale = {}, set(), set()
    for key in keys:
        path, converter = rename_source_key(key, renamings, converters, prefix, weights)
        if path not in weights and key in weights:
            path, converter = key, None
        if path not in weights:
            unused.add(key)
            if {path.rpartition(".")[0], f"{prefix}.{path}".rpartition(".")[0]} & (modules - {"", prefix}):
                stale.add(key)
        elif converter is None:
            stored[path] = key
    return Naming(stored, frozenset(unused), frozenset(stale))


def stored_identity(model: Any, layout: Layout, read: Callable[[str], Tensor | None]) -> Identity:
    """The identity of a skeleton's checkpoint. `read` gives the weight of a name, if it can."""
    names = {weight: name for name, weight in model.named_parameters()}
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight

    def stored(weight: Tensor) -> Tensor:
        value = read(names[weight])
        if value is None and weight is head and getattr(model.config, "tie_word_embeddings", False):
            value = read(names[embedding])
        return value if value is not None and value.shape == weight.shape else weight.to("meta")

    return identify(model, layout.trunk, [call.module for call in layout.layers], stored)
