"""Puts a served reply to the scorer that a local one meets, allowing for the server's unseen template."""

import json
from dataclasses import dataclass

from rasteer.model.chat import thoughts
from rasteer.scoring.any_order import Written
from rasteer.scoring.base import Scorer, is_right
from rasteer.scoring.by_rule import ByRule
from rasteer.scoring.choosing import MATCHES, any_of, by_answers
from rasteer.scoring.json_values import JsonValues
from rasteer.serving.client import RequestError
from rasteer.serving.responses import Reply
from rasteer.tasks import Message, Row

# Stands for the template's markup before a call, so that text which looks like a call is not taken for one.
_CALL = "\0"


@dataclass(frozen=True)
class Marked:
    """A row with a reply. `by_text` holds for an equal tool call too, whose text a server does not give."""

    row: Row
    reply: Reply
    by_text: bool
    by_value: bool = False
    by_tokens = False

    def correct(self, match: str) -> bool:
        return self.by_text or self.by_value


def served_scorer(row: Row, match: str) -> Scorer:
    whole = bool(row.prompt.messages) and MATCHES[match].whole

    def write(answer: str | Message) -> Written:
        if not isinstance(answer, str):
            return Written(text := as_text(answer), JsonValues(text, whole))
        scorers = (MATCHES[match].scorer(text, whole) for text in _spellings(row, answer))
        return Written(answer, any_of(*scorers))

    return by_answers(row, write)


def as_text(answer: str | Message) -> str:
    """A server parses tool calls out of the text. They are written back as JSON, to be compared by value."""
    if isinstance(answer, str):
        return answer
    functions = (call["function"] for call in answer["tool_calls"])
    calls = [(function["name"], json.dumps(function["arguments"])) for function in functions]
    return _with_calls(thoughts.without_thought(answer["content"], set(), "An answer"), calls)


def mark(row: Row, scorer: Scorer, reply: Reply, max_tokens: int) -> Marked:
    """Raises for a reply that the server's own limit cut off while it could still have turned out right."""
    is_ruled = isinstance(scorer, ByRule)
    # A rule gets one reading of the reply, or a negation would pass by whichever the other fails.
    texts = [_with_calls(reply.text, reply.calls)] if is_ruled else _texts(row, reply)
    if any(is_right(scorer, text, reply.ended) for text in texts):
        by_text = is_ruled or any(is_right(served_scorer(row, "prefix"), text, reply.ended) for text in texts)
        return Marked(row, reply, by_text, by_value=True)
    if not reply.ended and _is_undecided(row, scorer, reply, max_tokens):
        raise RequestError(
            "the reply was cut off before it could be judged. Raise the server's limits on context and "
            "output, and turn thinking off",
            is_input=True,
        )
    return Marked(row, reply, False)


def _with_calls(text: str, calls: list[tuple[str, str]]) -> str:
    return text + "".join(f"{_CALL}[{json.dumps(name)}, {arguments}]" for name, arguments in calls)


def _spellings(row: Row, answer: str) -> list[str]:
    """Only the server knows whether its chat template trims a reply, or writes a thought of its own."""
    if not row.prompt.messages:
        return [answer]
    bare = thoughts.without_thought(answer, set(), row.where).strip()
    return list(dict.fromkeys([answer, answer.strip(), bare]))


def _texts(row: Row, reply: Reply) -> list[str]:
    """A template may also have the model start with a space, or with an empty thought."""
    if not row.prompt.messages:
        return [reply.text]
    bare = thoughts.without_empty_thought(reply.text).lstrip()
    # Whitespace alone is no beginning of an answer.
    texts = (text for text in (reply.text, bare) if text or reply.calls or reply.ended)
    return [_with_calls(text, reply.calls) for text in texts]


def _is_undecided(row: Row, scorer: Scorer, reply: Reply, max_tokens: int) -> bool:
    """The request leaves room for a right reply, so a model that fills it with anything else is wrong."""
    if not (reply.text or reply.calls):
        return True
    if isinstance(scorer, ByRule):
        has_room = reply.tokens is not None and reply.tokens < max_tokens
        return scorer.judge(reply.text, False) is None and has_room
    if (len(reply.text.encode()) if reply.tokens is None else reply.tokens) >= max_tokens:
        return False
    if not isinstance(row.answer, str) and reply.tokens is not None:
        return True  # Half a call is not parsed, and shows as the template's markup.
    texts = _texts(row, reply)
    return any(scorer.judge(text, False) is None and not scorer.judge(text, True) for text in texts)
