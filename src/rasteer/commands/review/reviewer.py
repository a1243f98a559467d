"""A user's function that says whether a reply is right. No torch."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks import Message, Prompt
from rasteer.tasks.notes import SkippedRowError
from rasteer.tasks.replies import read_reply
from rasteer.tasks.rows import Row
from rasteer.tasks.rules.custom import awaited, import_function, name_of, question_of
from rasteer.tasks.values import brief

_RETURNS = "True, False, None to skip, or the right reply as text or as an assistant's turn"


class Reviewer:
    """`name` says in results who judged."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.name = function, name
        self._signature = inspect.signature(function)
        try:
            self._bound([], {}, [])
        except TypeError:
            expected = "(messages, reply), and may take tools"
            raise InputError(
                f"The reviewer {name} must take {expected}. It takes {self._signature}."
            ) from None

    def __call__(self, prompt: Prompt, reply: Message) -> bool | Message | None:
        """True, False, None for a skip, or the right reply as a turn. Raw text is one user's turn."""
        messages = list(prompt.messages) or [{"role": "user", "content": prompt.text}]
        bound = self._bound(*deepcopy((messages, reply, list(prompt.tools))))
        asked = f"on the prompt {brief(question_of(Row(prompt, '')))}"
        try:
            answer = awaited(self._function(*bound.args, **bound.kwargs))
        except (Exception, SystemExit) as error:
            raise InputError(f"The reviewer {self.name} raised {error!r:.300} {asked}.") from error
        try:
            return _understood(answer)
        except (InputError, SkippedRowError) as error:
            raise InputError(f"The reviewer {self.name} returned {brief(answer)} {asked}: {error}") from error

    def _bound(self, messages: list[Message], reply: Message, tools: list[Message]) -> inspect.BoundArguments:
        parameters = self._signature.parameters
        extra = {"tools": tools} if "tools" in parameters else {}
        by_name = {"messages": messages, "reply": reply}
        if all(
            name in parameters and parameters[name].kind != inspect.Parameter.POSITIONAL_ONLY
            for name in by_name
        ):
            return self._signature.bind(**by_name, **extra)
        return self._signature.bind(messages, reply, **extra)


def load_reviewer(source: str | Callable[..., Any]) -> Reviewer:
    """From `module:function`, `file.py:function`, or the function itself."""
    if callable(source):
        return Reviewer(source, name_of(source))
    if not isinstance(source, str) or not all(source.rpartition(":")):
        raise InputError(f"Name the reviewer as module:function or file.py:function, not as {brief(source)}.")
    return Reviewer(import_function(source, "reviewer"), source)


def _understood(answer: Any) -> bool | Message | None:
    if hasattr(answer, "model_dump"):  # A message of an API's client.
        answer = answer.model_dump(exclude_none=True)
    elif getattr(answer, "shape", None) == ():  # NumPy's and torch's booleans.
        answer = answer.item()
    if answer is None or isinstance(answer, bool):
        return answer
    if isinstance(answer, str):
        turn: Message = {"role": "assistant", "content": answer}
    elif read := read_reply({"role": "assistant"} | answer if _is_bare_turn(answer) else answer):
        turn = read.checked()
    else:
        raise InputError(f"it must return {_RETURNS}.")
    if not (turn["content"] or turn.get("tool_calls")):
        raise InputError("the right reply cannot be empty. Return False if it is not known.")
    return turn


def _is_bare_turn(answer: Any) -> bool:
    return isinstance(answer, dict) and answer.keys() == {"content"}
