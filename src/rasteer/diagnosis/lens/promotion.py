"""The vocabulary's largest lens logits, found exactly only where they can change a verdict.

A partial maximum is a lower bound. Once it rules out the promotion of every answer token, the
rest of the vocabulary cannot bring one back, and the component is dropped from the scan.
"""

import torch
from torch import Tensor

from rasteer.diagnosis.lens.logits import Lens

_NEAR_TOP = 50


def neuron_range(
    lens: Lens, directions: Tensor, answers: list[int], threshold: float
) -> tuple[Tensor, Tensor]:
    """For `directions` [neurons, hidden]: the largest logit [2, neurons] under each sign of activation, and
    whether an answer token is among the neuron's top or bottom 50 tokens [neurons], on the CPU.
    """
    answer_logits = directions @ lens.columns(answers)
    # Row 0 is for a positive activation, and row 1 for a negative one.
    best = torch.stack([answer_logits.amax(1), -answer_logits.amin(1)])
    largest, ahead = best.clone(), torch.zeros_like(best)
    is_other = torch.ones(lens.size, dtype=torch.bool, device=lens.device)
    is_other[answers] = False
    for chunk in lens.chunks:
        alive = ((best >= threshold * largest) | (ahead < _NEAR_TOP)).any(0).nonzero()[:, 0]
        others = chunk[is_other[chunk]]
        if len(alive) and len(others):
            logits = directions[alive] @ lens.columns(others)
            largest[:, alive] = largest[:, alive].maximum(torch.stack([logits.amax(1), -logits.amin(1)]))
            ahead[0, alive] += (logits > best[0, alive, None]).count_nonzero(1)
            ahead[1, alive] += (logits < -best[1, alive, None]).count_nonzero(1)
    return largest, (ahead < _NEAR_TOP).any(0).cpu()


def head_largest(lens: Lens, values: Tensor, directions: Tensor, best: Tensor, threshold: float) -> Tensor:
    """For one layer: `values` is [heads, rows, width], and `directions` is [heads, width, hidden].

    `best` [heads, rows] is the largest logit of any answer token. Returns [heads, rows].
    """
    largest = best.clone()
    for chunk in lens.chunks:
        alive = (best > 0) & (best >= threshold * largest)
        if not alive.any():
            break
        columns = lens.columns(chunk)
        for head in alive.any(1).nonzero()[:, 0].tolist():
            rows = alive[head].nonzero()[:, 0]
            # This picks the cheaper order: for many rows, it projects the chunk into the head's space.
            logits = torch.linalg.multi_dot([values[head, rows], directions[head], columns])
            largest[head, rows] = largest[head, rows].maximum(logits.amax(1))
    return largest
