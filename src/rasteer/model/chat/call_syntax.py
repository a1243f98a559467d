"""The syntaxes in which chat templates write a tool call, each learnt from a template's own rendering.

A template is shown a made-up call, once and twice over. What it writes around the names and values is its
markup, from which the patterns here are made. transformers' `parse_response` would need those patterns
written by hand, in a `response_template` that few tokenizers have.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from rasteer.model.chat.literals import bare_text, parse_literal, typed
from rasteer.tasks import Message
from rasteer.tasks.calls import Call, schema_of_part

# Made-up names and values, which no template escapes or gives a meaning.
TOOL_NAME, _KEY, _LAST_KEY, _TEXT, _LAST_TEXT = "Zq7tool", "Zq7key", "Zq7last", "Zq7text", "Zq7value"
_TEXTS, _NUMBERS = {_KEY: _TEXT, _LAST_KEY: _LAST_TEXT}, {_KEY: 70707, _LAST_KEY: 80808}

_NAME = r"[\w$@][\w./-]*(?: [\w./-]+)*?"
# What differs from call to call: an id, an index, or a name that is written a second time.
_VARYING = re.compile(r"\w*Zq7\w*|\d+")
# Within one value. Without a limit, a reply that loops over malformed pairs would take seconds to refuse.
_MOST_FALSE_ENDINGS = 16

# What the template writes for so many calls with these arguments; "" if it refuses them.
Write = Callable[[Message, int], str]
Schemas = dict[str, Message]


class CallSyntax(Protocol):
    opening: re.Pattern[str]

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[Call, re.Match[str]]:
        """The call at `start`, and the markup after it, whose group `next` is set if another follows.

        Raises ValueError if the call is malformed.
        """


def learn_syntax(write: Write) -> CallSyntax | None:
    """None if the template writes no calls, or none that can be read."""
    for syntax in (CallAsObject, NameThenObject, NameThenPairs):
        with suppress(ValueError):
            return syntax(write)
    return None


class CallAsObject:
    """{"name": "f", "arguments": {"a": 1}}, under any keys, as Hermes, Llama 3 and Granite write it."""

    def __init__(self, write: Write) -> None:
        once, twice = write(_TEXTS, 1), write(_TEXTS, 2)
        found = _find_object(once, self._is_call)
        self._parse = found.parse
        self._name_path, self._arguments_path = (_path_to(part, found.value) for part in (TOOL_NAME, _TEXTS))
        between = None
        with suppress(ValueError):
            rest = twice[_find_object(twice, self._is_call).end :]
            between = rest[: _find_object(rest, self._is_call).start]
        self.opening = _opening(once[: found.start])
        self._ending = re.compile(_ending(between, once[found.end :]))

    @staticmethod
    def _is_call(value: Any) -> bool:
        return bool(_path_to(TOOL_NAME, value) and _path_to(_TEXTS, value))

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[Call, re.Match[str]]:
        value, ending = _literal_until(self._ending, text, start, self._parse)
        name, arguments = (_follow(path, value) for path in (self._name_path, self._arguments_path))
        return _checked(name, json.loads(arguments) if isinstance(arguments, str) else arguments), ending


class NameThenObject:
    """f[ARGS]{"a": 1}, as Mistral, DeepSeek V3 and gpt-oss write it."""

    def __init__(self, write: Write) -> None:
        once, twice = write(_TEXTS, 1), write(_TEXTS, 2)
        found = _find_object(once, lambda value: value == _TEXTS)
        self._parse = found.parse
        opening, gap = once[: found.start].split(TOOL_NAME, 1)
        self.opening = _opening(opening)
        self._name = re.compile(rf"(?P<name>{_NAME})\s*{_pattern(gap)}\s*(?=\{{)")
        between = _up_to_next_call(twice, once[found.start : found.end])
        self._ending = re.compile(_ending(between, once[found.end :]))

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[Call, re.Match[str]]:
        name = _match(self._name, text, start)
        arguments, ending = _literal_until(self._ending, text, name.end(), self._parse)
        return _checked(name["name"], arguments), ending


class _Pair(NamedTuple):
    """The markup from a key to its value, and from the value to the next key, next call or end."""

    assign: re.Pattern[str]
    ending: re.Pattern[str]


class NameThenPairs:
    """Each argument's key and value in turn: in tags, as Qwen3-Coder and GLM write them, or f(a=1)."""

    def __init__(self, write: Write) -> None:
        def write_unquoted(arguments: Message, count: int) -> str:
            """Some templates quote numbers too, where their models do not."""
            return re.sub(r"""(["'])(70707|80808)\1""", r"\2", write(arguments, count))

        opening, gap, assign, *_ = _markup(write(_TEXTS, 1), _TEXTS)
        self.opening = _opening(opening)
        self._is_typed = assign != _markup(write(_NUMBERS, 1), _NUMBERS)[2]
        data_assign = _markup(write_unquoted(_NUMBERS, 1), _NUMBERS)[2]
        quote = assign.removeprefix(data_assign) if assign.startswith(data_assign) else ""
        self._quote = quote if len(quote) > 1 else ""
        key = rf"\s*(?P<key>{_NAME})(?=\s*(?:{_pattern(assign)}|{_pattern(data_assign)}))"
        self._text = self._pair(write, _TEXTS, key)
        self._data = self._pair(write_unquoted, _NUMBERS, key) if assign != data_assign else None
        empty = write({}, 1).partition(TOOL_NAME)[2]
        ending = _ending(_between_empty_calls(write({}, 2), empty.count(TOOL_NAME)), empty)
        self._name = re.compile(rf"(?P<name>{_NAME})\s*(?:{_pattern(gap)}{key}|{ending})")

    @staticmethod
    def _pair(write: Write, arguments: Message, key: str) -> _Pair:
        _, _, assign, separator, _, closing = _markup(write(arguments, 1), arguments)
        between = _up_to_next_call(write(arguments, 2), str(arguments[_LAST_KEY]))
        # Space beside a value is the value's own, but for just what the template puts there.
        after, before = assign[len(assign.rstrip()) :], separator[: -len(separator.lstrip()) or None]
        return _Pair(
            re.compile(rf"\s*{_pattern(assign)}(?:{after})?"),
            re.compile(rf"(?:{before})?(?:{_pattern(separator) or before}{key}|{_ending(between, closing)})"),
        )

    def read(self, text: str, start: int, schemas: Schemas) -> tuple[Call, re.Match[str]]:
        markup = _match(self._name, text, start)
        name, arguments = markup["name"], {}
        root = schemas.get(name, {})
        while key := markup["key"]:
            value, markup = self._value(text, markup.end())
            is_bare = isinstance(value, str) and not self._is_typed
            arguments[key] = typed(value, schema_of_part(root, key, root), root) if is_bare else value
        return Call(name, arguments), markup

    def _value(self, text: str, start: int) -> tuple[Any, re.Match[str]]:
        if self._data:
            with suppress(ValueError):
                begin = _match(self._data.assign, text, start).end()
                parse = partial(parse_literal, quote=self._quote)
                return _literal_until(self._data.ending, text, begin, parse, _MOST_FALSE_ENDINGS)
        begin = _match(self._text.assign, text, start).end()
        return _literal_until(self._text.ending, text, begin, bare_text)


def _markup(text: str, arguments: Message) -> list[str]:
    """The text before, between and after the made-up name, keys and values."""
    pieces = []
    for part in (TOOL_NAME, *(str(part) for pair in arguments.items() for part in pair)):
        piece, text = text.split(part, 1)
        pieces.append(piece)
    return [*pieces, text]


def _up_to_next_call(twice: str, last_value: str) -> str | None:
    """None if the template writes only one call in a turn."""
    if twice.count(last_value) != 2:
        return None
    # The name may be written again where its call closes.
    _, between, closing = twice.split(last_value)
    return TOOL_NAME.join(between.split(TOOL_NAME)[: closing.count(TOOL_NAME) + 1])


def _between_empty_calls(twice: str, repeats: int) -> str | None:
    """`repeats` is how many more times a call's name is written after the first."""
    pieces = twice.split(TOOL_NAME)
    return TOOL_NAME.join(pieces[1 : repeats + 2]) if len(pieces) == 2 * repeats + 3 else None


def _pattern(markup: str) -> str:
    """Matches `markup` with any spacing between its words, and any id or index in it."""
    return r"\s*".join(r"[\w.-]+".join(map(re.escape, _VARYING.split(word))) for word in markup.split())


def _opening(markup: str) -> re.Pattern[str]:
    # Where the template writes nothing, the model may still write a token, as Llama does <|python_tag|>.
    return re.compile((_pattern(markup) or r"(?m:^)(?:<\|\w+\|>)?") + r"\s*")


def _ending(between: str | None, closing: str) -> str:
    """Matches the markup between two calls, as `next`, or that after the last."""
    more = "(?!)" if between is None else _pattern(between) + r"\s*(?=[\w{])"
    last = _pattern(closing) or r"\s*\Z"
    return f"(?P<next>{more})|{last}"


def _match(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if not (match := pattern.match(text, start)):
        raise ValueError("the markup is not the template's")
    return match


def _literal_until(
    ending: re.Pattern[str], text: str, start: int, parse: Callable[[str], Any], tries: int | None = None
) -> tuple[Any, re.Match[str]]:
    """A value may itself hold the markup that ends it, so it ends at the first place where it is whole."""
    for match in islice(ending.finditer(text, start), tries):
        with suppress(ValueError, RecursionError):
            return parse(text[start : match.start()]), match
    raise ValueError("the value is malformed, or never ends")


def _checked(name: object, arguments: object) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call has a name, and an object for its arguments")
    return Call(name, arguments)


class _Found(NamedTuple):
    start: int
    end: int
    value: Any
    parse: Callable[[str], Any]


def _find_object(text: str, is_wanted: Callable[[Any], bool]) -> _Found:
    """The first and outermost. Where the template writes JSON, nothing laxer is read as a call."""
    for start in _places("{", text):
        for end in _places("}", text):
            for parse in (json.loads, parse_literal):
                with suppress(ValueError):
                    if is_wanted(value := parse(text[start : end + 1])):
                        return _Found(start, end + 1, value, parse)
    raise ValueError("the template writes no such object")


def _places(character: str, text: str) -> Iterator[int]:
    return (at for at, other in enumerate(text) if other == character)


def _path_to(part: Any, value: Any) -> tuple[str, ...]:
    """The keys under which nested objects hold `part`, or its JSON as text. Empty if they do not."""
    for key, item in value.items() if isinstance(value, dict) else ():
        if item in (part, json.dumps(part)):
            return (key,)
        if path := _path_to(part, item):
            return (key, *path)
    return ()


def _follow(path: tuple[str, ...], value: Any) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
