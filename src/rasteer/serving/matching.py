"""Whether a server's reply is a row's answer, by the measures that hold for a local model."""

import json
from dataclasses import dataclass

from rasteer.measure.json_values import same_values
from rasteer.measure.running_on import settle
from rasteer.model import thoughts
from rasteer.serving.client import RequestError
from rasteer.serving.requests import Request
from rasteer.serving.responses import Reply
from rasteer.tasks import Message, Row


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


def mark(request: Request, reply: Reply, match: str) -> Marked:
    """Raises for a reply that was cut off while it could still have turned out right."""
    row = request.row
    whole = bool(row.prompt.messages) and match != "prefix"
    answers, texts = _answers(row), _texts(row, reply)
    pairs = [(answer, text) for answer in answers for text in texts]
    if not isinstance(row.answer, str):
        by_text, by_value = bool(set(answers) & set(texts)) and _same_calls(row.answer, reply, whole), False
    elif whole and reply.calls:
        by_text = by_value = False
    else:
        by_text = any(answer == text if whole else settle(answer, text, True) for answer, text in pairs)
        by_value = request.by_value and any(same_values(answer, text, whole) for answer, text in pairs)
    if reply.ended or (not whole and (by_text or by_value)):
        return Marked(row, reply, by_text, by_value)
    if _is_undecided(request, reply, pairs):
        raise RequestError(
            "the reply was cut off before it could be judged. Raise the server's limits on context and "
            "output, and turn thinking off",
            is_input=True,
        )
    return Marked(row, reply, False)


def _answers(row: Row) -> list[str]:
    """Only the server knows whether its chat template trims a reply, or writes a thought of its own."""
    text = row.answer if isinstance(row.answer, str) else row.answer["content"]
    if not row.prompt.messages:
        return [text]
    return [text, text.strip(), thoughts.without_thought(text, set(), row.where).strip()]


def _texts(row: Row, reply: Reply) -> list[str]:
    """A template may also have the model start with a space, or with an empty thought."""
    if not row.prompt.messages:
        return [reply.text]
    bare = thoughts.without_empty_thought(reply.text).lstrip()
    # What parts the text from a call is the template's too.
    return [reply.text, bare.rstrip() if reply.calls else bare]


def _same_calls(answer: Message, reply: Reply, whole: bool) -> bool:
    wanted = [call["function"] for call in answer["tool_calls"]]
    found = reply.calls if whole else reply.calls[: len(wanted)]
    return len(found) == len(wanted) and all(
        name == function["name"] and same_values(json.dumps(function["arguments"]), arguments, True)
        for function, (name, arguments) in zip(wanted, found, strict=True)
    )


def _is_undecided(request: Request, reply: Reply, pairs: list[tuple[str, str]]) -> bool:
    """The request leaves room for the whole answer, so a model that fills it with anything else is wrong."""
    is_short = reply.tokens is not None and reply.tokens < request.body["max_tokens"]
    if request.by_value and (is_short or not (reply.text or reply.calls)):
        return True
    # Whitespace that filled the room is no beginning of an answer.
    begun = (pair for pair in pairs if pair[1] or not reply.text)
    return any(answer != text and answer.startswith(text.rstrip("\ufffd")) for answer, text in begun)
