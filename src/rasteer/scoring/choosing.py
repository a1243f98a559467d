"""From `--match` to a row's scorer, which accepts any of its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rasteer.errors import InputError
from rasteer.scoring.base import Scorer, TokenCount
from rasteer.scoring.exact import Exact
from rasteer.scoring.json_values import by_value, holds_json
from rasteer.tasks import Row


class Measure(NamedTuple):
    """`scorer` takes an answer's text, and whether the reply must end after it.

    Only a `whole` match makes a chat reply end.
    """

    scorer: Callable[[str, bool], Scorer]
    whole: bool = True


MATCHES = {
    "text": Measure(Exact),
    "tokens": Measure(Exact),
    "prefix": Measure(Exact, whole=False),
    "json": Measure(by_value),
}


def counts_tokens(match: str) -> bool:
    """Whether the tokenizer's own spelling is demanded too."""
    return match == "tokens"


def check_match(match: str, rows: Sequence[Row]) -> None:
    """A tool call is compared by value under every match."""
    if match == "json" and all(isinstance(row.answer, str) and not holds_json(row.answer) for row in rows):
        raise InputError(f"--match json needs answers that hold JSON, and none does: see {rows[0].where}.")


@dataclass(frozen=True)
class AnyOf:
    scorers: tuple[Scorer, ...]

    @property
    def whole(self) -> bool:
        return all(scorer.whole for scorer in self.scorers)

    def judge(self, text: str, ended: bool) -> bool | None:
        verdicts = {scorer.judge(text, ended) for scorer in self.scorers}
        return True if True in verdicts else None if None in verdicts else False

    def room(self, tokens_in: TokenCount) -> int:
        return max(scorer.room(tokens_in) for scorer in self.scorers)

    def label(self, text: str) -> str:
        return self.scorers[0].label(text)


def any_of(*scorers: Scorer) -> Scorer:
    return scorers[0] if len(scorers) == 1 else AnyOf(scorers)
