"""The results that are printed, and not stored."""

from dataclasses import dataclass
from typing import Any

from rasteer.errors import require
from rasteer.results.base import Result


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """Accuracy as fractions of rows, under `match`. Intervals are Wilson's, at 95%.

    `respelled` rows give the answer's text in other tokens. `by_text` and `by_tokens` each hold
    `accuracy` and `groups` under that measure.
    """

    kind = "evaluation"

    accuracy: float
    groups: dict[str, float]
    split: str
    match: str
    rows: int
    interval: list[float]
    respelled: int
    group_rows: dict[str, int]
    group_intervals: dict[str, list[float]]
    group_respelled: dict[str, int]
    by_text: dict[str, Any]
    by_tokens: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Generation(Result):
    """`text` is the continuation alone. `valid` is the rule's verdict on it, if a rule was given."""

    kind = "generation"

    prompt: str
    text: str
    patched: bool
    stopped: bool
    valid: bool | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    """Method `rank` at each k and gain. A point has `k`, `gain`, `accuracy`, `groups` and `kl`."""

    kind = "sweep"

    model: str
    task: str
    components: str
    base: Evaluation
    points: list[dict[str, Any]]

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each point."""
        return require("pandas", "tables", "to_frame").json_normalize(self.points)
