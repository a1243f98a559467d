"""Chats, tool definitions and answers, in the form that chat templates take."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rasteer.tasks.fields import Keys
from rasteer.tasks.notes import THUMBS_DOWN, IgnoredRowError, SkippedRowError
from rasteer.tasks.rows import Message
from rasteer.tasks.turns import Turn, read_objects, read_turns, refuse_loggers_marks
from rasteer.tasks.values import as_data, unpack

_SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema")
_NOT_FOR_TEMPLATES = ("type", "strict", "cache_control", "kind", "sequential", "options")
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
        refuse_loggers_marks(key)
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
    elif "tool_spec" in keys:
        spec = Keys(keys.get("tool_spec"))
        yield from _tools({**spec.mapping, "parameters": spec.at("input_schema.json")})
    elif is_function and "name" in keys and "function" not in keys:
        function = dict(keys.others((*_NOT_FOR_TEMPLATES, *_SCHEMA_KEYS)))
        if (schema := keys.get(*_SCHEMA_KEYS)) is not None or tool.get("parameters") == {}:
            function["parameters"] = _as_json_schema(as_data(unpack(schema or {}, "parameters"), "tool"))
        yield {"type": "function", "function": {"name": keys.get("name")} | function}
    else:
        yield tool


def _as_json_schema(schema: Any) -> Any:
    """xLAM lists the parameters themselves, with no object around them. Even required ones have a default."""
    is_bare = isinstance(schema, dict) and all(isinstance(item, dict) for item in schema.values())
    if is_bare and "properties" not in schema:
        required = [name for name, item in schema.items() if "optional" not in str(item.get("type")).lower()]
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


def as_answer(reply: Turn) -> str | Message:
    """An assistant turn's text, or the whole turn if it calls tools."""
    if reply.rating is False:
        raise IgnoredRowError(THUMBS_DOWN)
    if reply.flaw:
        raise SkippedRowError(reply.flaw)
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
