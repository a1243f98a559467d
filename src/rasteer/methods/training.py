"""The one training loop, for `adapt` and the trained baselines. A `Plan` says what each step learns from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rasteer import workers
from rasteer.model.execution.batching import Batch, Span
from rasteer.model.execution.runner import Runner, Steer
from rasteer.progress import progress


class Loss(Protocol):
    def spans(self, item: Any, /) -> Sequence[Span]: ...

    def __call__(self, items: list[Any], states: Tensor, /) -> tuple[Tensor, Tensor]:
        """The states of the items' spans in turn [positions, hidden] -> loss and least lead, both [items]."""


class Term(NamedTuple):
    """A row or a passage, and how much its loss counts in a step."""

    loss: Loss
    item: Any
    weight: float


class Score(NamedTuple):
    """A term's loss, without its weight, and the least lead in logits of its right tokens."""

    loss: float
    lead: float


class Plan(ABC):
    """`steps` may fall while it runs. Gradients that are longer than `clip` are shortened to it."""

    steps: int
    clip: float = 1.0

    @abstractmethod
    def learning_rate_scale(self, step: int) -> float:
        """The share of the full learning rate."""

    @abstractmethod
    def terms(self, step: int) -> list[Term]: ...

    def observe(self, step: int, terms: list[Term], scores: list[Score]) -> None:  # noqa: B027
        """After the weights have moved. `scores` are from before that."""


def train(runner: Runner, plan: Plan, optimiser: torch.optim.Optimizer, steer: Steer, label: str) -> None:
    """`steer` puts the optimiser's weights into the model."""
    weights = [weight for group in optimiser.param_groups for weight in group["params"]]
    full_rates, step, done = [group["lr"] for group in optimiser.param_groups], 0, 0.0
    with progress(label, 1) as advance:
        while step < plan.steps:
            for group, rate in zip(optimiser.param_groups, full_rates, strict=True):
                group["lr"] = rate * plan.learning_rate_scale(step)
            terms = plan.terms(step)
            with runner.bf16():
                scores = _set_gradients(runner, weights, steer, terms)
            _clip(weights, plan.clip)
            optimiser.step()
            advance(share := (1 - done) / (plan.steps - step))
            plan.observe(step, terms, scores)
            step, done = step + 1, done + share
    for group, rate in zip(optimiser.param_groups, full_rates, strict=True):
        group["lr"] = rate


def _set_gradients(runner: Runner, weights: list[Tensor], steer: Steer, terms: list[Term]) -> list[Score]:
    """All kinds of term share batches, so that a step is one pass wherever it fits.

    Each process takes a share of the terms, and all get the sum of the gradients and every score.
    """

    def differentiate(batch_terms: list[Term], batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
        # The steering lasts through the backward pass, which may run layers again.
        with torch.enable_grad(), steer():
            losses, leads = _losses(batch_terms, runner.hidden(batch), batch)
            total = losses @ losses.new_tensor([term.weight for term in batch_terms])
            gradients = torch.autograd.grad(total, weights, materialize_grads=True)
        return torch.stack([losses.detach(), leads.detach()], 1), gradients

    sums, tables, order = [torch.zeros_like(weight) for weight in weights], [], []
    for indices, (table, gradients) in runner.batches(
        workers.share(terms), _spans, differentiate, "Training"
    ):
        sums = list(map(torch.add, sums, gradients))
        tables.append(table)
        order += indices
    for weight, gradient in zip(weights, sums, strict=True):
        weight.grad = workers.summed(gradient)
    scores = dict(zip(order, (row for table in tables for row in table.tolist()), strict=True))
    return workers.joined([Score(*scores[index]) for index in range(len(order))])


def _spans(term: Term) -> Sequence[Span]:
    return term.loss.spans(term.item)


def _losses(terms: list[Term], states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Both [terms]. Each loss sees only its own terms, as if the batch held no others."""
    remaining = iter(batch.slots)
    slots = [[next(remaining) for _ in _spans(term)] for term in terms]
    by_loss: dict[int, list[int]] = {}
    for index, term in enumerate(terms):
        by_loss.setdefault(id(term.loss), []).append(index)
    columns = []
    for indices in by_loss.values():
        places = [slot for index in indices for span in slots[index] for slot in span]
        items, loss = [terms[index].item for index in indices], terms[indices[0]].loss
        columns.append(loss(items, states[places]))
    order = torch.tensor(list(chain(*by_loss.values()))).argsort().to(states.device)
    losses, leads = (
        torch.cat([part.to(states.device) for part in parts])[order] for parts in zip(*columns, strict=True)
    )
    return losses, leads


def _clip(weights: list[Tensor], length: float) -> None:
    """A gradient that is not finite becomes zero. Testing for that would make the host wait for a GPU."""
    torch.nn.utils.clip_grad_norm_(weights, length)
    for weight in weights:
        assert weight.grad is not None
        weight.grad.nan_to_num_(0, 0, 0)
