"""Chat logs, put into the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.fields import field_name, has, without
from rasteer.tasks.rows import Message
from rasteer.tasks.values import as_data, as_text, brief, is_blank, unpack

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# The names in ShareGPT files, and in OpenAI's older function calling.
_KEYS = {"from": "role", "value": "content"}
_ROLES = (
    {"human": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant")
    | dict.fromkeys(("function", "observation", "function_response"), "tool")
)
# Templates know nothing of these, which are read here or in `layouts`.
_READ_KEYS = ("content", "weight", "function_call", "refusal")


def read_messages(value: object, name: str = "messages") -> list[Message]:
    return [read_turn(turn) for turn in listed_turns(value, name)]


def listed_turns(value: object, name: str = "messages") -> list[object]:
    turns = unpack(value, name)
    if not isinstance(turns, list | tuple):
        raise InputError(f"{name} must be a list of turns, each with a role and content.")
    return list(turns)


def turn_fields(turn: object) -> dict[str, Any]:
    """A turn under OpenAI's names for its keys."""
    fields = {field_name(key): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    for other, own in _KEYS.items():
        if other in fields and fields.get(own) is None:
            fields[own] = fields.pop(other)
    if not isinstance(fields.get("role"), str) or not fields["role"].strip():
        raise InputError(f'a turn must look like {{"role": "user", "content": ...}}, not {brief(turn)}.')
    return fields


def read_turn(turn: object) -> Message:
    fields = turn_fields(turn)
    role = field_name(fields["role"])
    if role == "function_call":
        fields |= {"content": "", "tool_calls": fields.get("content")}
    if has(fields, "function_call") and not has(fields, "tool_calls"):
        fields["tool_calls"] = fields["function_call"]
    if has(fields, "refusal") and not has(fields, "content"):
        fields["content"] = fields["refusal"]
    if "content" not in fields and not has(fields, "tool_calls"):
        raise InputError(f"the {brief(role)} turn has no content.")
    message = {key: as_data(fields[key], "turn") for key in without(fields, *_READ_KEYS) if has(fields, key)}
    message |= {"role": _ROLES.get(role, role), "content": _content(fields.get("content"))}
    if "tool_calls" in message:
        calls = [_tool_call(call) for call in _objects(message["tool_calls"], "tool_calls")]
        return message | {"tool_calls": calls} if calls else without(message, "tool_calls")
    return message


def read_tools(value: object) -> tuple[dict[str, Any], ...]:
    return tuple(_objects(value, "tools"))


def read_functions(value: object, name: str) -> list[dict[str, Any]]:
    """Bare function definitions, wrapped as tools."""
    tools = _objects(value, name)
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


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
    for key in ("text", "value", "refusal", "content"):
        if part.get(key) is not None:
            return as_text(part[key], "turn's content")
    raise InputError(f'a text part must look like {{"type": "text", "text": ...}}, not {brief(part)}.')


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
    # A program that logs that string as JSON once more quotes it twice.
    arguments = as_data(unpack(unpack(function.get("arguments") or {}, name), name), "tool call")
    if not isinstance(arguments, dict):
        raise InputError(f"{name} must be a JSON object, not {brief(arguments)}.")
    function = function | {"arguments": arguments}
    if "function" in call:
        return call | {"function": function, "type": call.get("type") or "function"}
    return {"type": "function", "function": function}
