"""The two terms of `adapt`'s objective: the rows' cross-entropy, and the KL on guard text."""

import torch
from torch import Tensor
from torch.nn import functional

from rasteer.measure.guard import Passage
from rasteer.measure.readout import Reading, margin
from rasteer.methods.gradients import summed_by_span
from rasteer.model.batching import Batch
from rasteer.model.runner import Runner


def row_loss(readings: list[Reading], sure: float) -> tuple[Tensor, float]:
    """One row's cross-entropy, and its least lead. A token that leads by `sure` logits is left alone."""
    answer = readings[0]
    if len(readings) > 1:
        leads = margin(readings)[None]
        losses = functional.softplus(-leads)
    else:
        leads, losses = answer.leads.amin(1), answer.log_total - answer.logits
        if answer.stop:
            leads = torch.cat([leads, answer.stop.lead[None]])
            losses = torch.cat([losses, -answer.stop.log_probability[None]])
    return (losses * (leads < sure)).sum(), float(leads.detach().min())


def passage_kls(runner: Runner, passages: list[Passage], batch: Batch, base: dict[Passage, Tensor]) -> Tensor:
    """KL(base || the model as now steered), summed by passage: [passages]. `base` holds hidden states."""
    states = runner.hidden(batch)[[slot for slots in batch.slots for slot in slots]]
    with torch.no_grad():
        target = runner.anatomy.logits(torch.cat([base[own] for own in passages]).to(states)).log_softmax(-1)
    changed = runner.anatomy.logits(states).log_softmax(-1)
    return summed_by_span(
        functional.kl_div(changed, target, reduction="none", log_target=True).sum(-1), batch
    )


def base_states(runner: Runner, passages: list[Passage]) -> dict[Passage, Tensor]:
    def work(own: list[Passage], batch: Batch) -> list[Tensor]:
        states = runner.hidden(batch).cpu()
        return [states[slots] for slots in batch.slots]

    return dict(zip(passages, runner.map(passages, Passage.spans, work, "Reading guard text"), strict=True))
