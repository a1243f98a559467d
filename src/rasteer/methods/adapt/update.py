"""The trainable update: two factors for each site, in whitened coordinates."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from rasteer.config.methods import AdaptConfig
from rasteer.methods.adapt.whitening import Whitener
from rasteer.model.anatomy import Site
from rasteer.model.low_rank import updated
from rasteer.patches.low_rank import LowRank, rounded


class Update:
    """Every site's update is multiplied by `radius`, so that sets both its size and that of a step."""

    def __init__(
        self,
        sites: Sequence[Site],
        whiteners: dict[str, Whitener],
        hidden: int,
        config: AdaptConfig,
        seed: int,
    ) -> None:
        self._sites, self._whiteners, self.radius = sites, whiteners, 1.0
        rng = torch.Generator().manual_seed(seed)
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        for site in sites:
            inputs, device = site.count * site.width, whiteners[site.name].basis.device
            rank = min(config.rank, inputs, hidden)
            down = config.initial_scale * torch.randn(rank, inputs, generator=rng)
            up = torch.zeros(hidden, rank)
            self._factors[site.name] = down.to(device).requires_grad_(), up.to(device).requires_grad_()
        self.weights = [factor for pair in self._factors.values() for factor in pair]

    def applied(self) -> AbstractContextManager[None]:
        return updated(
            self._sites, {name: self._unwhitened(name, *own) for name, own in self._factors.items()}
        )

    @torch.no_grad()
    def predicted_kl(self) -> float:
        """By the Fisher matrix, which ignores how sites and positions act together. Calibrate it."""
        squares = (
            ((down @ down.T) * (up.T @ up)).sum() / (len(up) * down.shape[1])
            for down, up in self._factors.values()
        )
        return self.radius**2 * sum(map(float, squares)) / len(self._sites) / 2

    @torch.no_grad()
    def pruned(self, share: float) -> LowRank:
        """Without the singular directions that do least for their size, up to this share of the KL."""
        parts = {name: _singular(*own) for name, own in self._factors.items()}
        kls = {
            name: values.square() / (len(up) * down.shape[1]) for name, (down, values, up) in parts.items()
        }
        sizes = {name: len(up) + down.shape[1] for name, (down, _, up) in parts.items()}
        order = sorted(
            (float(kl) / sizes[name], name, index) for name in kls for index, kl in enumerate(kls[name])
        )
        room, ranks = (
            share * sum(float(own.sum()) for own in kls.values()),
            {name: len(own) for name, own in kls.items()},
        )
        for density, name, _ in order:
            room -= density * sizes[name]
            if room < 0:
                break
            ranks[name] -= 1
        factors = {
            name: self._unwhitened(name, down[: ranks[name]], (up * values)[:, : ranks[name]])
            for name, (down, values, up) in parts.items()
            if ranks[name]
        }
        return LowRank(
            {name: rounded(*(own.cpu().numpy() for own in pair)) for name, pair in factors.items()}
        )

    def _unwhitened(self, name: str, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        whitener = self._whiteners[name]
        return whitener(down), up * (whitener.output_scale * self.radius / len(self._sites) ** 0.5)


def _singular(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The SVD of up @ down, without forming it: [rank, inputs], [rank] descending, and [hidden, rank]."""
    left, right = torch.linalg.qr(up.cpu()), torch.linalg.qr(down.T.cpu())  # Not every device has a QR.
    inner_left, values, inner_right = torch.linalg.svd(left.R @ right.R.T)
    return (inner_right @ right.Q.T).to(up.device), values.to(up.device), (left.Q @ inner_left).to(up.device)
