"""Chats, tool definitions and replies, from any API's form to that of chat templates."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.fields import Keys
from rasteer.tasks.notes import SkippedRowError
from rasteer.tasks.rows import Message
from rasteer.tasks.turns import CUT_SHORT, Turn, is_call, is_turn, merged, read_objects, read_turns
from rasteer.tasks.values import as_data, brief, decoded, unpack

_SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema")
# Gemini shouts JSON Schema's types, and BFCL and xLAM use Python's.
_TYPES = (
    {name: name for name in ("object", "array", "string", "number", "integer", "boolean", "null")}
    | {"dict": "object", "list": "array", "tuple": "array", "set": "array"}
    | {"str": "string", "float": "number", "int": "integer", "bool": "boolean"}
)
# A log repeats a few lists of tools on every line, and reading them is most of a line's cost.
_READ_TOOLS: dict[str, tuple[Message, ...]] = {}


def read_messages(value: object, name: str = "messages") -> list[Message]:
    return [turn.checked() for turn in read_turns(value, name)]


def read_tools(value: object) -> tuple[Message, ...]:
    """Each function's definition is nested under `function`, as a server passes it to the template."""
    if (key := repr(value)) not in _READ_TOOLS:
        if len(_READ_TOOLS) >= 64:
            _READ_TOOLS.clear()
        _READ_TOOLS[key] = tuple(tool for listed in read_objects(value, "tools") for tool in _tools(listed))
    return _READ_TOOLS[key]


def read_functions(value: object, name: str) -> list[Message]:
    """As `read_tools`, where everything listed is known to be a function."""
    tools = read_tools(read_objects(value, name))
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _tools(tool: Message) -> Iterator[Message]:
    keys = Keys(tool)
    is_function = keys.get("type") == "function" or keys.get("description", *_SCHEMA_KEYS)
    if "function_declarations" in keys:
        yield from read_functions(keys.get("function_declarations"), "functionDeclarations")
    elif is_function and "name" in keys and "function" not in keys:
        function = dict(keys.others(("type", "strict", "cache_control", *_SCHEMA_KEYS)))
        if (schema := keys.get(*_SCHEMA_KEYS)) is not None:
            function["parameters"] = _as_json_schema(as_data(unpack(schema, "parameters"), "tool"))
        yield {"type": "function", "function": {"name": keys.get("name")} | function}
    else:
        yield tool


def _as_json_schema(schema: Any) -> Any:
    """xLAM lists the parameters themselves, with no object around them."""
    is_bare = isinstance(schema, dict) and all(isinstance(item, dict) for item in schema.values())
    if is_bare and "properties" not in schema:
        optional = {name for name, item in schema.items() if "optional" in str(item.get("type"))}
        required = [name for name, item in schema.items() if "default" not in item and name not in optional]
        schema = {"type": "object", "properties": schema, "required": required}
    return _with_json_types(schema)


def _with_json_types(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = _TYPES.get(re.split(r"\W", kind.lower())[0], kind)
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _with_json_types(item) for name, item in properties.items()}
    return schema | ({"items": _with_json_types(schema["items"])} if "items" in schema else {})


def is_response(keys: Keys) -> bool:
    """Whether this is the body of an API's response. A multiple-choice question has `choices` too."""
    choices = decoded(keys.get("choices", "candidates"))
    has_choices = isinstance(choices, list) and any(
        Keys(item).is_given("message", "finish_reason") or "parts" in Keys(Keys(item).get("content"))
        for item in choices
    )
    return has_choices or keys.get("object") == "response" or keys.is_given("prompt_feedback")


def logged_reply(value: object) -> object:
    """`value`, decoded if a trace or a table holds it as text, if it is surely a response or a turn.

    None for anything else, such as a reply whose own text is JSON.
    """
    data = decoded(value)
    keys = Keys(data[0] if isinstance(data, list) and data else data)
    is_logged = (
        is_response(keys)
        or keys.get("role") in ("assistant", "model")
        or keys.get("type") in ("ai", "constructor", "reasoning", "function_call", "tool_use", "succeeded")
        or keys.is_given("generations", "status_code")
        or (data is value and (keys.is_given("tool_calls", "error") or keys.get("type") == "text"))
    )
    return data if is_logged else None


def read_reply(value: object) -> Turn | None:
    """The assistant's turn in an API's response, a turn, or a list of calls or parts. None for other data."""
    if isinstance(value, Turn):
        return value
    if isinstance(value, list | tuple):
        return _reply_in_list(list(value)) if value else None
    if not isinstance(value, Mapping):
        return None
    keys = Keys(value)
    if is_response(keys):
        return _reply_in_response(keys)
    if is_turn(value):
        return _reply_in_list([value])
    if keys.is_given("tool_calls", "function_call"):
        return _reply_in_list([{**value, "role": "assistant"}])
    if is_call(value):
        return _reply_in_list([value])
    return _reply_in_response(keys)


def _reply_in_list(items: list[object]) -> Turn | None:
    first = items[0]
    if isinstance(first, list | tuple):
        return read_reply(first[0]) if first and isinstance(first[0], Mapping) else None
    if not all(isinstance(item, Mapping) for item in items):
        return None
    if any(map(is_turn, items)):
        turns = read_turns(items, "answer")
    elif all(map(is_call, items)):
        turns = read_turns([{"role": "assistant", "tool_calls": items}])
    elif all("type" in Keys(item) for item in items) and "message" not in Keys(first):
        turns = read_turns([{"role": "assistant", "content": items}])
    else:
        return _reply_in_choice(Keys(first))
    if roles := [turn.message["role"] for turn in turns if not turn.is_reply]:
        raise InputError(f"the answer must be an assistant turn, but its role is {brief(roles[0])}.")
    # Items of the Responses API are pieces of one reply. Whole turns are choices, of which the first counts.
    are_pieces = all("type" in Keys(item) for item in items)
    return merged(turns if are_pieces else turns[:1]) if turns else text_reply("")


def _reply_in_response(keys: Keys) -> Turn | None:
    if "error" in keys or keys.get("type") in ("errored", "canceled", "expired"):
        raise SkippedRowError("whose request failed")
    inner = decoded(keys.get("choices", "candidates", "generations", "output", "body", "message"))
    if inner is None and keys.is_given("choices", "candidates", "prompt_feedback", "usage"):
        return text_reply("")
    reply = read_reply(inner)
    return replace(reply, is_cut_short=True) if reply and keys.get("status") in CUT_SHORT else reply


def _reply_in_choice(keys: Keys) -> Turn | None:
    """One of OpenAI's choices, Gemini's candidates or LangChain's generations."""
    content = keys.get("message", "content", "text")
    if isinstance(content, Mapping):
        turn = content if "kwargs" in content else {"content": None, **content, "role": "assistant"}
        reply = read_reply(turn)
    elif keys.is_given("finish_reason", "generation_info"):
        reply = text_reply(content)
    else:
        return None
    is_cut_short = str(keys.get("finish_reason")).lower() in CUT_SHORT
    return replace(reply, is_cut_short=True) if reply and is_cut_short else reply


def text_reply(content: object) -> Turn:
    return read_turns([{"role": "assistant", "content": content or ""}])[-1]


def as_answer(reply: Turn) -> str | Message:
    """An assistant turn's text, or the whole turn if it calls tools."""
    if reply.rating is False:
        raise SkippedRowError("with a thumbs down")
    if reply.is_cut_short:
        raise SkippedRowError("whose reply was cut short")
    message = reply.checked()
    return message if "tool_calls" in message else message["content"]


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
