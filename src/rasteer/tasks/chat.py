"""Chat logs, put into the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.rows import Message
from rasteer.tasks.values import as_data, as_text, brief, is_blank, unpack

_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: object, name: str = "messages") -> list[Message]:
    turns = unpack(value, name)
    if not isinstance(turns, list | tuple):
        raise InputError(f"{name} must be a list of turns, each with a role and content.")
    return [read_turn(turn) for turn in turns]


def read_turn(turn: object) -> Message:
    if not isinstance(turn, Mapping) or not isinstance(turn.get("role"), str) or not turn["role"].strip():
        raise InputError(f'a turn must look like {{"role": "user", "content": ...}}, not {brief(turn)}.')
    if "content" not in turn and is_blank(turn.get("tool_calls")):
        raise InputError(f"the {brief(turn['role'])} turn has no content.")
    message = {
        key: as_data(value, "turn") for key, value in turn.items() if key != "content" and not is_blank(value)
    }
    message |= {"role": message["role"].strip().lower(), "content": _content(turn.get("content"))}
    if "tool_calls" in message:
        message["tool_calls"] = [_tool_call(call) for call in _objects(message["tool_calls"], "tool_calls")]
    return message


def read_tools(value: object) -> tuple[dict[str, Any], ...]:
    return tuple(_objects(value, "tools"))


def as_answer(turn: Message) -> str | Message:
    """An assistant turn's text, or the whole turn if it calls tools."""
    if turn["role"] != "assistant":
        raise InputError(f"the answer must be an assistant turn, but its role is {brief(turn['role'])}.")
    return turn if "tool_calls" in turn else turn["content"]


def answer_text(answer: str | Message) -> str:
    """Text that tells one answer from another, for group names and warnings."""
    if isinstance(answer, str):
        return answer
    functions = [call.get("function", call) for call in answer["tool_calls"]]
    calls = [
        f"{function['name']}({json.dumps(function['arguments'], sort_keys=True, ensure_ascii=False)})"
        for function in functions
    ]
    return " ".join(filter(None, [answer["content"], *calls]))


def _content(content: object) -> str:
    if isinstance(content, list | tuple):
        return "".join(_part(part) for part in content)
    return "" if is_blank(content) else as_text(content, "turn's content")


def _part(part: object) -> str:
    if not isinstance(part, Mapping):
        return as_text(part, "turn's content")
    if part.get("type", "text") not in _TEXT_PARTS:
        raise InputError(f"a turn has a part of type {brief(part['type'])}; only text parts can be used.")
    return as_text(part.get("text"), "turn's content")


def _objects(value: object, name: str) -> list[dict[str, Any]]:
    items = unpack(value, name)
    items = items if isinstance(items, list | tuple) else [items]
    objects = [as_data(unpack(item, name), name) for item in items]
    if not all(isinstance(item, dict) for item in objects):
        raise InputError(f"{name} must be a list of JSON objects, not {brief(value)}.")
    return objects


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call has no function name: {brief(call)}.")
    # OpenAI logs hold the arguments as a JSON string, which a chat template would quote again.
    name = f"the arguments field of {brief(function['name'])}"
    arguments = as_data(unpack(function.get("arguments") or {}, name), "tool call")
    if not isinstance(arguments, dict):
        raise InputError(f"{name} must be a JSON object, not {brief(arguments)}.")
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else {"type": "function", "function": function}
