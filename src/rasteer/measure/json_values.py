"""Comparing replies as JSON values, whatever their key order or spacing."""

import json
import re
from decimal import Decimal
from typing import Any

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal)
_OPENING = re.compile(r"[{\[]")


def holds_json(text: str) -> bool:
    return any(kind == "value" for kind, _ in _parts(text))


def canonical(text: str) -> str:
    """Equal for texts that hold equal values."""
    return json.dumps(_parts(text), sort_keys=True, default=float)


def same_values(answer: str, reply: str, whole: bool) -> bool:
    """Text around the values, such as a tool call's markers, must agree but for spaces.

    Unless the reply must be `whole`, anything may follow the answer's last value.
    """
    wanted, found = _parts(answer), _parts(reply, whole)
    return wanted == (found if whole else found[: len(wanted)])


def _parts(text: str, whole: bool = True) -> list[tuple[str, Any]]:
    """The objects and arrays in `text`, and the words between them; or else its one number or string."""
    text = text.strip()
    if (found := _value_at(text, 0)) and (found[1] == len(text) or not (whole or _OPENING.match(text))):
        return [("value", found[0])]
    parts: list[tuple[str, Any]] = []
    done = 0
    for opening in _OPENING.finditer(text):
        if opening.start() >= done and (found := _value_at(text, opening.start())):
            parts += [("text", text[done : opening.start()].split()), ("value", found[0])]
            done = found[1]
    parts.append(("text", text[done:].split()))
    return [part for part in parts if part != ("text", [])]


def _value_at(text: str, start: int) -> tuple[Any, int] | None:
    try:
        value, end = _DECODER.raw_decode(text, start)
        return _comparable(value), end
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _comparable(value: Any) -> Any:
    """Python holds True equal to 1, and JSON does not."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return (value,) if isinstance(value, bool) else value
