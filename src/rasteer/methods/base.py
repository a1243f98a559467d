"""The protocol of methods and baselines: from a context to candidates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rasteer.config.base import Config
from rasteer.measure.examples import Example
from rasteer.methods.context import Candidate, Context


class NotApplicable(Exception):
    """This baseline cannot be run on this task or model. The message says why."""


@dataclass(frozen=True)
class Method(ABC):
    """`options` are those of the command, of which a method takes its own."""

    # Gains only reweigh what a model can do already, so their failure says little about the task.
    only_rescales: ClassVar[bool] = False
    # Each fold of cross-validation takes minutes, so the folds stop once they have shown a repair.
    stops_early: ClassVar[bool] = False
    # Some baselines are shown as people use them, whatever their KL.
    has_budget: ClassVar[bool] = True

    context: Context
    options: Config

    @abstractmethod
    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        """Candidates, within the budget or not. `varied` asks for several, where one would do."""

    def beyond_budget(self, train: Sequence[Example]) -> list[Candidate]:
        """When there is no repair: further candidates, which show what a larger budget would buy."""
        return []
