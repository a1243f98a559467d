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
class Explanation(Result):
    """Why the model prefers `wrong_token` or `right_token`, after `prompt` and then `prefix`.

    `before` is the base model, and `after` the patched one. Each holds `says`, `correct`, `respelled`
    and `logit_difference` (right - wrong), which is the sum of `other_heads`, `other_neurons`,
    `remainder` and the `contribution` of each of `parts`. A part has `name`, `contribution`,
    `promotes` and `gain`.
    """

    kind = "explanation"

    model: str
    prompt: str
    answer: str
    prefix: str
    right_token: str
    wrong_token: str
    before: dict[str, Any]
    after: dict[str, Any] | None

    def to_frame(self) -> Any:
        """A pandas DataFrame of the parts."""
        sides = {"before": self.before, "after": self.after}
        rows = [{"model": name, **part} for name, side in sides.items() if side for part in side["parts"]]
        return require("pandas", "tables", "to_frame").DataFrame(rows)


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
