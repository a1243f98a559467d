"""What a row of the comparison must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rasteer.baselines.bench import Bench
from rasteer.measure.accuracy import Outcome, score
from rasteer.measure.examples import Example
from rasteer.methods.candidates import Brief, Candidate
from rasteer.model.runner import Steer

# One candidate of a rival, as a few named numbers. It travels in the candidate's `gains`.
Setting = dict[str, float]


class NotApplicable(Exception):
    """This row cannot be run on this task or model. The message says why."""


@dataclass
class Rival(ABC):
    """As it stands, a setting is a set of gains. A rival of another kind overrides what that implies."""

    # Without a change to the model, there is no KL or over-production to measure.
    changes_model: ClassVar[bool] = True
    bench: Bench

    @abstractmethod
    def propose(self, brief: Brief) -> list[Candidate]:
        """Settings to choose among on dev rows, each with its KL measured or estimated."""

    @property
    def options(self) -> object:
        """Whatever the proposals depend on, besides the bench."""
        return None

    def identity(self, setting: Setting) -> object:
        """Equal for settings that make the same model, so that rows can share measurements."""
        return setting

    def steer(self, setting: Setting) -> Steer:
        return self.bench.runner.steer(setting)

    def size(self, setting: Setting) -> int:
        """How many numbers must be shipped."""
        return len(setting)

    def score(self, setting: Setting, examples: Sequence[Example]) -> list[Outcome]:
        with self.steer(setting)():
            return score(self.bench.runner, examples)
