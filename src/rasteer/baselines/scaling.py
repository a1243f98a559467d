"""Rivals that put components in some order, and multiply the first k by one gain."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from rasteer.baselines.rival import NotApplicable, Rival
from rasteer.methods.candidates import Brief, Candidate
from rasteer.methods.rank import grid


@dataclass
class Scaling(Rival):
    sizes: Sequence[int]
    gains: Sequence[float]
    components: str = "heads"

    @abstractmethod
    def ordered(self, count: int) -> list[str]:
        """The names of the first `count` components."""

    @property
    def options(self) -> object:
        return sorted(self.sizes), sorted(self.gains)

    def propose(self, brief: Brief) -> list[Candidate]:
        span = self.bench.runner.shape.span(self.components)
        if span.start == span.stop:
            raise NotApplicable(f"This model has no {self.components} that can be scaled.")
        return grid(brief, self.ordered(max(self.sizes)), self.sizes, self.gains)
