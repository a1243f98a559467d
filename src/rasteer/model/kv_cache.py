"""Key-value caches that put a shared prefix before every line of a batch.

transformers' own cache would keep a copy of the prefix for each line, and could be used only once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from rasteer.model.encoding import Tokens

# By layer: its keys and its values, each [lines, heads, tokens, width]. A prefix has one line.
KeysValues = dict[int, tuple[Tensor, Tensor]]


def length_of(stored: KeysValues) -> int:
    return next((keys.shape[2] for keys, _ in stored.values()), 0)


class PrefixCache(DynamicCache):
    """It stores nothing, so a checkpointed layer can read it again in the backward pass."""

    def __init__(self, prefix: KeysValues) -> None:
        super().__init__()
        self.prefix = prefix

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return length_of(self.prefix)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **keywords: Any) -> tuple:
        if not self.prefix:
            return keys, values
        pairs = zip(self.prefix[layer_idx], (keys, values), strict=True)
        return tuple(torch.cat([old.expand(len(new), -1, -1, -1), new], 2) for old, new in pairs)


class RecordingCache(PrefixCache):
    """`own` gets the keys and values of the one pass that it is used in."""

    def __init__(self, prefix: KeysValues) -> None:
        super().__init__(prefix)
        self.own: KeysValues = {}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **keywords: Any) -> tuple:
        self.own.setdefault(layer_idx, (keys, values))
        return super().update(keys, values, layer_idx)


class GrowingCache(PrefixCache):
    """For decoding: each pass adds its tokens to `own`, which has a line for each sequence."""

    def __init__(self, prefix: KeysValues, own: KeysValues) -> None:
        super().__init__(prefix)
        self.own = own

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return length_of(self.prefix) + length_of(self.own)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **keywords: Any) -> tuple:
        old_keys, old_values = self.own[layer_idx]
        self.own[layer_idx] = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
        return super().update(*self.own[layer_idx], layer_idx)

    def keep(self, lines: list[int]) -> None:
        for layer, (keys, values) in self.own.items():
            self.own[layer] = keys[lines], values[lines]


@dataclass
class HeldPrefix:
    """The last prefix that ran under a known setting of the model."""

    setting: object = None
    tokens: Tokens = ()
    stored: KeysValues = field(default_factory=dict)
    # The setting that the model is in now, if that is known.
    current: object = None

    @contextmanager
    def within(self, setting: object) -> Iterator[None]:
        outer = self.current
        self.current = setting or outer or object()
        try:
            yield
        finally:
            self.current = outer

    def get(self, tokens: Tokens) -> KeysValues | None:
        count = len(tokens)
        if self.current is None or self.current != self.setting or self.tokens[:count] != tokens:
            return None
        return {at: (keys[:, :, :count], values[:, :, :count]) for at, (keys, values) in self.stored.items()}

    def put(self, tokens: Tokens, stored: KeysValues) -> None:
        self.setting, self.tokens, self.stored = self.current, tokens, stored
