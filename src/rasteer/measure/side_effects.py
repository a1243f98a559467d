"""Harm that a mean KL can hide: saying the answer where it is not due, looping, and failing to stop."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TypeVar

import torch

from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.measure.guard_prompts import text_openings
from rasteer.measure.records import FreeGeneration, OverProduction, TextFigures
from rasteer.model.chat.encoding import Encoder
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.runner import Runner, Steer
from rasteer.tasks.rules.prose import loop_start

T = TypeVar("T")
_REACH = 16
_FREE_PROMPTS = 8
_FREE_TOKENS = 32


def spread_out(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def over_production(
    runner: Runner, examples: Sequence[Example], steer: Steer, rows: int = 64
) -> OverProduction | None:
    """The mean probability of any answer's first token, at places in the prompts where none is due."""
    encoder = runner.encoder
    tokens = sorted({_first_token(encoder, example) for example in examples})
    texts = tuple(encoder.pieces[token] for token in tokens)
    # In a chat's prompt the model writes nothing, so what it would predict there does no harm.
    usable = [example for example in examples if not example.answer.ends_turn]
    contexts = [example.context for example in spread_out(usable, rows) if len(example.context) > 1]
    passages = [Passage(context, max(1, len(context) - _REACH)) for context in contexts]

    def work(_: list[Passage], batch: Batch) -> list[list[list[float]]]:
        masses = []
        for steering in (nullcontext, steer):
            with steering():
                masses.append(runner.logits(batch).softmax(-1)[:, tokens].sum(-1))
        table = torch.stack(masses, 1).cpu()
        return [table[slots].tolist() for slots in batch.slots]

    by_passage = runner.map(passages, Passage.spans, work, "Measuring over-production")
    places = [
        pair
        for passage, pairs in zip(passages, by_passage, strict=True)
        for token, pair in zip(passage.tokens[passage.start :], pairs, strict=True)
        if not encoder.pieces[token].startswith(texts)
    ]
    if not places:
        return None
    before, after = torch.tensor(places).mean(0).tolist()
    return {"before": before, "after": after, "places": len(places)}


def _first_token(encoder: Encoder, example: Example) -> int:
    """Where a space is a token of its own, the one after it says more."""
    tokens = example.answer.tokens
    return next((token for token in tokens if encoder.pieces[token].strip()), tokens[0])


def free_generation(runner: Runner, examples: Sequence[Example], steer: Steer) -> FreeGeneration:
    """Repetition and stopping in greedy text, from guard openings and from raw task prompts."""
    openings = spread_out(text_openings(runner.encoder), _FREE_PROMPTS)
    prompts = openings + [e.context for e in spread_out(examples, _FREE_PROMPTS) if not e.answer.ends_turn]
    sides = []
    for steering in (nullcontext, steer):
        with steering():
            written = generate_tokens(runner, prompts, _FREE_TOKENS, label="Checking free generation")
        sides.append([(runner.encoder.decode(output.tokens), output.ended) for output in written])
    before, after = map(text_figures, sides)
    # On the task's prompts, stopping sooner may be the repair.
    plain_before, plain_after = (text_figures(side[: len(openings)])["stopped"] for side in sides)
    degraded = (
        after["repetition"] > before["repetition"] + 0.15
        or after["stopped"] < before["stopped"] - 0.2
        or plain_after > plain_before + 0.3
    )
    return {
        "prompts": len(prompts),
        "tokens": _FREE_TOKENS,
        "before": before,
        "after": after,
        "degraded": degraded,
    }


def text_figures(outputs: Sequence[tuple[str, bool]]) -> TextFigures:
    """Each output is its text, and whether it ended. Repetition is the mean share that lies in a loop."""
    looped = [1 - start / len(text) for text, _ in outputs if (start := loop_start(text)) is not None]
    return {
        "repetition": sum(looped) / len(outputs),
        "stopped": sum(ended for _, ended in outputs) / len(outputs),
    }
