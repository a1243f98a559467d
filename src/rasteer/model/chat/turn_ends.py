"""Finds the tokens with which a chat template ends a reply, and a tool call."""

import os
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from rasteer.model.chat.template import CALL, MARK, QUESTION, TOOL, ChatTemplate
from rasteer.tasks import Message

_REPLY: Message = {"role": "assistant", "content": MARK}
_RESULT: Message = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": "Found"}


class TurnEnds(NamedTuple):
    reply: int | None
    call: int | None


@dataclass(frozen=True)
class EndFinder:
    """`added` holds the tokens that markup is made of, by their text.

    Of them, `special` are those that the tokenizer calls so, and `stops` those that the model's config
    stops at. Many configs leave out the template's end of turn, and some list only that.
    """

    template: ChatTemplate
    added: Mapping[str, int]
    special: Set[int]
    stops: Set[int]

    def find(self, eos: int | None) -> TurnEnds:
        reply = _first([*self._reply_ends(), eos])
        return TurnEnds(reply, _first([*self._call_ends(reply), reply]))

    def _reply_ends(self) -> list[int]:
        """Candidates, best first."""
        last, followed = self._after(_REPLY), self._after(_REPLY, QUESTION)
        # A token that follows only the last turn ends the conversation, so prefer one that follows any turn.
        always = os.path.commonprefix([last, followed])  # noqa: RUF071 (these are not paths)
        return [
            *self._closers(always, self.special),
            *self._closers(last, self.special),
            *self._next_speaker(followed, last),
            *self._closers(always, set(self.added.values())),
        ]

    def _call_ends(self, reply: int | None) -> list[int]:
        last = self._after(CALL)
        known = [token for token in self._tokens(last) if token in self.stops or token == reply]
        # A closing tag belongs to the call, and another call may follow it.
        ending = last.rstrip()
        final = [token for name, token in self.added.items() if ending.endswith(name) and "/" not in name]
        return [*known, *self._next_speaker(self._after(CALL, _RESULT), last), *self.special & set(final)]

    def _after(self, turn: Message, *later: Message) -> str:
        text = self.template.probe([QUESTION, turn, *later], [TOOL] if turn is CALL else ())
        return text.rpartition(MARK)[2] if MARK in text else ""

    def _closers(self, text: str, among: Set[int]) -> list[int]:
        """The tokens that the model stops at, and then the others from the last, but for a turn's opener."""
        tokens = self._tokens(text)
        openers = self._tokens(self.template.probe([QUESTION]).partition(QUESTION["content"])[0])[:2]
        others = [token for token in reversed(tokens) if token in among]
        # Some templates begin the next turn, asked or not.
        others.sort(key=lambda token: token in openers and token != tokens[0])
        return [token for token in tokens if token in self.stops] + others

    def _next_speaker(self, followed: str, last: str) -> list[int]:
        """A template with no end of its own stops where the model begins the next speaker's turn."""
        rest = followed.removeprefix(last.rstrip()).lstrip()
        return [token for name, token in self.added.items() if token in self.stops and rest.startswith(name)]

    def _tokens(self, text: str) -> list[int]:
        present = sorted((name for name in self.added if name in text), key=len, reverse=True)
        names = re.findall("|".join(map(re.escape, present)), text) if present else []
        return [self.added[name] for name in names]


def _first(tokens: Iterable[int | None]) -> int | None:
    return next((token for token in tokens if token is not None), None)
