"""Cells and JSON values, as text or as plain JSON data."""

import ast
import datetime
import json
import math
import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.limits import TOO_DEEP, check_row_size

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60


class Numeral(str):
    """A JSON number as it was written, so that the answer 1.50 is not read as 1.5."""


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is unknown. That is an error only in a column that is used."""

    reason: str


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise InputError(f"{brief(key)} is given twice, with different values.")
    return found


# Not strict, since people type real tabs inside strings.
DECODER = json.JSONDecoder(
    parse_float=Numeral, parse_int=Numeral, object_pairs_hook=_unique_keys, strict=False
)


def brief(value: object) -> str:
    """A value quoted for a message: short, and on one line."""
    return _BRIEF.repr(str(value) if isinstance(value, str) else value)


def is_blank(value: object) -> bool:
    if isinstance(value, str | list | tuple):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, name: str) -> str:
    """The text of a single value; `name` is what the message calls it."""
    if isinstance(value, Unreadable):
        raise InputError(f"the {name} {value.reason}")
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | int | float | Decimal | datetime.date | datetime.time):
        raise InputError(f"the {name} must be text, not {brief(value)}.")
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the {name} holds half of a Unicode character, {text[error.start]!a}.") from error
    return text


def as_data(value: object, name: str) -> Any:
    """Plain JSON data, in which numbers are numbers again."""
    if isinstance(value, Numeral):
        try:
            return json.loads(value)
        except ValueError as error:
            raise InputError(f"the {name} holds a number with too many digits.") from error
    if isinstance(value, Mapping):
        return {as_text(key, name): as_data(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item, name) for item in value]
    return value if value is None or isinstance(value, int | float) else as_text(value, name)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls. Drop them again."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def unpack(value: object, name: str) -> Any:
    """Decode a list or an object that is held as text: as JSON, or as pandas writes it into a cell."""
    if not isinstance(value, str):
        return value
    try:
        decoded = DECODER.decode(value)
    except RecursionError as error:
        raise InputError(TOO_DEEP) from error
    except json.JSONDecodeError as error:
        decoded = _python_literal(value)
        if decoded is None:
            raise InputError(f"{name} is not valid JSON ({error.msg}): {brief(value)}.") from error
    check_row_size(decoded)
    return decoded


def _python_literal(text: str) -> Any:
    # NumPy prints ['a' 'b'], which Python would silently read as ['ab'].
    if "' '" in text.replace(", ' '", "").replace("[' '", "") or "'\n" in text:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
