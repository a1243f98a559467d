"""Runs a tokenizer's chat template, with thinking off and the date fixed, and sees that it drops nothing."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, Literal

import jinja2

from rasteer.errors import InputError
from rasteer.tasks import Message
from rasteer.tasks.calls import Tools, calls_of

# Any fixed day would do. Today's would change every prompt, and so every result, from one day to the next.
DEFAULT_DATE = "2025-01-01"
# The variables by which templates turn thinking off, each with a value that turns it on.
_THINKING = {"enable_thinking": (False, True), "thinking": (False, True), "thinking_budget": (0, 512)}
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)

# Letters and digits, which no template escapes, trims or gives a meaning.
MARK = "Zq7mark"
QUESTION: Message = {"role": "user", "content": "Hello"}
TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Look a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {"word": MARK}}}
    ],
}


class ChatTemplate:
    """`recorded` holds the `settings` of an earlier run."""

    def __init__(self, tokenizer: Any, recorded: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._recorded = dict(recorded or {})
        self._variables = {name: off for name, (off, _) in _THINKING.items()} | self._recorded
        self._date = self._variables.pop("date", DEFAULT_DATE)
        self._clock = _fixed_clock(self._date)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those that this template reads: its own variables by their names, and `date`."""
        sources = self._source(()) + self._source([TOOL])
        named = {name: value for name, value in self._variables.items() if name in sources}
        read = {name: value for name, value in named.items() if name not in _THINKING or self._reads(name)}
        return read | ({"date": self._date} if "strftime_now" in sources else {})

    def _reads(self, name: str) -> bool:
        chats = [QUESTION], [QUESTION, {"role": "assistant", "content": MARK}]
        return any(
            len({self._attempt(chat, tools, len(chat) == 1, **{name: value}) for value in _THINKING[name]})
            > 1
            for chat, tools in product(chats, ((), [TOOL]))
        )

    def render(self, messages: Sequence[Message], tools: Tools, opening: bool, where: str) -> str:
        """With `opening`, the text ends with the header of the next reply."""
        turns = [self._as_template_takes(turn) for turn in messages]
        try:
            return self._apply(turns, tools, opening)
        except _TEMPLATE_ERRORS as error:
            # Some templates insist on call ids of nine characters, or on a thought in every reply.
            retries = _with_numbered_calls(turns), [_with_empty_thought(turn) for turn in turns]
            text = next(filter(None, (self._attempt(chat, tools, opening) for chat in retries)), None)
            if text is None:
                raise InputError(
                    f"{where}: the model's chat template refuses these messages: {error}"
                ) from error
            return text

    def probe(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """As `render`, for a made-up chat; "" if the template refuses it."""
        return self._attempt([self._as_template_takes(turn) for turn in messages], tools, False)

    def _attempt(self, turns: Sequence[Message], tools: Tools, opening: bool, **changes: Any) -> str:
        """Empty if the template refuses the turns."""
        try:
            return self._apply(turns, tools, opening, **changes)
        except _TEMPLATE_ERRORS:
            return ""

    def _apply(self, turns: Sequence[Message], tools: Tools, opening: bool, **changes: Any) -> str:
        source = self._source(tools)
        return self._tokenizer.apply_chat_template(
            list(turns),
            tools=list(tools) or None,
            chat_template=self._clock + source if "strftime_now" in source else source,
            tokenize=False,
            add_generation_prompt=opening,
            **(self._variables | changes),
        )

    def _source(self, tools: Tools) -> str:
        """A tokenizer may hold a second template, for chats with tools."""
        return self._tokenizer.get_chat_template(tools=list(tools) or None)

    def _as_template_takes(self, turn: Message) -> Message:
        if turn["role"] == "developer" and not self._knows_developer:
            return turn | {"role": "system"}
        if not turn.get("tool_calls"):
            return turn
        return {"content": ""} | (_quoted(turn) if self._call_style == "quoted" else turn)

    @cached_property
    def _knows_developer(self) -> bool:
        """Many templates print any role that they are given, so the role must be named in the source too."""
        shown = self._attempt([{"role": "developer", "content": MARK}, QUESTION], (), True)
        return bool(re.search("""["']developer["']""", self._source(()))) and MARK in shown

    @cached_property
    def _call_style(self) -> Literal["plain", "quoted", None]:
        """Whether the template writes a call with its arguments as an object, as JSON text, or not at all."""
        if MARK in self._attempt([QUESTION, CALL], [TOOL], False):
            return "plain"
        return "quoted" if MARK in self._attempt([QUESTION, _quoted(CALL)], [TOOL], False) else None

    @property
    def writes_calls(self) -> bool:
        return self._call_style is not None

    def left_out(self, messages: Sequence[Message], tools: Tools, opening: bool, where: str) -> list[str]:
        """The parts of the turns that do not reach the text. Each is marked, and its mark looked for."""
        names: list[str] = []

        def mark(name: str) -> str:
            names.append(name)
            return f"{MARK}{len(names)}x"

        marked = []
        for number, turn in enumerate(messages, 1):
            turn = dict(turn)
            if isinstance(turn.get("content"), str) and (turn["content"] or turn["role"] == "tool"):
                turn["content"] += mark(f"{_part_name(turn)} (turn {number})")
            if turn.get("tool_calls"):
                turn["tool_calls"] = [
                    _with_function(call, arguments={"word": mark(f"the call of {name} (turn {number})")})
                    for call, (name, _) in zip(turn["tool_calls"], calls_of(turn), strict=True)
                ]
            marked.append(turn)
        text = self.render(marked, tools, opening, where)
        return [name for number, name in enumerate(names, 1) if f"{MARK}{number}x" not in text]

    def shows_tools(self, messages: Sequence[Message], tools: Tools, where: str) -> bool:
        marks = [f"{MARK}{number}x" for number in range(len(tools))]
        renamed = [_with_function(tool, name=mark) for tool, mark in zip(tools, marks, strict=True)]
        text = self.render(messages, renamed, True, where)
        return all(mark in text for mark in marks)


def _fixed_clock(date: object) -> str:
    """A macro that hides the `strftime_now` of transformers, which lets no function into a template."""
    try:
        day = datetime.datetime.fromisoformat(str(date))
    except ValueError as error:
        raise InputError(f"The template's date must look like {DEFAULT_DATE}, not {date!r}.") from error
    fields = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTuwxXyYzZ"}
    fields |= {f"%-{code}": str(int(fields[f"%{code}"])) for code in "dmHIj"}
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(text)})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _part_name(turn: Message) -> str:
    if turn.get("tool_calls"):
        return "the text beside the tool call"
    return "the tool's result" if turn["role"] == "tool" else f"the {turn['role']} turn"


def _with_function(item: Message, **changes: Any) -> Message:
    """A call or a tool. A tool may lack the wrapper `function`."""
    if isinstance(item.get("function"), dict):
        return item | {"function": item["function"] | changes}
    return item | changes


def _quoted(turn: Message) -> Message:
    def quoted(call: Message) -> Message:
        return _with_function(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))

    return turn | {"tool_calls": list(map(quoted, turn["tool_calls"]))}


def _with_empty_thought(turn: Message) -> Message:
    return {"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn


def _with_numbered_calls(turns: Sequence[Message]) -> list[Message]:
    """A result that names no call answers the earliest that is still waiting."""
    numbered, count = [], 0
    waiting: list[tuple[object, str]] = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            waiting = [(call.get("id"), f"call{count + at:05}") for at, call in enumerate(calls, 1)]
            count += len(calls)
            renamed = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            turn = turn | {"tool_calls": renamed}
        elif turn["role"] == "tool" and waiting:
            at = next((at for at, (old, _) in enumerate(waiting) if old == turn.get("tool_call_id")), 0)
            turn = turn | {"tool_call_id": waiting.pop(at)[1]}
        numbered.append(turn)
    return numbered
