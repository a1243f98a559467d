"""Which few parts of a patch carry its repair: shortlisted by gradients, then undone in real passes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rasteer import workers
from rasteer.diagnosis.causal.margins import passes, sample
from rasteer.diagnosis.records import Ablation, PatchParts
from rasteer.measure.examples import Example
from rasteer.measure.readout import margin, read
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.steering import scaled, to_tensors, to_vector, updated
from rasteer.patches.change import Change
from rasteer.patches.low_rank import LowRank

_ROWS = 32
_MOST_PARTS = 20
_UNDOINGS = 3
_LABEL = "Undoing parts of the patch"


def find_patch_parts(
    runner: Runner, examples: Sequence[Example], change: Change, seed: int = 0
) -> PatchParts:
    """A part is one gain, or the update of one projection. Rows count as right by their own tokens.

    On at most 32 of `examples`, this takes up to six forward passes and one backward pass.
    """
    rows = sample(examples, _ROWS, seed)

    def right(variant: Change) -> int:
        with variant.steer(runner)():
            return int(passes(runner, rows, _LABEL).sum())

    total = sum(gain != 1 for gain in change.gains.values()) + len(change.update.factors)
    before, after = right(Change()), right(change)
    if after <= before:
        return PatchParts(total, len(rows), before, after, [], [], None)
    estimates = _estimates(runner, rows, change)
    parts = sorted(estimates, key=lambda name: -estimates[name])[:_MOST_PARTS]
    # The search starts at the parts that the gradients credit with half of the repair.
    running = torch.tensor([estimates[name] for name in parts]).cumsum(0)
    first = min(len(parts), 1 + int((running < sum(estimates.values()) / 2).cumprod(0).sum()))
    halfway = (before + after) / 2
    measured = _search(lambda count: right(without(change, parts[:count])), halfway, first, len(parts))
    carrying = min((count for count, left in measured.items() if left <= halfway), default=None)
    undoings = [Ablation(*pair) for pair in sorted(measured.items())]
    return PatchParts(total, len(rows), before, after, parts[: max(measured)], undoings, carrying)


def without(change: Change, parts: Sequence[str]) -> Change:
    factors = {name: pair for name, pair in change.update.factors.items() if name not in parts}
    return Change({name: gain for name, gain in change.gains.items() if name not in parts}, LowRank(factors))


def _search(right_without: Callable[[int], int], halfway: float, first: int, most: int) -> dict[int, int]:
    """Rows right by the number of parts undone. It doubles until enough rows are lost, and then bisects."""
    measured: dict[int, int] = {}
    count, too_few, enough = first, 0, None
    while len(measured) < _UNDOINGS and count and count not in measured:
        measured[count] = right_without(count)
        too_few, enough = (too_few, count) if measured[count] <= halfway else (count, enough)
        count = min(2 * count, most) if enough is None else (too_few + enough) // 2
    return measured


def _estimates(runner: Runner, examples: list[Example], change: Change) -> dict[str, float]:
    """Each part's share in the margins' rise: integrated gradients with one step, at half strength."""
    gains = [name for name, gain in change.gains.items() if gain != 1]
    places, sites = [runner.shape.position(name) for name in gains], runner.anatomy.sites
    moves = to_vector(runner.shape, change.gains)[places] - 1
    factors = to_tensors(change.update.factors)

    def gradient(rows: list[Example], batch: Batch) -> Tensor:
        with torch.enable_grad():
            strengths = torch.full((len(gains) + len(factors),), 0.5, requires_grad=True)
            vector = torch.ones(runner.shape.size)
            vector[places] = 1 + strengths[: len(gains)] * moves
            pairs = zip(factors.items(), strengths[len(gains) :], strict=True)
            weakened = {name: (down, strength * up) for (name, (down, up)), strength in pairs}
            with scaled(sites, vector), updated(sites, weakened):
                margins = torch.stack([margin(row) for row in read(runner, rows, batch)])
                return torch.autograd.grad(margins.sum(), strengths)[0]

    total = torch.zeros(len(gains) + len(factors))
    for _, slopes in runner.batches(workers.share(examples), Example.spans, gradient, _LABEL):
        total += slopes.nan_to_num(0, 0, 0)
    return dict(zip([*gains, *factors], workers.summed(total).tolist(), strict=True))
