"""The explanation of one prompt."""

from dataclasses import dataclass
from typing import Any

from pydantic import computed_field

from rasteer.commands.shared.result import Result
from rasteer.diagnosis.records import ModelExplanation, TokenEffect
from rasteer.errors import require


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """Why the model prefers `wrong_token` or `right_token`, after `prompt` and then `prefix`.

    `before` is the base model, and `after` the patched one. Each holds `says`, `ended`, `correct`,
    `respelled` and `logit_difference` (right - wrong), and explains that difference in three ways.

    `causes`, and `head_causes` among the heads alone, have `name` and `effect`: the difference, less the
    same with that component silenced. The worst comes first. `tokens` are the prompt's, with `text`, the
    `effect` of removing each, and the `span` of tokens removed together. `parts` are direct pushes, with
    `name`, `contribution`, `promotes` and `gain`; they add up to the difference with `other_heads`,
    `other_neurons` and `remainder`.
    """

    kind = "explanation"

    model: str
    prompt: str
    answer: str
    prefix: str
    right_token: str
    wrong_token: str
    before: ModelExplanation
    after: ModelExplanation | None

    @computed_field
    @property
    def tokens(self) -> list[TokenEffect]:
        """The prompt's tokens, with their effects on the base model."""
        return self.before["tokens"]

    def to_frame(self) -> Any:
        """A pandas DataFrame of the parts."""
        sides = {"before": self.before, "after": self.after}
        rows = [{"model": name, **part} for name, side in sides.items() if side for part in side["parts"]]
        return require("pandas", "tables", "to_frame").DataFrame(rows)
