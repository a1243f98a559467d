"""What `evaluate` returns."""

from dataclasses import dataclass, field
from typing import Any

from rasteer.results.base import Result


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """Accuracy as fractions of rows, under `match`. Intervals are Wilson's, at 95%.

    `respelled` rows give the answer's text in other tokens. `by_text` and `by_tokens` each hold
    `accuracy` and `groups` under that measure.

    For a model behind a `server`, `rows` counts those with a reply. The `failed` ones are in no share,
    and `failures` counts them by cause. A server gives no tokens, so the accuracy by tokens is None.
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
    server: str | None = None
    served_model: str | None = None
    failed: int = 0
    group_failed: dict[str, int] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)
