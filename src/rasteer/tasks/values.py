"""Cells and JSON values, as text or as plain JSON data."""

import ast
import datetime
import io
import json
import math
import re
import reprlib
import tokenize
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.limits import TOO_DEEP, check_row_size

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_MAYBE_DATA = re.compile(r"""\s*"?[\[{]""")
_TURNS_IN_CELL = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*\Z"""
    r"""|\s*\[?\s*\{\s*["']from["']\s*:\s*["'](gpt|human|system)["'].*[}\]]\s*\Z""",
    re.DOTALL,
)
_THUMBS = dict.fromkeys(("up", "like", "liked", "👍"), True)
_THUMBS |= dict.fromkeys(("down", "dislike", "disliked", "👎"), False)


class Numeral(str):
    """A JSON number as it was written, so that the answer 1.50 is not read as 1.5."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is unknown. That is an error only in a column that is used."""

    reason: str


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(pairs)
    for key, value in pairs if len(unique) < len(pairs) else ():
        if unique[key] != value:
            raise InputError(f"{brief(key)} is given twice, with different values.")
    return unique


# Not strict, since people type real tabs inside strings.
DECODER = json.JSONDecoder(
    parse_float=Numeral, parse_int=Numeral, object_pairs_hook=_unique_keys, strict=False
)


def brief(value: object) -> str:
    """A value quoted for a message: short, and on one line."""
    return _BRIEF.repr(str(value) if isinstance(value, str) else value)


def is_blank(value: object) -> bool:
    if isinstance(value, (str, list, tuple, dict)):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def listed(value: Any) -> list[Any]:
    """The items of a list, or else the lone value."""
    return list(value) if isinstance(value, list | tuple) else [value]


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


def as_flag(value: object, digits: bool = True) -> bool | None:
    """True or false as any format spells it, with `digits` also as 1 or 0; None for anything else."""
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    numbers = {"1": True, "1.0": True, "0": False, "0.0": False} if digits else {}
    return {"true": True, "false": False, **numbers}.get(text)


def as_thumb(value: object, digits: bool = True) -> bool | None:
    """A thumbs up or down as logs spell it, with `digits` also as 1 and as 0 or -1; otherwise None."""
    word = re.sub(r"thumbs?|vote|[\s_-]", "", value.lower()) if isinstance(value, str) else ""
    if word in _THUMBS:
        return _THUMBS[word]
    return False if digits and str(value) in ("-1", "-1.0") else as_flag(value, digits)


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
    if isinstance(value, Unreadable):
        raise InputError(f"{name} {value.reason}")
    if not isinstance(value, str):
        return value
    try:
        data = DECODER.decode(value)
    except RecursionError as error:
        raise InputError(TOO_DEEP) from error
    except json.JSONDecodeError as error:
        data = python_literal(value)
        if data is None:
            raise InputError(f"{name} is not valid JSON ({error.msg}): {brief(value)}.") from error
    check_row_size(data)
    return data


def decoded(value: Any) -> Any:
    """As `unpack`, for a value that may just as well be plain text. Anything that does not decode is kept."""
    if not isinstance(value, str) or not _MAYBE_DATA.match(value):
        return value
    try:
        data = unpack(value, "a cell")
    except InputError:
        return value
    # Some exporters write JSON text as a JSON string once more.
    return decoded(data) if isinstance(data, str) else data


def turns_in_cell(value: object, name: str) -> Any:
    """A table's cell may hold a list of turns where text is allowed too."""
    return unpack(value, name) if isinstance(value, str) and _TURNS_IN_CELL.match(value) else value


def python_literal(text: str) -> Any:
    """The value that the text spells in Python, or None."""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    # NumPy prints ['a' 'b'], which Python silently reads as ['ab'].
    tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
    kinds = (token.type for token in tokens if token.type != tokenize.NL)
    return None if (tokenize.STRING, tokenize.STRING) in pairwise(kinds) else value
