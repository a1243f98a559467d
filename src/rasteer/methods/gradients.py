"""Gradients of a loss over rows or passages, a batch at a time. For `adapt`, and the trained baselines."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.model.batching import Batch, Span
from rasteer.model.runner import Runner, Steer
from rasteer.model.vocabulary import token_kls, token_losses

T = TypeVar("T")


def add_gradient(
    runner: Runner,
    weights: Sequence[Tensor],
    steer: Steer,
    items: Sequence[T],
    spans: Callable[[T], Sequence[Span]],
    losses: Callable[[list[T], Batch], Tensor],
    scale: float,
) -> Tensor:
    """Add the gradient of `scale` times the summed losses to `weights`. Returns the losses: [items].

    `steer` puts the weights into the model. It lasts through the backward pass, which may run layers again.
    """

    def differentiate(own: list[T], batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        with torch.enable_grad(), steer():
            values = losses(own, batch)
            gradients = torch.autograd.grad(scale * values.sum(), weights, materialize_grads=True)
        return values.detach().float().cpu(), gradients

    found = torch.zeros(len(items))
    for indices, (values, gradients) in runner.batches(items, spans, differentiate, "Training"):
        found[indices] = values
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
    return found


def answer_spans(example: Example) -> list[Span]:
    """The answer's own tokens, without distractors or the token after it."""
    return [Span(example.context + example.answer.tokens[:-1], len(example.context) - 1)]


def cross_entropy(runner: Runner, examples: list[Example], batch: Batch) -> Tensor:
    """Summed over each answer's tokens, for a batch of `answer_spans`: [rows]."""
    tokens = [token for example in examples for token in example.answer.tokens]
    return summed_by_span(token_losses(runner.anatomy, runner.hidden(batch)[batch.all_slots], tokens), batch)


def passage_kls(runner: Runner, passages: list[Passage], batch: Batch, base: dict[Passage, Tensor]) -> Tensor:
    """KL(base || the model as now steered), summed by passage: [passages]. `base` holds hidden states."""
    states = runner.hidden(batch)[batch.all_slots]
    return summed_by_span(
        token_kls(runner.anatomy, states, torch.cat([base[own] for own in passages])), batch
    )


def summed_by_span(by_token: Tensor, batch: Batch) -> Tensor:
    return torch.stack([own.sum() for own in by_token.split(list(map(len, batch.slots)))])
