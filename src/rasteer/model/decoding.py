"""Writing tokens after a batch of prompts: through our own cache if a model allows, or by `generate`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rasteer.errors import RasteerError
from rasteer.model.batching import Batch, Span, lay_out
from rasteer.model.encoding import Tokens
from rasteer.model.kv_cache import GrowingCache, RecordingCache
from rasteer.model.runner import Runner


class Choose(Protocol):
    def __call__(self, logits: Tensor, rows: list[int], step: int) -> Tensor:
        """[rows, vocabulary] -> [rows]: the next token of those prompts."""


@torch.no_grad()
def decode(
    runner: Runner, prompts: list[Tokens], prefix: int, steps: int, choose: Choose, ends: Collection[int]
) -> list[list[int]]:
    """The prompts run as prefix trees, after the `prefix` tokens that all share. Rows that end drop out."""
    batch = lay_out([Span(prompt, len(prompt) - 1) for prompt in prompts], runner.widest, prefix)
    states, cache, visible = _prefill(runner, batch)
    rows, written = list(range(len(prompts))), [list[int]() for _ in prompts]
    for step in range(steps):
        for row, token in zip(rows, choose(runner.anatomy.logits(states), rows, step).tolist(), strict=True):
            written[row].append(token)
        going = [line for line, row in enumerate(rows) if written[row][-1] not in ends]
        if not going or step == steps - 1:
            break
        if len(going) < len(rows):
            cache.keep(going)
            rows, visible = [rows[line] for line in going], visible[going]
        visible = torch.nn.functional.pad(visible, (0, 1), value=True)
        tokens = torch.tensor([written[row][-1:] for row in rows])
        positions = torch.tensor([[len(prompts[row]) + step] for row in rows])
        states = runner.masked(tokens, positions, visible[:, None, None], cache)[:, 0]
    return written


def _prefill(runner: Runner, batch: Batch) -> tuple[Tensor, GrowingCache, Tensor]:
    """Each prompt's last state, a cache with a line for each, and which of its keys are no padding."""
    recording = RecordingCache(runner.prefix_of(batch))
    states = runner.hidden(batch, recording)[batch.all_slots]
    width = max(map(len, batch.paths))
    places = torch.tensor([path + path[:1] * (width - len(path)) for path in batch.paths])
    visible = torch.arange(width) < torch.tensor([[len(path)] for path in batch.paths])

    def by_prompt(by_line: Tensor) -> Tensor:
        return by_line.transpose(1, 2).flatten(0, 1)[places].transpose(1, 2)

    for layer, (keys, values) in recording.own.items():
        recording.own[layer] = by_prompt(keys), by_prompt(values)
    return states, GrowingCache(recording.prefix, recording.own), visible


@torch.no_grad()
def decode_plainly(
    runner: Runner, prompts: list[Tokens], steps: int, choose: Choose, ends: Collection[int]
) -> list[list[int]]:
    """For any model, such as one with a sliding window or a recurrent state. Padding follows an end."""
    width, padding = max(map(len, prompts)), min(runner.encoder.ends, default=0)
    tokens = torch.tensor([(padding,) * (width - len(own)) + own for own in prompts])
    mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own in prompts])

    def only_our_choice(so_far: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits, list(range(len(prompts))), so_far.shape[1] - width)
        return torch.zeros_like(logits).scatter_(1, chosen[:, None], 1)

    settings = GenerationConfig(max_new_tokens=steps, eos_token_id=sorted(ends) or None, pad_token_id=padding)
    with _plain_settings(runner.model):
        output = runner.model.generate(
            input_ids=tokens.to(runner.device),
            attention_mask=mask.to(runner.device),
            generation_config=settings,
            logits_processor=LogitsProcessorList([only_our_choice]),
        )
    return output[:, width:].tolist()


@contextmanager
def _plain_settings(model: Any) -> Iterator[None]:
    """Penalties and suppressed tokens would make generation disagree with scoring."""
    owner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(owner, "generate"):
        raise RasteerError(f"This {type(owner).__name__} cannot generate text.")
    own, owner.generation_config = owner.generation_config, GenerationConfig()
    try:
        yield
    finally:
        owner.generation_config = own
