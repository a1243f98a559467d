"""Tool calls as calls, whatever text a chat template makes of them.

A turn is an assistant's message in OpenAI's form. Text stands for a turn of prose.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rasteer.errors import InputError
from rasteer.tasks.rows import Message, Prompt
from rasteer.tasks.rules.schema import validator_for

Tools = Sequence[Message]

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


class Call(NamedTuple):
    """`arguments` is an object, unless a server passed on something else that the model wrote."""

    name: str
    arguments: Any


def turn_of(content: str, calls: Sequence[Call] = ()) -> Message:
    if not calls:
        return {"role": "assistant", "content": content}
    tool_calls = [{"type": "function", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": content or None, "tool_calls": tool_calls}


def content_of(turn: str | Message) -> str:
    return turn if isinstance(turn, str) else turn.get("content") or ""


def calls_of(turn: str | Message) -> list[Call]:
    calls = []
    for call in () if isinstance(turn, str) else turn.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):  # As OpenAI's API gives them.
            with suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        calls.append(Call(function["name"], arguments))
    return calls


def schemas_of(tools: Tools) -> dict[str, Message]:
    """Each tool's parameters, by its name."""
    functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools]
    return {str(function.get("name")): _as_schema(function.get("parameters")) for function in functions}


def _as_schema(schema: object) -> Message:
    return schema if isinstance(schema, dict) else {}


def subschemas(schema: Message, root: Message) -> list[Message]:
    """The schema, and those that it refers to or chooses among, as Pydantic writes models and options."""
    found = [schema]
    for current in found:
        others = [other for key in ("anyOf", "oneOf", "allOf") for other in current.get(key) or ()]
        if len(path := str(current.get("$ref")).split("/")) == 3:
            others.append(_as_schema(root.get(path[1])).get(path[2]))
        found += [other for other in others if isinstance(other, dict) and other not in found]
    return found


def schema_of_part(schema: Message, key: str | None, root: Message) -> Message:
    """The schema of an object's property `key`, or with None of an array's items."""
    parts = (
        one.get("items") if key is None else _as_schema(one.get("properties")).get(key)
        for one in subschemas(schema, root)
    )
    return next((part for part in parts if isinstance(part, dict)), {})


def _normal(value: Any) -> Any:
    """Equal values get equal JSON: keys are sorted, 2.0 is 2, and an accent is one with its letter."""
    if isinstance(value, dict):
        return {_normal(key): _normal(value[key]) for key in sorted(value, key=_normal)}
    if isinstance(value, list | tuple):
        return list(map(_normal, value))
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_default(value: Any, schema: Message) -> bool:
    # Python holds True equal to 1, and JSON does not.
    return "default" in schema and json.dumps(_normal(value)) == json.dumps(_normal(schema["default"]))


def _without_defaults(value: Any, schema: Message, root: Message) -> Any:
    """A required argument stays, since a call without it fails whatever default the schema shows."""
    if isinstance(value, list):
        return [_without_defaults(item, schema_of_part(schema, None, root), root) for item in value]
    if not isinstance(value, dict):
        return value
    lists = (one.get("required") for one in subschemas(schema, root))
    required = [key for keys in lists if isinstance(keys, list) for key in keys]
    parts = {key: schema_of_part(schema, key, root) for key in value}
    return {
        key: _without_defaults(item, parts[key], root)
        for key, item in value.items()
        if key in required or not _is_default(item, parts[key])
    }


def normal_call(call: Call, tools: Tools) -> Call:
    schema = schemas_of(tools).get(call.name, {})
    return Call(call.name, _normal(_without_defaults(call.arguments, schema, schema)))


def normal_form(turn: str | Message, tools: Tools = ()) -> str:
    """Text that is equal for the same turn, however it is spelt."""
    calls = [shown_call(normal_call(call, tools)) for call in calls_of(turn)]
    # No call can use another's result, so their order is free. The last lines tell calls from prose.
    return "\n".join([_normal(content_of(turn).strip()), *sorted(calls)]) + "\n" * len(calls)


def same_turn(a: str | Message, b: str | Message, tools: Tools = ()) -> bool:
    """The order of keys or calls, 2.0 for 2, declared defaults and space around the text do not count."""
    return normal_form(a, tools) == normal_form(b, tools)


def shown_turn(turn: str | Message) -> str:
    """Prose as it is, and each call on a line of its own, as `get_weather(city="New York")`."""
    return "\n".join(filter(None, [content_of(turn), *map(shown_call, calls_of(turn))]))


def shown_call(call: Call) -> str:
    if not isinstance(call.arguments, dict):
        return f"{call.name}({call.arguments})"
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call.arguments.items())
    return f"{call.name}({', '.join(pairs)})"


def schema_errors(turn: str | Message, tools: Tools) -> list[str]:
    """Why the turn's calls cannot be run. Arguments pass if their tool's own schema is not valid."""
    schemas, errors = schemas_of(tools), []
    for name, arguments in calls_of(turn):
        if name not in schemas:
            errors.append(f"there is no tool named {name}")
        elif not isinstance(arguments, dict):
            errors.append(f"{name}: the arguments are not a JSON object")
        else:
            errors += (f"{name}: {error}" for error in _argument_errors(arguments, schemas[name]))
    return errors


def _argument_errors(arguments: Message, schema: Message) -> Iterator[str]:
    # JSON Schema allows other keys unless it is told not to, but a function takes only its parameters.
    if "properties" in schema and not {"additionalProperties", "patternProperties"} & set(schema):
        unknown = (key for key in arguments if key not in _as_schema(schema["properties"]))
        yield from (f"there is no argument named {key}" for key in unknown)
    with suppress(InputError, UnicodeError):
        for error in validator_for(json.dumps(schema), "The tool's schema").iter_errors(arguments):
            path = ".".join(map(str, error.instance_path))
            yield f"for {path}, {error.message}" if path else error.message


def ungrounded_arguments(prompt: Prompt, turn: str | Message) -> list[tuple[str, str, object]]:
    """The tool, argument and value wherever the value, or a part of it, is nowhere in the chat.

    Booleans, members of an enum and declared defaults need no mention.
    """
    if not (calls := calls_of(turn)):
        return []
    chat = "\n".join([prompt.text, *map(shown_turn, prompt.messages)])
    words, numbers, schemas = _words(chat), _numbers(chat), schemas_of(prompt.tools)

    def is_mentioned(value: str | float) -> bool:
        if not isinstance(value, str):
            return float(str(abs(value))) in numbers
        # A word may go on, as in an inflected name. Some scripts do not mark where one starts.
        return (" " * value.isascii() + _words(value).strip()) in words

    return [
        (name, key, value)
        for name, arguments in calls
        for key, value in _as_schema(arguments).items()
        if not all(
            map(is_mentioned, _free_values({key: value}, schemas.get(name, {}), schemas.get(name, {})))
        )
    ]


def _free_values(value: Any, schema: Message, root: Message) -> Iterator[str | float]:
    """The texts and numbers in `value` that the schema does not supply."""
    listed = (one.get("enum") or [one.get("const")] for one in subschemas(schema, root))
    if value is None or isinstance(value, bool) or _is_default(value, schema):
        return
    if any(isinstance(choices, list) and value in choices for choices in listed):
        return
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            yield from _free_values(item, schema_of_part(schema, key, root), root)
    else:
        yield value


def _words(text: str) -> str:
    """Each word after one space, without case or punctuation."""
    return " " + " ".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


def _numbers(text: str) -> set[float]:
    """A comma or a point may mark decimals, group thousands or part a list, so every reading counts."""
    readings = []
    for number in _NUMBER.findall(text):
        readings += [number.replace(",", ""), number.replace(".", "").replace(",", "."), *number.split(",")]
    return {float(reading) for reading in readings if reading.count(".") < 2}
