"""A row's term in `adapt`'s objective."""

import torch
from torch import Tensor
from torch.nn import functional

from rasteer.measure.readout import Reading, margin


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
