"""Harm that a mean KL can hide: saying the answer where it is not due, looping, and failing to stop."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch

from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, starts
from rasteer.model.batching import Batch
from rasteer.model.encoding import Encoder, Tokens
from rasteer.model.generation import generate_tokens
from rasteer.model.runner import Runner, Steer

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
) -> dict[str, Any] | None:
    """The mean probability of any answer's first token, at places in the prompts where none is due."""
    encoder = runner.encoder
    tokens = sorted({_first_token(encoder, example) for example in examples})
    texts = tuple(encoder.pieces[token] for token in tokens)
    contexts = [example.context for example in spread_out(examples, rows) if len(example.context) > 1]
    passages = [Passage(context, max(1, len(context) - _REACH)) for context in contexts]

    def work(own: list[Passage], batch: Batch) -> list[list[list[float]]]:
        masses = []
        for steering in (nullcontext, steer):
            with steering():
                masses.append(runner.logits(batch).softmax(-1)[:, tokens].sum(-1))
        table = torch.stack(masses, 1).cpu()
        return [table[slots].tolist() for slots in batch.slots]

    found = runner.map(passages, Passage.spans, work, "Measuring over-production")
    places = [
        pair
        for passage, pairs in zip(passages, found, strict=True)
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


def free_generation(runner: Runner, examples: Sequence[Example], steer: Steer) -> dict[str, Any]:
    """Repetition and stopping in greedy text, from guard openings and from the task's prompts."""
    prompts = spread_out(starts(runner.encoder), _FREE_PROMPTS)
    prompts += [example.context for example in spread_out(examples, _FREE_PROMPTS)]
    figures: dict[str, Any] = {"prompts": len(prompts), "tokens": _FREE_TOKENS}
    for name, steering in (("before", nullcontext), ("after", steer)):
        with steering():
            found = generate_tokens(runner, prompts, _FREE_TOKENS, label="Checking free generation")
        figures[name] = {
            "repetition": sum(_repetition(one.tokens) for one in found) / len(found),
            "stopped": sum(one.ended for one in found) / len(found),
        }
    before, after = figures["before"], figures["after"]
    worse = after["repetition"] > before["repetition"] + 0.15 or after["stopped"] < before["stopped"] - 0.2
    return figures | {"degraded": worse}


def _repetition(tokens: Tokens) -> float:
    """The share of three-token runs that occurred earlier."""
    runs = [tokens[place : place + 3] for place in range(len(tokens) - 2)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
