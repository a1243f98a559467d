"""Rules for a reply that a program will parse: JSON and nothing else, and a JSON Schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rasteer.errors import InputError
from rasteer.storage import expanded, parse_json
from rasteer.tasks.files import read_text
from rasteer.tasks.rules.base import Rule
from rasteer.tasks.rules.syntax import Json, refuse_constant
from rasteer.tasks.rules.timing import TimedRule

_STRICT = json.JSONDecoder(parse_constant=refuse_constant)


def is_json(text: str) -> bool:
    try:
        _STRICT.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def json_within(text: str) -> Iterator[str]:
    """The text of each outermost object or array."""
    end = 0
    for opening in re.finditer(r"[{\[]", text):
        if opening.start() >= end:
            try:
                _, end = _STRICT.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                continue
            yield text[opening.start() : end]


class JsonOnly(Rule):
    """One JSON value, with no fence and no prose. A raw prompt may have begun it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def passes(self, prompt: str, output: str) -> bool:
        return is_json(Json().opening(prompt) + output)

    def clip(self, prompt: str, output: str) -> str:
        return Json().clip(prompt, output) if prompt else output


class Schema(TimedRule, JsonOnly):
    """`source` is the schema's JSON, or its file. No `$ref` is fetched from outside it."""

    def __init__(self, name: str, source: str, seconds: float) -> None:
        # Importing it takes a tenth of a second, which every command would pay.
        import jsonschema
        from referencing import Registry

        TimedRule.__init__(self, name, seconds)
        if is_inline(source):
            self.schema = _unwrapped(parse_json(source, "The schema"), name)
        else:
            self.schema = _unwrapped(parse_json(read_text(expanded(source)), source), name)
        try:
            kind = jsonschema.validators.validator_for(self.schema)
            kind.check_schema(self.schema)
        except (jsonschema.SchemaError, TypeError, AttributeError) as error:
            raise InputError(f"{name} is not a valid JSON Schema: {str(error).splitlines()[0]}.") from error
        if not set(self.schema) & set(kind.VALIDATORS):
            raise InputError(
                f"{name} has no keyword of JSON Schema, so any JSON would pass. Is it an example of a reply? "
                'A schema looks like {"type": "object", "required": ["answer"]}.'
            )
        self._validator = kind(self.schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)

    def passes(self, prompt: str, output: str) -> bool:
        text = Json().opening(prompt) + output
        return is_json(text) and self.timed(lambda: self._validator.is_valid(json.loads(text)), output)

    @property
    def specs(self) -> tuple[str, ...]:
        return (f"schema:{json.dumps(self.schema)}",)


def is_inline(source: str) -> bool:
    return source.lstrip().startswith("{")


def _unwrapped(schema: object, name: str) -> dict[str, Any]:
    """OpenAI's `response_format` keeps a schema under these keys, and a tool under `parameters`."""
    for key in ("response_format", "json_schema", "schema", "function", "parameters", "input_schema"):
        if isinstance(schema, dict) and isinstance(schema.get(key), dict) and "properties" not in schema:
            schema = schema[key]
    if not isinstance(schema, dict):
        raise InputError(f"{name} is not a JSON Schema: it must be an object.")
    return schema
