"""Any reply that ends, and passes a rule."""

from dataclasses import dataclass, field

from rasteer.config.shared import REPLY_TOKENS
from rasteer.model.chat.thoughts import without_empty_thought
from rasteer.scoring.base import TokenCount
from rasteer.tasks import Row, Rule, load_rule
from rasteer.tasks.rules.base import Parse, RuleError, RuleTimeoutError, all_of


@dataclass(frozen=True)
class ByRule:
    """A chat reply is judged whole, with any start that the prompt gave it.

    A base model runs on, so a raw continuation also counts as ended where the rule clips it.
    """

    rule: Rule
    row: Row = field(repr=False)
    max_new_tokens: int
    whole = True

    def judge(self, text: str, ended: bool) -> bool | None:
        if not ended and self.clipped(text) == text:
            return None
        return self.passes(text)

    def room(self, tokens_in: TokenCount) -> int:
        return self.max_new_tokens

    def label(self, text: str) -> str:
        return text

    def clipped(self, text: str) -> str:
        return text if self.row.prompt.messages else self.rule.clip(self.row.prompt.text, text)

    def passes(self, text: str) -> bool:
        prompt = self.row.prompt
        if not prompt.messages:
            return self.rule.passes(prompt.text, self.clipped(text))
        # A leading space or an empty thought is the template's doing.
        return self.rule.passes("", without_empty_thought(prompt.opening + text).lstrip(" "))

    def accepts(self, text: str) -> bool:
        """As `passes`, for a text that rasteer made. The rule need not expect it, so to raise is to fail."""
        try:
            return self.passes(text)
        except RuleTimeoutError:
            raise
        except RuleError:
            return False


def by_rule(
    row: Row, rule: Rule | None, max_new_tokens: int | None, parse: Parse | None = None
) -> ByRule | None:
    """Under `rule` and the row's own rules. None if there are neither."""
    rules = [*([rule] if rule else ()), *(load_rule(spec, trusted=False) for spec in row.rules)]
    return ByRule(all_of(rules).for_row(row, parse), row, max_new_tokens or REPLY_TOKENS) if rules else None
