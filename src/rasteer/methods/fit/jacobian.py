"""Each row's margin, and its gradient with respect to the gains."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from rasteer.measure.examples import Example
from rasteer.measure.readout import margin, read
from rasteer.model.batching import Batch
from rasteer.model.gains import gain_gradients
from rasteer.model.runner import Runner


def linearise(runner: Runner, examples: Sequence[Example], gains: Tensor) -> tuple[Tensor, Tensor]:
    """Margins [rows] at `gains` [components], and their Jacobian [rows, components], in one backward pass."""
    found = runner.map(examples, Example.spans, partial(_linearise, runner, gains), "Fitting")
    return torch.tensor([value for value, _ in found]), torch.stack([slope for _, slope in found])


def _linearise(
    runner: Runner, gains: Tensor, examples: list[Example], batch: Batch
) -> list[tuple[float, Tensor]]:
    margins: list[Tensor] = []

    def objective() -> Tensor:
        margins.extend(map(margin, read(runner.encoder, examples, batch, runner.logits(batch))))
        return torch.stack(margins).sum()

    jacobian = gain_gradients(runner.anatomy.sites, gains, _pooling(examples, batch), objective)
    return [(float(value.detach()), slope.clone()) for value, slope in zip(margins, jacobian, strict=True)]


def _pooling(examples: list[Example], batch: Batch) -> Tensor:
    """Sparse [rows, places]. Rows that share a prefix split its gradient evenly, so their sum is exact."""
    paths = iter(batch.paths)
    owned = [sorted({place for path in islice(paths, len(e.options)) for place in path}) for e in examples]
    sharers = Counter(place for places in owned for place in places)
    cells = [(row, place) for row, places in enumerate(owned) for place in places]
    values = torch.tensor([1 / sharers[place] for _, place in cells])
    size = len(examples), batch.tokens.numel()
    return torch.sparse_coo_tensor(torch.tensor(cells).T, values, size, check_invariants=False)
