"""Comparing replies as JSON values, whatever their key order or spacing."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from unicodedata import normalize

from rasteer.scoring.base import Scorer, TokenCount
from rasteer.scoring.exact import Exact

_DECODER = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal)
_OPENING = re.compile(r"[{\[]")


@dataclass(frozen=True)
class JsonValues:
    answer: str
    whole: bool

    def judge(self, text: str, ended: bool) -> bool | None:
        if ended:
            as_text = Exact(self.answer, self.whole)
            return same_values(self.answer, text, self.whole) or as_text.judge(text, True)
        return None if self.answer.lstrip().startswith(text.lstrip()[:1]) else False

    def room(self, tokens_in: TokenCount) -> int:
        # An indented value takes about three times the tokens of a compact one.
        return 3 * tokens_in(self.answer) + 8

    def label(self, text: str) -> str:
        return json.dumps(_parts(text), sort_keys=True, default=float)


def by_value(answer: str, whole: bool) -> Scorer:
    """An answer that holds no JSON is compared as text."""
    return (JsonValues if holds_json(answer) else Exact)(answer, whole)


def holds_json(text: str) -> bool:
    return any(kind == "value" for kind, _ in _parts(text))


def same_values(answer: str, reply: str, whole: bool) -> bool:
    """Text around the values, such as a fence, must agree but for spaces.

    Unless the reply must be `whole`, anything may follow the answer's last value.
    """
    wanted, given = _parts(answer), _parts(reply, whole)
    return wanted == (given if whole else given[: len(wanted)])


def _parts(text: str, whole: bool = True) -> list[tuple[str, Any]]:
    """The objects and arrays in `text`, and the words between them; or else its one number or string."""
    text = normalize("NFC", text.strip())
    if (parsed := _value_at(text, 0)) and (parsed[1] == len(text) or not (whole or _OPENING.match(text))):
        return [("value", parsed[0])]
    parts: list[tuple[str, Any]] = []
    done = 0
    for opening in _OPENING.finditer(text):
        if opening.start() >= done and (parsed := _value_at(text, opening.start())):
            parts += [("text", text[done : opening.start()].split()), ("value", parsed[0])]
            done = parsed[1]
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
        return {_comparable(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, str):
        return normalize("NFC", value)
    return (value,) if isinstance(value, bool) else value
