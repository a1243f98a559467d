"""Several tool calls in one turn. None can use another's result, so their order is free."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from rasteer.scoring.base import Scorer, TokenCount
from rasteer.tasks import Message


class Written(NamedTuple):
    """An answer as the model would write it, and its scorer."""

    text: str
    scorer: Scorer


@dataclass(frozen=True)
class AnyOrder:
    """`listed` is `write(answer)`. Only the template knows what joins calls, so it writes each order."""

    answer: Message
    listed: Written
    write: Callable[[Message], Written] = field(repr=False, compare=False)

    @property
    def whole(self) -> bool:
        return self.listed.scorer.whole

    def judge(self, text: str, ended: bool) -> bool | None:
        if not ended:
            return self.listed.scorer.judge(text, False) or None
        reply = self.label(text)
        # Every order has the same characters, which rules out most replies at no cost.
        if Counter(self.label(self.listed.text)) - Counter(reply):
            return False
        return self._closest_to(reply).scorer.judge(text, True)

    def room(self, tokens_in: TokenCount) -> int:
        return self.listed.scorer.room(tokens_in)

    def label(self, text: str) -> str:
        return self.listed.scorer.label(text)

    def _closest_to(self, reply: str) -> Written:
        """Each place gets the call that agrees with the reply for longest: n² trials, and not n!."""
        calls = self.answer["tool_calls"]

        def agreement(order: list[Message]) -> int:
            written = self.label(self.write(self.answer | {"tool_calls": order}).text)
            return sum(takewhile(bool, map(eq, written, reply)))

        for place in range(len(calls) - 1):
            done, rest = calls[:place], calls[place:]
            orders = ([*done, call, *rest[:at], *rest[at + 1 :]] for at, call in enumerate(rest))
            calls = max(orders, key=agreement)
        return self.write(self.answer | {"tool_calls": calls})
