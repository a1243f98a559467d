"""JSON that keeps what a reply says: closed early, parsed leniently, or brought into a schema's shape."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rasteer.tasks.rules.prose import loop_start, sentence_ends
from rasteer.tasks.rules.scanning import CLOSER_OF
from rasteer.tasks.rules.schema import is_json
from rasteer.tasks.rules.syntax import without_trailing_commas

Schema = dict[str, Any]

_START = re.compile(r"""\{\s*["'\w}]|\[\s*["{\[\d-]""")
_TOKEN = re.compile(r'(?P<string>"(?:\\.|[^"\\])*")|(?P<unclosed>".*)|[{}\[\],]', re.DOTALL)
_STRING_MEMBER = re.compile(r'^(\s*"[^"\n]+": ")(.*".*)"([.,]?)$', re.MULTILINE)
_STRAY_FULL_STOP = re.compile(r'(?<=")\.(?=\s*[}\]])')
_REPEATED_DIGIT = re.compile(r"(\d)\1{11}")
_BARE_KEY = re.compile(r"(?<=[{,])(\s*)(\w+)(?=\s*:)")
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def json_start(text: str) -> int | None:
    """A citation such as [1] is no JSON, so a list counts only at the start of a line."""
    starts = (opening.start() for opening in _START.finditer(text))
    return next((at for at in starts if text[at] == "{" or not text[:at].rpartition("\n")[2].strip()), None)


def closed_early(text: str) -> list[str]:
    """Valid JSON that begins as `text` does and is closed after one of its values, the longest first."""
    escaped = _STRING_MEMBER.sub(_with_escaped_quotes, text)
    for reading in (text, _STRAY_FULL_STOP.sub("", escaped), _from_python(text)):
        if closed := [
            candidate for candidate in _closings(without_trailing_commas(reading)) if _is_sound(candidate)
        ]:
            return closed[::-1]
    return []


def _closings(text: str) -> Iterator[str]:
    # For each bracket that is open, what closes it in the reply's own layout.
    closers: list[str] = []
    for token in _TOKEN.finditer(text):
        mark, start = token.group(), token.start()
        if mark in CLOSER_OF:
            line = text[:start].rpartition("\n")[2]
            indent = line[: len(line) - len(line.lstrip())]
            closers.insert(0, (f"\n{indent}" if text.startswith("\n", token.end()) else "") + CLOSER_OF[mark])
        elif token.lastgroup == "unclosed":
            if end := _string_end(mark):
                yield _one_line_strings(text[:start] + mark[:end].rstrip(":") + '"') + "".join(closers)
        elif token.lastgroup is None:
            body = _one_line_strings(text[:start])
            if mark != "," and len(closers) == 1 and is_json(body + mark):
                yield body + mark
                return
            yield body.rstrip().removesuffix(",") + "".join(closers)
            if mark != "," and not (closers := closers[1:]):
                return
    if text.rstrip().endswith(('"', "]", "}")):
        yield _one_line_strings(text.rstrip()) + "".join(closers)


def _string_end(unclosed: str) -> int | None:
    """Where to close a string that was cut off: after its whole sentences, and short of any loop."""
    loop = loop_start(unclosed)
    ends = [end for end in sentence_ends(unclosed) if loop is None or end <= loop]
    if ends or loop is None:
        return max(ends, default=None)
    # A real number may repeat a digit, so a shorter cut would teach the model to end those early.
    digits = _REPEATED_DIGIT.match(unclosed, loop - 1)
    return digits.end() if digits else len(unclosed[:loop].rstrip(", "))


def _one_line_strings(text: str) -> str:
    return _TOKEN.sub(lambda token: token.group().replace("\n", "\\n"), text)


def _with_escaped_quotes(member: re.Match[str]) -> str:
    return member[1] + json.dumps(member[2], ensure_ascii=False)[1:] + member[3].strip(".")


def _from_python(text: str) -> str:
    """Single quotes, True and None, or keys without quotes."""
    literal = text[: text.rfind(CLOSER_OF[text[0]]) + 1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return dumped_like(text, ast.literal_eval(literal))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _BARE_KEY.sub(r'\1"\2"', text)


def _is_sound(text: str) -> bool:
    """A key that comes twice is valid JSON, but it is a loop."""
    if not is_json(text):
        return False
    objects: list[list[tuple[str, object]]] = []
    json.loads(text, object_pairs_hook=objects.append)
    return all(len(dict(pairs)) == len(pairs) for pairs in objects)


def dumped_like(model: str, value: object) -> str:
    """In the layout of `model`, which is JSON that the model wrote."""
    indented = re.match(r"\s*[{\[]\n([ \t]*)", model)
    return json.dumps(value, ensure_ascii=False, indent=indented[1] if indented else None)


def usual_shapes(passing: Sequence[str]) -> list[tuple[Schema, str]]:
    """What an opaque rule seems to want: the commonest shapes of passing replies, each with an example."""
    shaped = [(json.dumps(_shape(json.loads(reply))), reply) for reply in passing if is_json(reply)]
    commonest = Counter(shape for shape, _ in shaped).most_common(3)
    return [(json.loads(shape), dict(shaped)[shape]) for shape, _ in commonest]


def _shape(value: object) -> Schema:
    if isinstance(value, dict):
        return {"properties": {key: _shape(item) for key, item in value.items()}, "required": list(value)}
    if isinstance(value, list) and value:
        return {"type": "array", "items": _shape(value[0])}
    return {"type": _TYPES.get(type(value), "null")}


def conformed(value: Any, schema: Any, root: Schema) -> Any:
    """`value`, nearer to `schema`. Nothing is made up, so it may still not fit."""
    schema = _resolved(schema, root)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return _listed(value, schema["enum"])
    if "properties" in schema:
        return _as_object(value, schema, root)
    kinds = schema.get("type", [])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if isinstance(value, dict) and len(value) == 1 and kinds and "object" not in kinds:
        return conformed(next(iter(value.values())), schema, root)
    if "array" in kinds:
        items = value if isinstance(value, list) else [value]
        return [conformed(item, schema.get("items"), root) for item in items[: schema.get("maxItems")]]
    return _as_scalar(value, kinds)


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


def _listed(value: object, choices: list[object]) -> object:
    """The choice that the value names, if it names only one."""
    named = [c for c in choices if re.search(rf"(?<!\w){re.escape(str(c))}(?!\w)", str(value), re.IGNORECASE)]
    return named[0] if value not in choices and len(named) == 1 else value


def _as_object(value: object, schema: Schema, root: Schema) -> dict[str, object]:
    """A required key that is missing takes over a value whose key the schema does not know."""
    properties = schema["properties"]
    required = schema.get("required") or list(properties)[:1]
    if isinstance(value, dict) and len(value) == 1 and not set(value) & set(properties):
        (inner,) = value.values()
        value = inner if isinstance(inner, dict) else value
    given = value if isinstance(value, dict) else {"": value}
    spelled = {_plain_key(key): key for key in properties}
    names = {key: spelled.get(_plain_key(key)) for key in given}
    missing = [key for key in required if key not in names.values()]
    members = {}
    for key, item in given.items():
        if name := names[key] or (missing.pop(0) if missing else None):
            members[name] = conformed(item, properties.get(name), root)
    for name in missing:
        wanted = _resolved(properties.get(name), root)
        if wanted.keys() & {"const", "default"}:
            members[name] = wanted.get("const", wanted.get("default"))
    return members


def _plain_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key).casefold()


def _as_scalar(value: object, kinds: list[str]) -> object:
    if _TYPES.get(type(value), "null") in kinds or isinstance(value, dict):
        return value
    if "string" in kinds and value is not None:
        items = value if isinstance(value, list) else [value]
        return value if any(isinstance(item, dict) for item in items) else ", ".join(map(str, items))
    if "boolean" in kinds:
        return {"true": True, "yes": True, "false": False, "no": False}.get(
            str(value).lower().strip(" ."), value
        )
    if {"number", "integer"} & set(kinds) and len(numbers := _NUMBER.findall(str(value))) == 1:
        number = numbers[0].replace(",", "")
        return float(number) if "." in number else int(number)
    return value
