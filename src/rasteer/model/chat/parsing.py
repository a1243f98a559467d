"""From the text that a model writes back to the turn that it means: `replies` in reverse."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from rasteer.errors import InputError
from rasteer.model.chat.call_syntax import TOOL_NAME, CallSyntax, Schemas, learn_syntax
from rasteer.model.chat.template import MARK, TOOL
from rasteer.model.chat.thoughts import without_empty_thought
from rasteer.tasks import Message
from rasteer.tasks.calls import Call, Tools, schemas_of, turn_of

_TOOL = TOOL | {"function": TOOL["function"] | {"name": TOOL_NAME}}  # type: ignore[operator]


class ReplyParser:
    """`write` gives a turn's text, as the reply to a made-up question with those tools."""

    def __init__(self, write: Callable[[Message, Tools], str]) -> None:
        self._write = write

    def prose(self, text: str) -> str:
        """Without what the template puts around a reply: a space, a channel, an empty thought."""
        lead, trail = self._frame
        return without_empty_thought(text).removeprefix(lead).removesuffix(trail)

    def turn(self, text: str, tools: Tools) -> Message:
        """A malformed call stays in the content."""
        if (syntax := self._syntax) is None:
            return turn_of(self.prose(text))
        body, schemas = self._without_lead(text), schemas_of(tools)
        for opening in syntax.opening.finditer(body):
            with suppress(ValueError):
                calls, end = _read_calls(syntax, body, opening.end(), schemas)
                after = body[end:].removesuffix(self._frame[1])
                return turn_of((body[: opening.start()] + after).strip(), calls)
        return turn_of(self.prose(text))

    def _without_lead(self, text: str) -> str:
        return without_empty_thought(text).removeprefix(self._frame[0])

    @cached_property
    def _frame(self) -> tuple[str, str]:
        lead, mark, trail = without_empty_thought(self._attempt(turn_of(MARK), ())).partition(MARK)
        return (lead, trail) if mark else ("", "")

    @cached_property
    def _syntax(self) -> CallSyntax | None:
        def write(arguments: Message, count: int) -> str:
            turn = turn_of("", [Call(TOOL_NAME, arguments)] * count)
            for number, call in enumerate(turn["tool_calls"]):
                call["id"] = f"Zq7call0{number}"  # Mistral's templates insist on nine characters.
            return self._without_lead(self._attempt(turn, [_TOOL]))

        return learn_syntax(write)

    def _attempt(self, turn: Message, tools: Tools) -> str:
        try:
            return self._write(turn, tools)
        except InputError:
            return ""


def _read_calls(syntax: CallSyntax, text: str, start: int, schemas: Schemas) -> tuple[list[Call], int]:
    """The calls that follow each other from `start`, and where they end."""
    calls = []
    while True:
        call, ending = syntax.read(text, start, schemas)
        calls.append(call)
        start = ending.end()
        if ending["next"] is None:
            return calls, start
