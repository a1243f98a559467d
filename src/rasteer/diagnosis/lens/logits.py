"""Lens logits: what a component writes, read through the unembedding. docs/diagnosis.md defines them."""

from functools import cached_property

import torch
from torch import Tensor

from rasteer.model.anatomy.sites import Site
from rasteer.model.execution.products import fp32_product
from rasteer.model.execution.runner import Runner
from rasteer.patches.low_rank import LowRank

# So many tokens are read at once. A GPU is kept busier by more, since the host waits for it after each chunk.
_CHUNK, _GPU_CHUNK = 1024, 4096


class Lens:
    """Folds nothing into the unembedding, so that no second copy of it is held."""

    def __init__(self, runner: Runner, device: str | None = None) -> None:
        """By default it works where the unembedding is."""
        self.size = runner.encoder.size
        self._vectors = runner.anatomy.token_vectors()[: self.size].to(device)
        parts = self._vectors.split(_CHUNK)
        self._mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / self.size
        self._norm = runner.anatomy.final_norm
        self._scale = runner.anatomy.logit_scale
        self.device = self._vectors.device

    @cached_property
    def chunks(self) -> list[Tensor]:
        """The vocabulary, the longest vectors first: they win most maxima, so a scan can stop early."""
        lengths = [self.columns(part).norm(dim=0) for part in torch.arange(self.size).split(_CHUNK)]
        order = torch.cat(lengths).argsort(descending=True)
        return list(order.split(_CHUNK if self.device.type == "cpu" else _GPU_CHUNK))

    def columns(self, tokens: Tensor | list[int]) -> Tensor:
        """[hidden, tokens]: a write to the stream, times this, gives those tokens' lens logits."""
        rows = self._vectors.index_select(0, torch.as_tensor(tokens, dtype=torch.long, device=self.device))
        vectors = (rows - self._mean).mul_(self._norm.scale.to(self.device) * self._scale)
        return self._norm.centre(vectors).T

    def normed(self, writes: Tensor) -> Tensor:
        """Writes [..., hidden], as the unembedding receives them."""
        return self._norm.linear(writes.to(self.device)) * self._scale

    def logits(self, writes: Tensor) -> Tensor:
        """[writes, hidden] -> [writes, vocabulary]"""
        normed = self.normed(writes)
        return fp32_product(normed, self._vectors) - (normed @ self._mean)[:, None]


def directions_of(site: Site, update: LowRank | None) -> Tensor:
    """`site.directions()` of the weight that holds the update: [inputs, hidden]."""
    directions = site.directions()
    if not update or site.name not in update.factors:
        return directions
    down, up = (torch.tensor(factor).to(directions) for factor in update.factors[site.name])
    return directions + site.multiplier * down.T @ (site.norm.linear(up.T) if site.norm else up.T)


def is_promoted(logits: Tensor, largest: Tensor, threshold: float) -> Tensor:
    return (largest > 0) & (logits >= threshold * largest)
