"""Free generation, greedy or sampled, from raw logits whatever the model's generation settings say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rasteer import workers
from rasteer.model.batching import Span
from rasteer.model.decoding import decode, decode_plainly
from rasteer.model.encoding import Tokens
from rasteer.model.grouping import shared_prefixes
from rasteer.model.runner import Runner
from rasteer.progress import progress

# Each step reads all the weights, at the cost of about this many tokens. That is what a further batch pays,
# so a batch takes longer prompts until its padding costs more.
_STEP_TOKENS = 48
# A token's keys and values take far less memory than its activations.
_CACHED_BATCHES = 10
# A shared prefix is copied for each prompt, but for one layer at a time, so its tokens count for less.
_PREFIX_WEIGHT = 1 / 8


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
    mine, done = workers.share(range(len(prompts))), dict[int, Continuation]()
    spans = [[Span(prompts[index] + (0,) * max_new_tokens, len(prompts[index]) - 1)] for index in mine]
    with progress(label, len(mine)) as advance, runner.steady():
        for members, prefix in shared_prefixes(spans, runner.widest if runner.caches_prefix else 0):
            waiting = sorted((mine[at] for at in members), key=lambda index: len(prompts[index]))
            while waiting:
                indices = _next_batch(runner, prompts, waiting, max_new_tokens, prefix)
                steps = max(0, min(max_new_tokens, runner.encoder.limit - len(prompts[indices[-1]])))
                uniform = [np.random.default_rng(seeds[i]).random((steps, 1 + extra_draws)) for i in indices]
                chooser = _Chooser(runner.encoder.size, temperature, torch.tensor(np.array(uniform)), advance)
                try:
                    found = _generate(runner, [prompts[i] for i in indices], prefix, chooser, stop_at_end)
                except (RuntimeError, MemoryError) as error:
                    runner.shrink(error, len(indices))
                    continue
                done.update(zip(indices, found, strict=True))
                waiting = waiting[len(indices) :]
                advance(len(indices) - chooser.advanced)
    return workers.joined([done[index] for index in mine])


def _next_batch(
    runner: Runner, prompts: Sequence[Tokens], waiting: list[int], new_tokens: int, prefix: int
) -> list[int]:
    """Prompts of like length. One near the end of the context runs alone, so that it cuts no other short."""
    real = len(prompts[waiting[0]])
    for count, index in enumerate(waiting[1:], 1):
        length, real = len(prompts[index]), real + len(prompts[index])
        total, padding = length + new_tokens, (count + 1) * length - real
        held = max(total - (1 - _PREFIX_WEIGHT) * prefix, 48)
        too_large = (count + 1) * held > _CACHED_BATCHES * runner.batch_tokens
        if total > runner.encoder.limit or too_large or padding > _STEP_TOKENS * new_tokens:
            return waiting[:count]
    return waiting


class _Chooser:
    """Picks each token of one batch, and notes extra draws. `uniform` is [rows, steps, 1 + extra draws]."""

    def __init__(
        self, vocabulary: int, temperature: float, uniform: Tensor, advance: Callable[[float], None]
    ) -> None:
        self._vocabulary, self._temperature, self._uniform = vocabulary, temperature, uniform
        self._advance, self.advanced, self.steps = advance, 0.0, uniform.shape[1]
        self.draws = np.zeros((*uniform.shape[:2], uniform.shape[2] - 1), dtype=int)

    def __call__(self, logits: Tensor, rows: list[int], step: int) -> Tensor:
        self._advance(share := len(self._uniform) / self.steps)
        self.advanced += share
        if not self._temperature:
            return logits.argmax(-1)
        real = logits[:, : self._vocabulary]
        drawn = draw(real if self._temperature == 1 else real / self._temperature, self._uniform[rows, step])
        self.draws[rows, step] = drawn[:, 1:].cpu().numpy()
        return drawn[:, 0]


def _generate(
    runner: Runner, prompts: list[Tokens], prefix: int, chooser: _Chooser, stop: bool
) -> list[Continuation]:
    ends, steps = runner.encoder.ends if stop else (), chooser.steps
    if not steps:
        written: list[list[int]] = [[] for _ in prompts]
    elif runner.caches_prefix and max(map(len, prompts)) + steps <= runner.widest:
        written = decode(runner, prompts, prefix, steps, chooser, ends)
    else:
        written = decode_plainly(runner, prompts, steps, chooser, ends)
    continuations = []
    for row, extra in zip(written, chooser.draws, strict=True):
        length = next((place for place, token in enumerate(row) if token in ends), len(row))
        continuations.append(Continuation(tuple(row[:length]), length < len(row), extra[:length]))
    return continuations
