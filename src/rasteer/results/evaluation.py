"""What `evaluate` returns."""

from dataclasses import dataclass
from typing import Any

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
