"""The explanation of one prompt."""

from dataclasses import dataclass
from typing import Any

from rasteer.errors import require
from rasteer.results.base import Result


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
