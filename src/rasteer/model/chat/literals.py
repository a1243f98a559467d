"""The values of a tool call's arguments, as templates spell them: JSON, Python, or bare text."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from rasteer.tasks import Message
from rasteer.tasks.calls import subschemas

_CONSTANTS = {"true": True, "false": False, "null": None}


def parse_literal(text: str, quote: str = "") -> Any:
    """JSON or a Python literal, whose keys may be bare. Raises ValueError for anything else.

    `quote` is a token that a template writes around text, in place of quotation marks.
    """
    if quote:
        text = "".join(json.dumps(part) if at % 2 else part for at, part in enumerate(text.split(quote)))
    with suppress(ValueError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # Of escapes that Python does not know.
            return _value_of(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, MemoryError, TypeError) as error:
        raise ValueError(f"not a literal: {text!r}") from error


def _value_of(node: Any) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_value_of, node.elts))
    if isinstance(node, ast.Dict):
        keys = (key.id if isinstance(key, ast.Name) else str(_value_of(key)) for key in node.keys)
        return dict(zip(keys, map(_value_of, node.values), strict=True))
    if isinstance(node, ast.Name) and node.id in _CONSTANTS:
        return _CONSTANTS[node.id]
    if not isinstance(value := ast.literal_eval(node), str | int | float | None):
        raise TypeError(f"JSON has no {type(value)}")
    return value


def bare_text(text: str) -> str:
    """A template that writes XML may wrap text that holds markup."""
    return text[9:-3] if text.startswith("<![CDATA[") and text.endswith("]]>") else text


def typed(text: str, schema: Message, root: Message) -> Any:
    """What bare `text` stands for. Only the parameter's schema tells the text 7 from the number."""
    declared = [one.get("type") for one in subschemas(schema, root)]
    types = [kind for kinds in declared for kind in (kinds if isinstance(kinds, list) else [kinds])]
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        return parse_literal(text)
    except (ValueError, RecursionError):
        return text
