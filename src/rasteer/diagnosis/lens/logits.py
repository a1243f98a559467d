"""Lens logits: what a component writes, read through the unembedding. docs/diagnosis.md defines them."""

from functools import cached_property

import torch
from torch import Tensor

from rasteer.model.anatomy.sites import Site
from rasteer.model.execution.products import fp32_product
from rasteer.model.execution.runner import Runner
from rasteer.patches.low_rank import LowRank

_FIRST_CHUNK, _LARGEST_CHUNK = 512, 4096


class Lens:
    """Folds nothing into the unembedding, so that no second copy of it is held."""

    def __init__(self, runner: Runner, device: str | None = None) -> None:
        """By default it works where the unembedding is."""
        self.size = runner.encoder.size
        self._vectors = runner.anatomy.token_vectors()[: self.size].to(device)
        parts = self._vectors.split(_LARGEST_CHUNK)
        self._mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / self.size
        self._norm = runner.anatomy.final_norm
        self._scale = runner.anatomy.logit_scale
        self.device = self._vectors.device

    @cached_property
    def chunks(self) -> list[Tensor]:
        """The vocabulary, the longest vectors first: they win most maxima, so a scan can stop early."""
        lengths = [self.columns(part).norm(dim=0) for part in torch.arange(self.size).split(_LARGEST_CHUNK)]
        return list(torch.cat(lengths).argsort(descending=True).tensor_split(_borders(self.size)))

    def columns(self, tokens: Tensor | list[int]) -> Tensor:
        """[hidden, tokens]: a write to the stream, times this, gives those tokens' lens logits."""
        vectors = (self._vectors[tokens] - self._mean) * (self._norm.scale.to(self.device) * self._scale)
        return self._norm.centre(vectors).T

    def fold(self, written: Tensor) -> Tensor:
        """Writes [..., hidden], made ready for `logits`."""
        return self._norm.linear(written.to(self.device)) * self._scale

    def logits(self, folded: Tensor, tokens: Tensor | None = None) -> Tensor:
        """[writes, hidden] -> [writes, tokens], by default over the whole vocabulary."""
        offsets = -(folded @ self._mean)[:, None]
        if tokens is None:
            return fp32_product(folded, self._vectors).add_(offsets)
        return torch.addmm(offsets, folded, self._vectors[tokens].float().T)


def _borders(size: int) -> list[int]:
    borders = [_FIRST_CHUNK]
    while borders[-1] < size:
        borders.append(borders[-1] + min(borders[-1], _LARGEST_CHUNK))
    return borders[:-1]


def directions_of(site: Site, update: LowRank | None) -> Tensor:
    """`site.directions()` of the weight that holds the update: [inputs, hidden]."""
    directions = site.directions()
    if not update or site.name not in update.factors:
        return directions
    down, up = (torch.tensor(factor).to(directions) for factor in update.factors[site.name])
    return directions + site.multiplier * down.T @ (site.norm.linear(up.T) if site.norm else up.T)


def is_promoted(logits: Tensor, largest: Tensor, threshold: float) -> Tensor:
    return (largest > 0) & (logits >= threshold * largest)
