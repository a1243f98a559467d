"""The vocabulary's largest lens logits, found exactly only where they can change a verdict.

A partial maximum is a lower bound. Once it rules out the promotion of every answer token, the
rest of the vocabulary cannot bring one back, and the component is dropped from the scan.
"""

import torch
from torch import Tensor

from rasteer.diagnosis.lens.logits import Lens

_LIKELY_WINNERS = 32
# This many rows of logits fit in the CPU's cache until their maximum is taken.
_ROWS = 256
NEAR_TOP = 50


def neuron_range(
    lens: Lens, directions: Tensor, answers: list[int], threshold: float
) -> tuple[Tensor, Tensor]:
    """For `directions` [neurons, hidden]: the largest logit [2, neurons] under each sign of activation, and
    whether an answer token is among the neuron's top or bottom 50 tokens [neurons], on the CPU.
    """
    folded = lens.fold(directions)
    answer_logits = lens.logits(folded, torch.tensor(answers))
    # Row 0 is for a positive activation, and row 1 for a negative one.
    best = torch.stack([answer_logits.amax(1), -answer_logits.amin(1)])
    largest, ahead = best.clone(), torch.zeros_like(best)
    is_other = torch.ones(lens.size, dtype=torch.bool, device=lens.device)
    is_other[answers] = False
    for chunk in lens.chunks:
        alive = ((best >= threshold * largest) | (ahead < NEAR_TOP)).any(0).nonzero()[:, 0]
        others = chunk[is_other[chunk]]
        if len(alive) and len(others):
            logits = lens.logits(folded[alive], others)
            largest[:, alive] = largest[:, alive].maximum(torch.stack([logits.amax(1), -logits.amin(1)]))
            ahead[0, alive] += (logits > best[0, alive, None]).count_nonzero(1)
            ahead[1, alive] += (logits < -best[1, alive, None]).count_nonzero(1)
    return largest, (ahead < NEAR_TOP).any(0).cpu()


def head_largest(lens: Lens, values: Tensor, directions: Tensor, best: Tensor, threshold: float) -> Tensor:
    """For one layer: `values` is [heads, rows, width], and `directions` is [heads, width, hidden].

    `best` [heads, rows] is the largest logit of any answer token. Returns [heads, rows].
    """
    folded = lens.fold(directions)
    # A head writes much the same on every row of a task, so its mean names the likely winners.
    typical = lens.logits(torch.einsum("hw,hwd->hd", values.mean(1), folded))
    winners = typical.topk(min(_LIKELY_WINNERS, lens.size)).indices
    largest = best.clone()
    for chunk in (winners.unique(), *lens.chunks):
        alive = (best > 0) & (best >= threshold * largest)
        if not alive.any():
            break
        # For a head with more rows left than its width, it is cheaper to project the chunk into its space.
        counts = alive.sum(1)
        crowded, sparse = counts >= folded.shape[1], (counts > 0) & (counts < folded.shape[1])
        heads, rows = (alive & sparse[:, None]).nonzero().T
        written = [values[head, alive[head]] @ folded[head] for head in sparse.nonzero()[:, 0].tolist()]
        logits = lens.logits(torch.cat([*written, folded[crowded].flatten(0, 1)]), chunk)
        largest[heads, rows] = largest[heads, rows].maximum(logits[: len(rows)].amax(1))
        readers = logits[len(rows) :].view(-1, folded.shape[1], len(chunk))
        for head, reader in zip(crowded.nonzero()[:, 0].tolist(), readers, strict=True):
            maxima = torch.cat([(part @ reader).amax(1) for part in values[head, alive[head]].split(_ROWS)])
            largest[head, alive[head]] = largest[head, alive[head]].maximum(maxima)
    return largest
