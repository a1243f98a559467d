"""Caches that put a shared prefix before every line of a batch.

transformers' own cache would keep a copy of the prefix for each line, could be used only once, and would
overwrite a recurrent state in place, which breaks its gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from rasteer.model.chat.encoding import Tokens

KeysValues = tuple[Tensor, Tensor]  # Each [lines, heads, tokens, width].
# A decoding cache grows by this many tokens at a time, since most replies end long before their limit.
_GROWTH = 32


@dataclass
class Past:
    """What a model remembers of some tokens. A prefix has one line.

    `attention` is by layer. `states` holds the convolutions' last inputs and the recurrent states of a hybrid
    model, each [lines, ...], by kind, layer and index within the layer.
    """

    attention: dict[int, KeysValues] = field(default_factory=dict)
    states: dict[tuple[str, int, int], Tensor] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return next((keys.shape[2] for keys, _ in self.attention.values()), 0)


class PrefixCache(DynamicCache):
    """It stores nothing, so a checkpointed layer can read it again in the backward pass."""

    def __init__(self, prefix: Past) -> None:
        super().__init__()
        self.prefix = prefix
        self.lines = 1  # Set before each pass: a layer asks for its state without saying for how many lines.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.prefix.length

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **keywords: Any) -> tuple:
        if not self.prefix.attention:
            return keys, values
        pairs = zip(self.prefix.attention[layer_idx], (keys, values), strict=True)
        return tuple(torch.cat([old.expand(len(new), -1, -1, -1), new], 2) for old, new in pairs)

    def is_recording_past(self, layer_idx: int) -> bool:
        """This makes a convolution call `update_conv_state`, and not write into its state."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """No pass is ever wound back, so only the last state counts."""
        return 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._state(("conv", layer_idx, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._state(("recurrent", layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **keywords: Any
    ) -> Tensor:
        """[lines, channels, tokens] -> the same, after the inputs that the convolution still sees."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size)
        joined = torch.cat([earlier, inputs], -1)
        self._store(("conv", layer_idx, state_idx), joined[..., -conv_kernel_size:].clone())
        return joined

    def update_recurrent_state(
        self, state: Tensor, layer_idx: int, state_idx: int = 0, **keywords: Any
    ) -> Tensor:
        self._store(("recurrent", layer_idx, state_idx), state)
        return state

    def _state(self, key: tuple[str, int, int]) -> Tensor | None:
        state = self.prefix.states.get(key)
        # A copy, because Mamba writes into its state when it is given a single token.
        return None if state is None else state.expand(self.lines, *state.shape[1:]).clone()

    def _store(self, key: tuple[str, int, int], state: Tensor) -> None:
        pass


class RecordingCache(PrefixCache):
    """`recorded` gets what the one pass that it is used in adds to the prefix."""

    def __init__(self, prefix: Past) -> None:
        super().__init__(prefix)
        self.recorded = Past()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **keywords: Any) -> tuple:
        self.recorded.attention.setdefault(layer_idx, (keys, values))
        return super().update(keys, values, layer_idx)

    def _store(self, key: tuple[str, int, int], state: Tensor) -> None:
        self.recorded.states.setdefault(key, state)


class GrowingCache(PrefixCache):
    """For decoding. Each sequence has a line, with `length` tokens after the prefix, and a pass adds one.

    With `apart`, the keys that `update` returns omit the prefix, and name it for `attend_after_prefix`.
    """

    def __init__(self, prefix: Past, lines: int, length: int, apart: bool) -> None:
        super().__init__(prefix)
        self.lines, self.length, self.apart = lines, length, apart
        self._buffers = Past()

    def fill(self, lines: Tensor, recorded: Past, places: Tensor) -> None:
        """Set `lines` [n] from one pass. `places` [n, length] are their tokens in its flattened grid."""
        for layer, pair in recorded.attention.items():
            if layer not in self._buffers.attention:
                self._buffers.attention[layer] = self._empty(pair[0]), self._empty(pair[1])
            for buffer, grid in zip(self._buffers.attention[layer], pair, strict=True):
                buffer[lines, :, : self.length] = grid.transpose(1, 2).flatten(0, 1)[places].transpose(1, 2)
        for key, state in recorded.states.items():
            if key not in self._buffers.states:
                self._buffers.states[key] = state.new_empty(self.lines, *state.shape[1:])
            self._buffers.states[key][lines] = state[places[:, -1] // recorded.length]

    def _empty(self, like: Tensor) -> Tensor:
        return like.new_empty(self.lines, like.shape[1], self.length + _GROWTH, like.shape[3])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.prefix.length + self.length

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **keywords: Any) -> tuple:
        old_keys, old_values = self._buffers.attention[layer_idx]
        buffers = self._appended(old_keys, keys), self._appended(old_values, values)
        self._buffers.attention[layer_idx] = buffers
        keys, values = (buffer[:, :, : self.length + 1] for buffer in buffers)
        if not self.apart:
            return super().update(keys, values, layer_idx)
        # On the tensor itself, since Gemma 4's last layers are handed the keys of earlier ones.
        vars(keys)["prefix"] = self.prefix.attention[layer_idx]
        return keys, values

    def _appended(self, buffer: Tensor, new: Tensor) -> Tensor:
        if buffer.shape[2] == self.length:
            full, buffer = buffer, self._empty(buffer)
            buffer[:, :, : self.length] = full
        buffer[:, :, self.length : self.length + 1] = new
        return buffer

    def _state(self, key: tuple[str, int, int]) -> Tensor | None:
        return self._buffers.states.get(key)

    def _store(self, key: tuple[str, int, int], state: Tensor) -> None:
        self._buffers.states[key] = state

    def keep(self, lines: list[int]) -> None:
        """Line n becomes what `lines[n]` was. Only those that change place are copied."""
        moves = [(new, old) for new, old in enumerate(lines) if new != old]
        targets, sources = torch.tensor(moves, dtype=torch.long).view(-1, 2).T
        self.lines = len(lines)

        def kept(buffer: Tensor) -> Tensor:
            if moves:
                buffer[targets] = buffer[sources]
            return buffer[: self.lines]

        self._buffers = Past(
            {layer: (kept(keys), kept(values)) for layer, (keys, values) in self._buffers.attention.items()},
            {key: kept(state) for key, state in self._buffers.states.items()},
        )


@dataclass
class LastPrefix:
    """The last prefix that ran under a known setting of the model."""

    setting: object = None
    tokens: Tokens = ()
    past: Past = field(default_factory=Past)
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

    def get(self, tokens: Tokens) -> Past | None:
        count = len(tokens)
        if self.current is None or self.current != self.setting or self.tokens[:count] != tokens:
            return None
        if count == len(self.tokens):
            return self.past
        if self.past.states:
            return None  # A recurrent state cannot be wound back.
        pairs = self.past.attention.items()
        return Past({at: (keys[:, :, :count], values[:, :, :count]) for at, (keys, values) in pairs})

    def put(self, tokens: Tokens, past: Past) -> None:
        self.setting, self.tokens, self.past = self.current, tokens, past

    def forget(self) -> None:
        self.put((), Past())
