"""Free generation, greedy or sampled, from raw logits whatever the model's generation settings say."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rasteer import workers
from rasteer.errors import RasteerError
from rasteer.model.encoding import Tokens, shared_length
from rasteer.model.runner import Runner
from rasteer.progress import progress

# Each step reads all the weights, at the cost of about this many tokens. That is what a further batch pays,
# so a batch takes longer prompts until its padding costs more.
_STEP_TOKENS = 48
# A token's keys and values take far less memory than its activations.
_CACHED_BATCHES = 10
# A shorter prefix saves less than its own pass costs.
_LEAST_PREFIX = 16


@dataclass(frozen=True)
class Continuation:
    """`ended` means by an end token, which `tokens` leaves out. `draws` is [tokens, extra draws]."""

    tokens: Tokens
    ended: bool
    draws: np.ndarray


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """Sample tokens: logits [rows, vocabulary] and uniform [rows, draws] -> [rows, draws]."""
    cumulative = logits.float().softmax(-1).cumsum_(-1)
    picked = torch.searchsorted(cumulative, uniform.to(cumulative) * cumulative[:, -1:])
    return picked.clamp_max(logits.shape[-1] - 1)


def generate_tokens(
    runner: Runner,
    prompts: Sequence[Tokens],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    seed: int | Sequence[tuple[int, int]] = 0,
    stop_at_end: bool = True,
    extra_draws: int = 0,
    label: str = "Generating",
) -> list[Continuation]:
    """Continue each prompt, as far as the context allows. Temperature 0 is greedy.

    Each prompt has random numbers of its own, so batching does not change what is sampled. They come
    from the seed and the prompt's index, or from one such pair for each prompt.
    """
    seeds = [(seed, index) for index in range(len(prompts))] if isinstance(seed, int) else seed
    mine = workers.share(range(len(prompts)))
    waiting = sorted(mine, key=lambda index: len(prompts[index]))
    done: dict[int, Continuation] = {}
    with progress(label, len(waiting)) as advance, _plain_settings(runner.model):
        while waiting:
            indices = _next_batch(runner, prompts, waiting, max_new_tokens)
            steps = min(max_new_tokens, runner.encoder.limit - len(prompts[indices[-1]]))
            uniform = [np.random.default_rng(seeds[i]).random((steps, 1 + extra_draws)) for i in indices]
            chooser = _Chooser(runner.encoder.size, temperature, torch.tensor(np.array(uniform)))
            try:
                found = _generate(runner, [prompts[index] for index in indices], chooser, stop_at_end)
            except (RuntimeError, MemoryError) as error:
                runner.shrink(error, len(indices))
                continue
            done.update(zip(indices, found, strict=True))
            waiting = waiting[len(indices) :]
            advance(len(indices))
    return workers.joined([done[index] for index in mine])


def _next_batch(runner: Runner, prompts: Sequence[Tokens], waiting: list[int], new_tokens: int) -> list[int]:
    """Prompts of like length. One near the end of the context runs alone, so that it cuts no other short."""
    real = len(prompts[waiting[0]])
    for count, index in enumerate(waiting[1:], 1):
        length, real = len(prompts[index]), real + len(prompts[index])
        total, padding = length + new_tokens, (count + 1) * length - real
        too_large = (count + 1) * max(total, 48) > _CACHED_BATCHES * runner.batch_tokens
        if total > runner.encoder.limit or too_large or padding > _STEP_TOKENS * new_tokens:
            return waiting[:count]
    return waiting


class _Chooser:
    """A logits processor that leaves greedy search only our own choice. `uniform` is [rows, steps, draws]."""

    def __init__(self, vocabulary: int, temperature: float, uniform: Tensor) -> None:
        self.vocabulary, self.temperature, self.uniform = vocabulary, temperature, uniform
        self.draws: list[Tensor] = []

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        if not self.temperature:
            return logits
        real = logits[:, : self.vocabulary]
        drawn = draw(
            real if self.temperature == 1 else real / self.temperature, self.uniform[:, len(self.draws)]
        )
        self.draws.append(drawn[:, 1:])
        return logits.scatter(1, drawn[:, :1], torch.inf)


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


@torch.no_grad()
def _prefix_cache(runner: Runner, prompts: list[Tokens], length: int) -> tuple[int, Any]:
    """How many tokens the prompts share, and their keys and values, so that a system prompt runs once.

    Padding then follows the prefix. As with prefix trees, that needs a model that obeys its mask.
    """
    shared = min(shared_length(*prompts), min(map(len, prompts)) - 1)
    if len(prompts) == 1 or shared < _LEAST_PREFIX or length > runner.widest:
        return 0, None
    prefix = torch.tensor([prompts[0][:shared]], device=runner.device)
    cache = runner.anatomy.trunk(input_ids=prefix, use_cache=True).past_key_values
    cache.batch_repeat_interleave(len(prompts))
    return shared, cache


def _generate(runner: Runner, prompts: list[Tokens], chooser: _Chooser, stop: bool) -> list[Continuation]:
    width, steps = max(map(len, prompts)), chooser.uniform.shape[1]
    if steps <= 0:
        return [Continuation((), False, np.zeros((0, 0), dtype=int)) for _ in prompts]
    ends = sorted(runner.encoder.ends) if stop else []
    padding = min(runner.encoder.ends, default=0)
    shared, cache = _prefix_cache(runner, prompts, width + steps)
    tokens = torch.tensor([own[:shared] + (padding,) * (width - len(own)) + own[shared:] for own in prompts])
    mask = torch.tensor(
        [[1] * shared + [0] * (width - len(own)) + [1] * (len(own) - shared) for own in prompts]
    )
    settings = GenerationConfig(max_new_tokens=steps, eos_token_id=ends or None, pad_token_id=padding)
    output = runner.model.generate(
        input_ids=tokens.to(runner.device),
        attention_mask=mask.to(runner.device),
        generation_config=settings,
        logits_processor=LogitsProcessorList([chooser]),
        **({"past_key_values": cache} if shared else {}),
    )
    draws = (
        torch.stack(chooser.draws, 1).cpu().numpy() if chooser.draws else np.zeros((len(prompts), steps, 0))
    )
    continuations = []
    for row, extra in zip(output[:, width:].tolist(), draws, strict=True):
        length = next((place for place, token in enumerate(row) if token in ends), len(row))
        continuations.append(Continuation(tuple(row[:length]), length < len(row), extra[:length]))
    return continuations
