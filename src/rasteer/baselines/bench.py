"""What every row of a comparison is given, and the stages that rows share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from rasteer.baselines.ledger import Ledger
from rasteer.diagnosis.scan import diagnose_components
from rasteer.diagnosis.scores import Scores
from rasteer.measure.accuracy import score
from rasteer.measure.examples import Example, hash_examples
from rasteer.measure.guard import Guard, Passage, hash_passages
from rasteer.methods.fit import Recipe
from rasteer.model.runner import Runner
from rasteer.storage import digest

PROMOTION = 0.5


@dataclass(frozen=True)
class TimedGuard(Guard):
    """The same text as `repair` guards, charged to each row that reads it."""

    ledger: Ledger = field(kw_only=True)

    def samples(self, part: str, attempt: int = 0) -> list[Passage]:
        size = self.tokens if part == "fit" else None
        return self._staged((part, attempt, size), partial(super().samples, part, attempt))

    def neighbourhood(self, examples: Sequence[Example]) -> list[Passage]:
        return self._staged(hash_examples(examples), partial(super().neighbourhood, examples))

    def _staged(self, key: object, write: Callable[[], list[Passage]]) -> list[Passage]:
        def build() -> list[tuple]:
            return [(p.tokens, p.start, None if p.labels is None else p.labels.tolist()) for p in write()]

        return [
            Passage(tokens, start, None if labels is None else np.array(labels))
            for tokens, start, labels in self.ledger.stage("guard text", (self.seed, key), build)
        ]


@dataclass(frozen=True)
class Bench:
    """It holds no test rows, so no rival can see them."""

    guard: TimedGuard
    train: list[Example]
    dev: list[Example]
    kept_rows: list[Example]
    match: str
    max_kl: float

    @property
    def runner(self) -> Runner:
        return self.guard.runner

    @property
    def ledger(self) -> Ledger:
        return self.guard.ledger

    @property
    def seed(self) -> int:
        return self.guard.seed

    @cached_property
    def train_key(self) -> str:
        return hash_examples(self.train)

    @cached_property
    def key(self) -> str:
        """Covers all that a rival can learn from. Dev rows only choose."""
        guarded = self.seed, self.guard.tokens, hash_passages(self.guard.keep)
        return digest(self.train_key, hash_examples(self.kept_rows), guarded, self.max_kl)

    def diagnosis(self) -> Scores:
        def build() -> tuple[bytes, list[str]]:
            scores = diagnose_components(self.runner, self.train, "both", PROMOTION)
            return scores.to_bytes(), scores.groups

        data, groups = self.ledger.stage("diagnosis", self.train_key, build)
        return Scores.from_bytes(data, self.runner.shape, "both", groups)

    def failing(self) -> list[Example]:
        """The train rows that the base model gets wrong."""
        return [row for row, failed in zip(self.train, self.diagnosis().failed, strict=True) if failed]

    def recipe(self) -> Recipe:
        """`repair`'s defaults for these rows."""
        return Recipe(spread=self.diagnosis().spread.item())

    def held(self) -> list[Example]:
        """The rows from `--keep` that the base model gets right."""
        outcomes = score(self.runner, self.kept_rows)
        return [row for row, outcome in zip(self.kept_rows, outcomes, strict=True) if outcome.by_tokens]
