"""Free generation, greedy or sampled, from raw logits whatever the model's generation settings say."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rasteer import workers
from rasteer.model.chat.encoding import Tokens
from rasteer.model.execution.batching import Span
from rasteer.model.execution.decoding import Decoder, decode, decode_plainly
from rasteer.model.execution.grouping import PREFIX_WEIGHT
from rasteer.model.execution.memory import cached_tokens
from rasteer.model.execution.runner import Runner
from rasteer.progress import progress

# A decoding step reads all the weights, which costs about as much as this many tokens. So a batch takes in
# longer prompts until its padding would cost more than the steps of a second batch.
_STEP_TOKENS = 48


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
    mine, done, shown = workers.share(range(len(prompts))), dict[int, Continuation](), 0.0
    spans = [[Span(prompts[index] + (0,) * max_new_tokens, len(prompts[index]) - 1)] for index in mine]

    def run(prefix: int, indices: list[int]) -> list[Continuation]:
        steps = max(0, min(max_new_tokens, runner.encoder.limit - len(prompts[indices[-1]])))
        uniform = [np.random.default_rng(seeds[i]).random((steps, 1 + extra_draws)) for i in indices]
        chooser = _Chooser(runner.encoder.size, temperature, torch.tensor(np.array(uniform)), report)
        return _generate(runner, [prompts[index] for index in indices], prefix, chooser, stop_at_end)

    def report(rows_in_batch: float) -> None:
        """A batch that is run again, after memory ran out, moves the bar only once it has caught up."""
        nonlocal shown
        reached = max(shown, len(done) + rows_in_batch)
        advance(reached - shown)
        shown = reached

    with progress(label, len(mine)) as advance, runner.reusing_prefix():
        for members, prefix in runner.prefix_groups(spans, may_share=runner.decodes):
            waiting = sorted((mine[at] for at in members), key=lambda index: len(prompts[index]))
            parts = _batches(runner, prompts, waiting, max_new_tokens, prefix)
            for indices, continuations in runner.in_parts(parts, partial(run, prefix)):
                done.update(zip(indices, continuations, strict=True))
                report(0)
    return workers.joined([done[index] for index in mine])


def _batches(
    runner: Runner, prompts: Sequence[Tokens], by_length: list[int], new_tokens: int, prefix: int
) -> Iterator[list[int]]:
    """Prompts of like length. One near the end of the context runs alone, so that it cuts no other short."""
    token_bytes, state_bytes = runner.cache_bytes
    room = runner.inference_tokens * cached_tokens(token_bytes)
    uncached = prefix if runner.attends_after_prefix else (1 - PREFIX_WEIGHT) * prefix
    batch, real = list[int](), 0
    for index in by_length:
        length, lines = len(prompts[index]), len(batch) + 1
        total, padding = length + new_tokens, len(batch) * length - real
        line_tokens = max(total - uncached, 48) + state_bytes / max(token_bytes, 1)
        # A prompt that is too long for our cache would take the others with it to plain decoding.
        straddles = bool(batch) and len(prompts[batch[-1]]) + new_tokens <= runner.longest < total
        is_full = lines * line_tokens > room or padding > _STEP_TOKENS * new_tokens
        if batch and (total > runner.encoder.limit or straddles or is_full):
            yield batch
            batch, real = [], 0
        batch.append(index)
        real += length
    if batch:
        yield batch


class _Chooser:
    """Picks each token of one batch, and notes extra draws. `uniform` is [rows, steps, 1 + extra draws]."""

    def __init__(
        self, vocabulary: int, temperature: float, uniform: Tensor, report: Callable[[float], None]
    ) -> None:
        self._vocabulary, self._temperature, self._uniform = vocabulary, temperature, uniform
        self._report, self.steps = report, uniform.shape[1]
        self.draws = np.zeros((*uniform.shape[:2], uniform.shape[2] - 1), dtype=int)

    def __call__(self, logits: Tensor, rows: list[int], step: int) -> Tensor:
        self._report(len(self._uniform) - len(rows) * (1 - step / self.steps))
        if not self._temperature:
            return logits.argmax(-1)
        real = logits[:, : self._vocabulary]
        drawn = draw(real if self._temperature == 1 else real / self._temperature, self._uniform[rows, step])
        self.draws[rows, step] = drawn[:, 1:].cpu().numpy()
        return drawn[:, 0]


@torch.no_grad()
def _generate(
    runner: Runner, prompts: list[Tokens], prefix: int, chooser: _Chooser, stop: bool
) -> list[Continuation]:
    ends, steps = runner.encoder.ends if stop else (), chooser.steps
    if not steps:
        written: list[list[int]] = [[] for _ in prompts]
    elif runner.caches_prefix and runner.decodes and max(map(len, prompts)) + steps <= runner.longest:
        written = decode(
            runner, Decoder(runner, prompts, prefix, runner.inference_tokens), steps, chooser, ends
        )
    else:
        written = decode_plainly(runner, prompts, steps, chooser, ends, min(runner.encoder.ends, default=0))
    continuations = []
    for row, extra in zip(written, chooser.draws, strict=True):
        length = next((place for place, token in enumerate(row) if token in ends), len(row))
        continuations.append(Continuation(tuple(row[:length]), length < len(row), extra[:length]))
    return continuations
