"""The trainable update: two factors for each site, in whitened coordinates."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from rasteer.config.methods import AdaptConfig
from rasteer.methods.adapt.whitening import Whitener
from rasteer.model.anatomy import Site
from rasteer.model.low_rank import updated
from rasteer.patches.low_rank import Factors, LowRank, rounded


class Update:
    """Every site's update is multiplied by `radius`, so that sets both its size and that of a step.

    It starts as `start`, whose factors are trained as `old_weights`, plus `new_weights` that do nothing yet.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        whiteners: dict[str, Whitener],
        hidden: int,
        config: AdaptConfig,
        seed: int,
        radius: float,
        start: LowRank,
    ) -> None:
        self._sites, self._whiteners, self.radius = sites, whiteners, radius
        rng = torch.Generator().manual_seed(seed)
        self._new: dict[str, tuple[Tensor, Tensor]] = {}
        for site in sites:
            inputs, device = site.count * site.width, whiteners[site.name].basis.device
            rank = min(config.rank, inputs, hidden)
            down = config.initial_scale * torch.randn(rank, inputs, generator=rng)
            self._new[site.name] = down.to(device), torch.zeros(hidden, rank, device=device)
        self._old = {name: self._whitened(name, own) for name, own in start.factors.items()}
        self.new_weights, self.old_weights = (
            [factor.requires_grad_() for pair in own.values() for factor in pair]
            for own in (self._new, self._old)
        )
        self.weights = self.new_weights + self.old_weights

    @property
    def _factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        return self._new | {
            name: (torch.cat([down, self._new[name][0]]), torch.cat([up, self._new[name][1]], 1))
            for name, (down, up) in self._old.items()
        }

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
        return self._whiteners[name](down), up * self._output_scale(name)

    def _whitened(self, name: str, factors: Factors) -> tuple[Tensor, Tensor]:
        """With each pair of vectors of equal length, which is where weight decay leaves them."""
        down, up = (torch.tensor(own).to(self._new[name][0]) for own in factors)
        up = (up / self._output_scale(name)).nan_to_num(0, 0, 0)
        down, values, up = _singular(self._whiteners[name].inverse(down), up)
        return down * values.sqrt()[:, None], up * values.sqrt()

    def _output_scale(self, name: str) -> Tensor:
        return self._whiteners[name].output_scale * self.radius / len(self._sites) ** 0.5


def _singular(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The SVD of up @ down, without forming it: [rank, inputs], [rank] descending, and [hidden, rank]."""
    left, right = torch.linalg.qr(up.cpu()), torch.linalg.qr(down.T.cpu())  # Not every device has a QR.
    inner_left, values, inner_right = torch.linalg.svd(left.R @ right.R.T, full_matrices=False)
    return (inner_right @ right.Q.T).to(up.device), values.to(up.device), (left.Q @ inner_left).to(up.device)
