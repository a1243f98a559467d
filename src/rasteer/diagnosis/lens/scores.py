"""Every component's scores, and their ranking. No torch, so that a saved diagnosis opens at once."""

from dataclasses import dataclass, field, fields

import numpy as np
from safetensors.numpy import load, save

from rasteer.diagnosis.records import Push, RankedComponent, SoundComponent
from rasteer.errors import InputError
from rasteer.model.anatomy.shape import Shape

METRICS = ("f1", "precision", "recall")


@dataclass(frozen=True)
class Ranking:
    """By generality, then `metric`, then mean accuracy, then position.

    `near_top_only` is the paper's filter: a neuron counts only with an answer in its top or bottom 50 tokens.
    """

    metric: str = "f1"
    accuracy_threshold: float = 0.7
    near_top_only: bool = False

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise InputError(f"metric must be one of {', '.join(METRICS)}, not {self.metric!r}.")
        if not 0 <= self.accuracy_threshold <= 1:
            raise InputError(f"accuracy_threshold must be from 0 to 1, not {self.accuracy_threshold}.")


@dataclass(frozen=True, eq=False)
class Scores:
    """The arrays run over `shape.span(components)`: heads first, then neurons. NaN means undefined."""

    shape: Shape
    components: str
    groups: list[str]
    right: np.ndarray  # [components, groups]: rows on which the right token beats every rival
    rows: np.ndarray  # [groups]
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    contribution: np.ndarray  # Mean push towards the right token on the failing rows, in logits.
    near_top: np.ndarray
    failed: np.ndarray  # [rows]: whether the model fails the row on the answer's own tokens
    gap: np.ndarray  # [1]: the failing rows' mean (right logit - wrong logit)
    # [1]: how far the rows' margins scatter within a group, in logits. Zero in a file that lacks it.
    spread: np.ndarray = field(default_factory=lambda: np.zeros(1, np.float32))
    # The test against chance. These are empty in a file that lacks them.
    sound: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    # The share of the tested rows that a component votes right, less the share by chance.
    above_chance: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    tested: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # [1]: how many rows

    @property
    def accuracy(self) -> np.ndarray:
        """[components, groups]"""
        return self.right / self.rows

    @property
    def offset(self) -> int:
        return self.shape.span(self.components).start

    def name(self, index: int) -> str:
        return self.shape.name(self.offset + index)

    def of_kind(self, kind: str) -> np.ndarray:
        """The indices of the "heads", the "neurons" or "both"."""
        span, positions = self.shape.span(kind), self.offset + np.arange(len(self.recall))
        return np.flatnonzero((span.start <= positions) & (positions < span.stop))

    def generality(self, ranking: Ranking) -> np.ndarray:
        counts = (self.accuracy >= ranking.accuracy_threshold).sum(1)
        return counts * self.near_top if ranking.near_top_only else counts

    def generality_counts(self, ranking: Ranking) -> dict[str, list[int]]:
        """For heads and for neurons, how many are accurate in 0, 1, 2 ... groups."""
        generality, length = self.generality(ranking), len(self.groups) + 1
        return {
            kind: np.bincount(generality[self.of_kind(kind)], minlength=length).tolist()
            for kind in ("heads", "neurons")
        }

    def ranked(self, kind: str, ranking: Ranking) -> np.ndarray:
        """Indices, best first."""
        indices = self.of_kind(kind)
        metric = np.nan_to_num(getattr(self, ranking.metric))
        keys = [self.accuracy.mean(1), metric, self.generality(ranking)]
        keys += [self.near_top.astype(int)] if ranking.near_top_only else []
        return indices[np.lexsort([-key[indices] for key in keys])]

    def entries(self, indices: np.ndarray, ranking: Ranking) -> list[RankedComponent]:
        accuracy, generality = self.accuracy, self.generality(ranking)
        return [
            {
                "name": self.name(index),
                "generality": int(generality[index]),
                "accuracy": dict(zip(self.groups, accuracy[index].tolist(), strict=True)),
                "precision": _number(self.precision[index]),
                "recall": _number(self.recall[index]),
                "f1": _number(self.f1[index]),
                "contribution": float(self.contribution[index]),
            }
            for index in indices.tolist()
        ]

    def pushing(self, sign: int, top: int) -> list[Push]:
        """The components that push hardest towards the right token (1) or the wrong one (-1)."""
        order = np.argsort(-sign * self.contribution, kind="stable")[: top or None]
        return [
            {"name": self.name(index), "contribution": float(self.contribution[index])}
            for index in order.tolist()
            if sign * self.contribution[index] > 0
        ]

    def sound_entries(self) -> list[SoundComponent] | None:
        """The components that beat chance, the furthest above it first. None if that was never tested."""
        if not len(self.tested):
            return None
        indices = sorted(np.flatnonzero(self.sound).tolist(), key=lambda index: -self.above_chance[index])
        return [{"name": self.name(at), "above_chance": float(self.above_chance[at])} for at in indices]

    def to_bytes(self) -> bytes:
        """A safetensors file of the arrays."""
        return save({name: np.ascontiguousarray(getattr(self, name)) for name in ARRAYS})

    @classmethod
    def from_bytes(cls, data: bytes, shape: Shape, components: str, groups: list[str]) -> "Scores":
        scores = cls(shape, components, groups, **load(data))
        span = shape.span(components)
        if scores.right.shape != (span.stop - span.start, len(groups)):
            raise ValueError("the scores belong to another diagnosis")
        return scores


ARRAYS = tuple(entry.name for entry in fields(Scores) if entry.type is np.ndarray)


def _number(value: np.floating) -> float | None:
    return None if np.isnan(value) else float(value)
