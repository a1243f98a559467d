"""A low-rank update of some output projections, and its tensor file."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from rasteer.errors import InputError
from rasteer.model.anatomy.shape import is_site_name


class Factors(NamedTuple):
    """The weight [hidden, inputs] gains up @ down. These are LoRA's B and A."""

    down: np.ndarray  # [rank, inputs]
    up: np.ndarray  # [hidden, rank]

    @property
    def rank(self) -> int:
        return len(self.down)


def rounded(down: np.ndarray, up: np.ndarray) -> Factors:
    """As a patch file holds them, so that what is measured is what is shipped.

    Each pair of vectors first gets equal lengths, which keeps both within the range of fp16.
    """
    lengths = np.linalg.norm(down, axis=1), np.linalg.norm(up, axis=0)
    scale = np.sqrt(np.maximum(lengths[1], 1e-30) / np.maximum(lengths[0], 1e-30))
    return Factors((down * scale[:, None]).astype(np.float16), (up / scale).astype(np.float16))


@dataclass(frozen=True, eq=False)
class LowRank:
    """Factors by site, such as L3.attention or L3.mlp. Without any, it changes nothing and is false."""

    factors: dict[str, Factors] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.factors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LowRank) and self.sha256 == other.sha256

    @cached_property
    def sha256(self) -> str:
        state = hashlib.sha256()
        for name, tensor in sorted(self._tensors().items()):
            state.update(f"{name}{tensor.shape}{tensor.dtype}".encode() + tensor.tobytes())
        return state.hexdigest()

    @property
    def ranks(self) -> dict[str, int]:
        return {site: factors.rank for site, factors in self.factors.items()}

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return sum(down.size + up.size for down, up in self.factors.values())

    def at_strength(self, strength: float) -> "LowRank":
        scaled = {
            site: rounded(down.astype(np.float32), strength * up.astype(np.float32))
            for site, (down, up) in self.factors.items()
        }
        return LowRank(scaled)

    def plus(self, other: "LowRank") -> "LowRank":
        """The sum of two updates, whose ranks add up."""
        factors = self.factors | other.factors
        for site in self.factors.keys() & other.factors.keys():
            first, second = self.factors[site], other.factors[site]
            factors[site] = Factors(np.vstack([first.down, second.down]), np.hstack([first.up, second.up]))
        return LowRank(factors)

    def _tensors(self) -> dict[str, np.ndarray]:
        return {
            f"{site}.{part}": np.ascontiguousarray(tensor)
            for site, factors in self.factors.items()
            for part, tensor in factors._asdict().items()
        }

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        return save(self._tensors())

    @classmethod
    def from_bytes(cls, data: bytes, where: str) -> "LowRank":
        try:
            tensors = load(data)
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{where} is damaged, or holds no fp16 or fp32 tensors ({error}).") from error
        named = {name.rpartition(".")[0] for name in tensors}
        sites = sorted(named, key=lambda site: (len(site.partition(".")[0]), site))
        return cls({site: _checked(site, tensors, where) for site in sites})


def _checked(site: str, tensors: dict[str, np.ndarray], where: str) -> Factors:
    down, up = (tensors.get(f"{site}.{part}") for part in Factors._fields)
    if not is_site_name(site) or down is None or up is None:
        raise InputError(f"{where}: {site!r} is not a pair of tensors like L3.mlp.down and L3.mlp.up.")
    if down.ndim != 2 or up.ndim != 2 or len(down) != up.shape[1] or not len(down):
        raise InputError(f"{where}: {site} needs down [rank, inputs] and up [hidden, rank].")
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise InputError(f"{where}: {site} holds values that are not finite.")
    return Factors(down, up)
