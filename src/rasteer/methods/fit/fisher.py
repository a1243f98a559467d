"""The gains' Fisher information on guard text, damped: a quadratic model of the KL that a change costs."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rasteer import workers
from rasteer.config.guard import GUARD
from rasteer.config.methods import FitConfig
from rasteer.errors import RasteerError
from rasteer.measure.guard import Passage, hash_passages
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.generation import draw
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.steering import gain_gradients, pooling_matrix
from rasteer.storage.cache import cached_tensors

# Neighbouring positions share a column of the sketch, which is then a quarter of the size.
_WINDOW = 4
_CHUNK = 2048


class Fisher:
    """H = F + a multiple of diag(F) + a floor, where F = SS' and KL is about d'Fd/2 for gains 1 + d."""

    def __init__(self, sketches: Sequence[tuple[Tensor, float]], typical: slice, config: FitConfig) -> None:
        """Each sketch is [components, windows], with a weight. `typical` components set the floor."""
        self._sketches = sketches
        squares = sum(
            weight * torch.cat([rows.float().square().sum(1) for rows in sketch.split(_CHUNK)])
            for sketch, weight in sketches
        )
        assert isinstance(squares, Tensor)
        if not squares.isfinite().all():
            raise RasteerError("Gradients overflow in this dtype. Use --dtype bfloat16 or float32.")
        usual = squares[typical][squares[typical] > 0]
        floor = config.floor_damping * (float(usual.median()) if len(usual) else 1e-8)
        self._damping = config.diagonal_damping * squares + floor
        self.diagonal = squares + self._damping

    def block(self, chosen: Tensor) -> Tensor:
        """H among some components: [chosen] -> [chosen, chosen]."""
        block = torch.diag(self._damping[chosen])
        for sketch, weight in self._sketches:
            rows = sketch[chosen].float()
            block.addmm_(rows, rows.T, alpha=weight)
        return block

    def times(self, change: Tensor) -> Tensor:
        """Hd for a sparse d: [components] -> [components]."""
        product = self._damping * change
        for sketch, weight in self._sketches:
            windows = weight * _project(sketch, change)
            product += torch.cat([rows.float() @ windows for rows in sketch.split(_CHUNK)])
        return product

    def cost(self, change: Tensor) -> float:
        """d'Hd/2"""
        fisher = sum(weight * _project(sketch, change).square().sum() for sketch, weight in self._sketches)
        return float(fisher + self._damping @ change.square()) / 2


def _project(sketch: Tensor, change: Tensor) -> Tensor:
    moved = change.nonzero()[:, 0]
    return change[moved] @ sketch[moved].float()


def sketch(runner: Runner, passages: Sequence[Passage], seed: int) -> Tensor:
    """S for these passages: [components, windows], in bf16. It is cached, so a second task reuses it."""

    def build() -> dict[str, Tensor]:
        vectors = runner.anatomy.token_vectors()
        work = partial(_windows, runner, vectors, seed)
        batches = runner.batches(
            workers.share(passages), Passage.spans, work, "Estimating Fisher information"
        )
        parts = workers.joined([part for _, part in batches])
        return {"sketch": torch.cat(parts, dim=1).mul_(sum(map(len, passages)) ** -0.5)}

    key = runner.key, hash_passages(passages), seed
    return cached_tensors("fisher", key, build)["sketch"]


def _windows(runner: Runner, vectors: Tensor, seed: int, passages: list[Passage], batch: Batch) -> Tensor:
    """The gains' gradients under fresh labels, summed over windows of positions: [components, windows]."""
    rng = np.random.default_rng([seed, int(batch.tokens.sum())])

    def objective() -> Tensor:
        states = runner.hidden(batch)[batch.all_slots]
        labels = _labels(runner, passages, states.detach(), rng)
        # Random signs over several labels, less their mean, have the covariance of one label's
        # gradient. They vary less, and need no pass back through the unembedding.
        signs = torch.tensor(rng.choice([-1.0, 1.0], labels.shape), dtype=torch.float32)
        weights = (
            (signs - signs.mean(1, keepdim=True)) * runner.anatomy.logit_scale / (GUARD.labels - 1) ** 0.5
        )
        push = torch.einsum("pl,plh->ph", weights.to(vectors.device), vectors[labels].float())
        return (states.float() * push.to(states.device)).sum()

    # Unguarded openings can be long, so their windows are wider: the sketch grows with the guarded tokens.
    places = torch.tensor(sorted({place for path in batch.whole_paths() for place in path}))
    count = -(-min(sum(map(len, passages)), len(places)) // _WINDOW)
    cells = torch.stack([torch.arange(len(places)) * count // len(places), places])
    pooling = pooling_matrix(cells, torch.ones(len(places)), count, batch.size)
    gradients = gain_gradients(runner.anatomy.sites, torch.ones(runner.shape.size), pooling, objective)
    return gradients.bfloat16().T


def _labels(runner: Runner, passages: list[Passage], states: Tensor, rng: np.random.Generator) -> Tensor:
    """[guarded tokens, GUARD.labels]"""
    known = [passage.labels for passage in passages if passage.labels is not None]
    if len(known) == len(passages):
        return torch.tensor(np.concatenate(known))
    uniform = torch.tensor(rng.random((len(states), GUARD.labels)))
    pairs = zip(states.split(128), uniform.split(128), strict=True)
    return torch.cat([draw(runner.anatomy.logits(state), numbers) for state, numbers in pairs])
