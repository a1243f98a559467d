"""JSON with the values that a reply has: read leniently, or brought into a schema's shape."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from rasteer.scoring.content import json_values
from rasteer.tasks import Prompt
from rasteer.tasks.rules.scanning import CLOSER_OF
from rasteer.tasks.rules.schema import is_json
from rasteer.tasks.rules.syntax import without_trailing_commas
from rasteer.tasks.values import python_literal

Schema = dict[str, Any]
# A schema, and a reply that shows how the model lays it out, or "".
JsonShape = tuple[Schema, str]
Shorten = Callable[[str], str | None]

_START = re.compile(r"""\{\s*["'\w}]|\[\s*["{\[\d-]""")
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|(?P<unclosed>".*)|(?P<comma>,(?=\s*(?:"|\Z)))|.', re.DOTALL)
_QUOTED_WORD = re.compile(r"""["'`](\w+)["'`]""")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def json_start(text: str) -> int | None:
    """A citation such as [1] is no JSON, so a list counts only at the start of a line."""
    starts = (opening.start() for opening in _START.finditer(text))
    return next((at for at in starts if text[at] == "{" or not text[:at].rpartition("\n")[2].strip()), None)


def json_edits(
    text: str, ended: bool, shapes: Sequence[JsonShape], shorten: Shorten
) -> Iterator[tuple[str, bool]]:
    """Edits of a text that opens with JSON, each with whether it has all the values.

    Members are dropped only if a shape has no place for them, and each of its places is filled.
    """
    readings = [*_readings(text, ended, shorten), (_from_python(text), True)]
    read, is_whole = next((one for one in reversed(readings) if _is_sound(one[0])), ("", False))
    if not read:
        return
    if is_whole:
        yield read, True
    value = json.loads(read)
    for schema, _ in shapes:
        if is_whole:
            yield _dumped_like(read, _conformed(value, schema, schema, drop=False)), True
        keys = _resolved(schema, schema).get("properties", {})
        if is_whole or (keys and isinstance(value, dict) and keys.keys() <= value.keys()):
            yield _dumped_like(read, _conformed(value, schema, schema, drop=True)), False


def wrapped(prose: str, shapes: Sequence[JsonShape]) -> Iterator[str]:
    """The whole text as the value of a shape's one key."""
    for schema, layout in shapes:
        if len(keys := list(_resolved(schema, schema).get("properties", ()))) == 1:
            yield _dumped_like(layout, _conformed({keys[0]: prose}, schema, schema, drop=False))


def _readings(text: str, ended: bool, shorten: Shorten) -> Iterator[tuple[str, bool]]:
    """The text closed after each outermost member, and then, if it gets that far, the whole of it."""
    read, closers = "", ""
    for token in _TOKEN.finditer(text):
        mark = token.group()
        if token.lastgroup == "unclosed":
            if len(closers) == 1 and (cut := shorten(mark[1:].replace("\\n", "\n"))):
                yield read + '"' + cut.replace("\n", "\\n") + '"' + closers, False
            return
        if token.lastgroup == "comma" and len(closers) == 1:
            yield read + closers, False
        if mark in "{[":
            closers = CLOSER_OF[mark] + closers
        elif mark in "}]":
            mark, closers = closers[0], closers[1:]
        read += mark.replace("\n", "\\n") if mark[0] == '"' else mark
        if not closers:  # More JSON after it may be the real answer.
            yield without_trailing_commas(read), json_start(text[token.end() :]) is None
            return
    yield without_trailing_commas(read.rstrip() + closers), ended


def _from_python(text: str) -> str:
    """Single quotes, True and None."""
    value = python_literal(text[: text.rfind(CLOSER_OF[text[0]]) + 1])
    with suppress(ValueError, TypeError):  # JSON has no sets or bytes.
        return "" if value is None or '"' in text[:2] else _dumped_like(text, value)
    return ""


def _is_sound(text: str) -> bool:
    """A key that comes twice is valid JSON, but it is a loop."""
    if not is_json(text):
        return False
    objects: list[list[tuple[str, object]]] = []
    json.loads(text, object_pairs_hook=objects.append)
    return all(len(dict(pairs)) == len(pairs) for pairs in objects)


def _dumped_like(model: str, value: object) -> str:
    """In the layout of `model`, which is JSON that the model wrote."""
    indented = re.match(r"\s*[{\[]\n([ \t]*)", model)
    return json.dumps(value, ensure_ascii=False, indent=indented[1] if indented else None)


def usual_shapes(passing: Sequence[str]) -> list[JsonShape]:
    """What an opaque rule seems to want: the commonest shapes of passing replies, the largest first."""
    shaped = [(json.dumps(_shape(json.loads(reply))), reply) for reply in passing if is_json(reply)]
    commonest = [shape for shape, _ in Counter(shape for shape, _ in shaped).most_common(3)]
    return [(json.loads(shape), dict(shaped)[shape]) for shape in sorted(commonest, key=len, reverse=True)]


def named_keys(prompt: Prompt) -> list[JsonShape]:
    """If no reply passes, the shape is the words in quotes in a prompt that asks for JSON."""
    asked = " ".join([prompt.text, *(turn.get("content") or "" for turn in prompt.messages)])
    keys = _QUOTED_WORD.findall(asked) if "json" in asked.lower() else []
    kinds: list[Schema] = [{}, {"type": "string"}, {"type": "number"}] if keys else []
    return [({"properties": dict.fromkeys(keys, kind)}, "") for kind in kinds]


def _shape(value: object) -> Schema:
    if isinstance(value, dict):
        return {"properties": {key: _shape(item) for key, item in value.items()}}
    if isinstance(value, list) and value:
        return {"type": "array", "items": _shape(value[0])}
    return {"type": _TYPES.get(type(value), "null")}


def _conformed(value: Any, schema: Any, root: Schema, drop: bool) -> Any:
    """`value`, nearer to `schema`. Only the spelling and type of a value change, so it may still not fit."""
    schema = _resolved(schema, root)
    kinds = schema.get("type", [])
    if isinstance(value, dict):
        properties = schema.get("properties", {})
        members = _renamed(value, properties)
        is_filled = bool(properties) and properties.keys() <= members.keys()
        return {
            key: _conformed(item, properties.get(key), root, drop)
            for key, item in members.items()
            if key in properties or not (drop and is_filled)
        }
    if isinstance(value, list):
        return [_conformed(item, schema.get("items"), root, drop) for item in value]
    if "enum" in schema:
        spelled = [one for one in schema["enum"] if str(one).casefold() == str(value).casefold().rstrip(".")]
        return spelled[0] if len(spelled) == 1 else value
    if value is None or not kinds or _TYPES[type(value)] in kinds:
        return value
    if "array" in kinds:
        return [value]
    if "string" in kinds:
        return json.dumps(value)
    # Only a string that spells its number or truth value exactly: "1.000" may mean a thousand.
    is_exact = isinstance(value, str) and is_json(value) and json_values(value) == [value]
    return json.loads(value) if is_exact else value


def _resolved(schema: Any, root: Schema) -> Schema:
    """Pydantic writes a nested model as a `$ref`, and an optional field as an `anyOf`."""
    if not isinstance(schema, dict):
        return {}
    schema = next(iter(schema.get("anyOf") or schema.get("oneOf") or ()), schema)
    if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#/"):
        path, schema = schema["$ref"].split("/")[1:], root
        for key in path:
            schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _renamed(value: dict[str, Any], properties: Schema) -> dict[str, Any]:
    """Keys as the schema spells them. If just one key is wrong, it becomes the one that is missing.

    That is only for text, since a number or a truth value means what its key says: {"denied": true}.
    """
    spelled = {_plain_key(key): key for key in properties if key not in value}
    names = {key: spelled.pop(_plain_key(key), key) for key in value}
    unknown = [key for key, name in names.items() if name not in properties]
    if len(unknown) == len(spelled) == 1 and isinstance(text := value[unknown[0]], str) and not is_json(text):
        (names[unknown[0]],) = spelled.values()
    return {names[key]: item for key, item in value.items()}


def _plain_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key).casefold()
