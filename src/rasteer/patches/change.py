"""What a patch does to a model, without any record of where it came from."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Protocol

from rasteer.errors import InputError
from rasteer.model.anatomy.shape import Shape
from rasteer.patches.low_rank import LowRank
from rasteer.storage import digest

if TYPE_CHECKING:
    from rasteer.model.anatomy.sites import Site
    from rasteer.model.execution.runner import Runner, Steer


class Intervention(Protocol):
    """Any way to steer a model: a patch's `Change`, or what a baseline does."""

    @property
    def id(self) -> str: ...

    @property
    def size(self) -> int: ...

    def at_strength(self, strength: float) -> "Intervention": ...

    def steer(self, runner: "Runner") -> "Steer": ...


@dataclass(frozen=True)
class Change:
    """Each output projection's weight W becomes (W + up @ down) @ diag(gains). An empty change is false.

    If it `revises` an earlier change, its update already holds what that one's did.
    """

    gains: dict[str, float] = field(default_factory=dict)
    update: LowRank = field(default_factory=LowRank)
    revises: bool = False

    def __bool__(self) -> bool:
        return bool(self.update) or any(gain != 1 for gain in self.gains.values())

    @property
    def id(self) -> str:
        """Equal for equal changes. Exported checkpoints record it, so it must never be computed otherwise."""
        gains = {name: float(gain) for name, gain in self.gains.items() if gain != 1}
        return digest(gains, self.update.sha256) if self.update else digest(gains)

    @property
    def size(self) -> int:
        """How many numbers must be shipped."""
        return len(self.gains) + self.update.size

    def at_strength(self, strength: float, max_gain: float = math.inf) -> "Change":
        """With the update, and each gain's distance from 1, multiplied by `strength`."""
        scaled = {
            name: round(min(max(1 + strength * (gain - 1), 0), max_gain), 3)
            for name, gain in self.gains.items()
        }
        gains = {name: float(gain) for name, gain in scaled.items() if gain != 1}
        return Change(gains, self.update.at_strength(strength), self.revises)

    def then(self, other: "Change") -> "Change":
        """Both at once: gains multiply, and updates add."""
        shared = self.gains.keys() & other.gains.keys()
        both = {name: round(self.gains[name] * other.gains[name], 6) for name in shared}
        update = other.update if other.revises else self.update.plus(other.update)
        return Change(self.gains | other.gains | both, update)

    def check_fits(self, shape: Shape, sites: "Sequence[Site]") -> None:
        for name in self.gains:
            shape.position(name)
        inputs = {site.name: site.count * site.width for site in sites}
        for name, (down, up) in self.update.factors.items():
            if (len(up), down.shape[1]) != (shape.hidden, inputs.get(name)):
                raise InputError(
                    f"The model has no {name} with {down.shape[1]} inputs and {len(up)} outputs."
                )

    @contextmanager
    def applied(self, shape: Shape, sites: "Sequence[Site]") -> Iterator[None]:
        from rasteer.model.hooks.steering import scaled, to_tensors, to_vector, updated

        with scaled(sites, to_vector(shape, self.gains)), updated(sites, to_tensors(self.update.factors)):
            yield

    def steer(self, runner: "Runner") -> "Steer":
        return partial(self.applied, runner.shape, runner.anatomy.sites)
