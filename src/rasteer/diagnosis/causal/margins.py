"""Each row's margin, as the model is now steered, and its gradient with respect to the gains."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from rasteer.diagnosis.lens.decisions import mistake
from rasteer.measure.examples import Example
from rasteer.measure.readout import margin, read
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.steering import gain_gradients, pooling_matrix


def sample(examples: Sequence[Example], count: int, seed: int = 0) -> list[Example]:
    """At most `count` rows in a random order. Even steps would fall in with a file's pattern of labels."""
    return [examples[at] for at in np.random.default_rng(seed).permutation(len(examples))[:count].tolist()]


def passes(runner: Runner, examples: Sequence[Example], label: str) -> np.ndarray:
    """[rows]: whether the model gets each right, on the answer's own tokens."""

    def work(rows: list[Example], batch: Batch) -> list[bool]:
        return [mistake(readings) is None for readings in read(runner, rows, batch)]

    with runner.reusing_prefix():
        return np.array(runner.map(examples, Example.spans, work, label), dtype=bool)


def linearise(
    runner: Runner, examples: Sequence[Example], gains: Tensor, label: str
) -> tuple[Tensor, Tensor]:
    """Margins [rows] at `gains` [components], and their Jacobian [rows, components], in one backward pass."""
    pairs = runner.map(
        examples, Example.spans, partial(_linearise, runner, gains), label, needs_gradients=True
    )
    return torch.tensor([value for value, _ in pairs]), torch.stack([slope for _, slope in pairs])


def _linearise(
    runner: Runner, gains: Tensor, examples: list[Example], batch: Batch
) -> list[tuple[float, Tensor]]:
    margins: list[Tensor] = []

    def objective() -> Tensor:
        margins.extend(map(margin, read(runner, examples, batch)))
        return torch.stack(margins).sum()

    jacobian = gain_gradients(runner.anatomy.sites, gains, _pooling(examples, batch), objective)
    return [(float(value.detach()), slope.clone()) for value, slope in zip(margins, jacobian, strict=True)]


def _pooling(examples: list[Example], batch: Batch) -> Tensor:
    """Sparse [rows, places]. Rows that share a prefix split its gradient evenly, so their sum is exact."""
    paths = iter(batch.whole_paths())
    owned = [sorted({place for path in islice(paths, len(e.options)) for place in path}) for e in examples]
    sharers = Counter(place for places in owned for place in places)
    cells = [(row, place) for row, places in enumerate(owned) for place in places]
    values = torch.tensor([1 / sharers[place] for _, place in cells])
    return pooling_matrix(torch.tensor(cells).T, values, len(examples), batch.size)
