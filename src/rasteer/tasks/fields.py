"""The names of a row's fields, and `--column`, which reads a field from a column of another name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.values import as_thumb, brief, decoded, is_blank

PROMPT_FIELDS = ("prompt", "messages", "chosen", "conversations", "instruction", "preferred_output")
ANSWER_FIELDS = ("answer", "label", "completion", "target", "chosen")
OPTIONAL_FIELDS = ("distractors", "group", "split", "system", "tools", "rejected")
EXPECTED_FIELDS = ("answers", "ideal", "ground_truth", "expected", "expected_output")
# What stands beside the messages in a request, and changes what the model is fed.
CONTEXT_FIELDS = (
    *("system", "instructions", "system_instruction", "system_prompt", "config", "tools", "functions"),
    *("parallel_tool_calls", "previous_response_id", "conversation", "cached_content", "tool_config"),
)
# A table with one of these columns may be a log, though it has no column named prompt or messages.
_LOG_FIELDS = (
    *("input", "inputs", "request", "body", "contents", "chat", "query", "custom_id", "attributes"),
    *("attributes.llm.input_messages", "resourcespans", "resourcelogs", "proxy_server_request"),
)
_SHAPE_A_PROMPT = (*PROMPT_FIELDS, "system", "tools", "functions", "input", "context", "history")
_LAYOUT_FIELDS = (
    *("answers", "validate", "conversation_id"),
    *("input", "context", "output", "response", "history", "kto_tag"),
    *("functions", "parallel_tool_calls", "non_preferred_output"),
)
FIELDS = frozenset((*PROMPT_FIELDS, *ANSWER_FIELDS, *OPTIONAL_FIELDS, *_LAYOUT_FIELDS))
HOW_TO_MAP = "For columns of other names, pass --column prompt=NAME --column answer=NAME."

Fields = dict[str, Any]
# A source's records, each with words that say where it is.
Records = Iterator[tuple[object, str]]
ColumnOption = Mapping[str, str] | Iterable[str] | None


class TableRow(Fields):
    """A record from a table, whose cells hold lists and objects as text."""


def field_name(key: object) -> str:
    """A key or header cell, without its letter case and padding."""
    return str(key).replace("\ufeff", "").replace("\u200b", "").strip().lower()


@lru_cache(maxsize=1024)
def _bare(key: object) -> str:
    return field_name(key).replace("_", "")


@lru_cache(maxsize=64)
def _bare_names(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(_bare, names))


class Keys:
    """An object's values by name, in snake case or camel case. A blank value counts as absent.

    The object may be JSON text. Anything that is no object has no keys.
    """

    __slots__ = ("_values", "mapping")

    def __init__(self, value: object) -> None:
        value = value if isinstance(value, dict) else decoded(value)
        self.mapping: Mapping[str, Any] = value if isinstance(value, (dict, Mapping)) else {}
        self._values = {_bare(key): item for key, item in self.mapping.items()}

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, *names: str) -> Any:
        """The value of the first of these names that has one, or None."""
        for name in names:
            if (value := self._values.get(_bare(name))) is not None and not is_blank(value):
                return value
        return None

    def at(self, *paths: str) -> Any:
        """As `get`, for dotted paths."""
        for path in paths:
            first, _, rest = path.partition(".")
            value = self.get(first)
            if (value := Keys(value).at(rest) if rest and value is not None else value) is not None:
                return value
        return None

    def is_given(self, *names: str) -> bool:
        """Whether the object has any of these keys, even with a blank value."""
        return not _bare_names(names).isdisjoint(self._values)

    def others(self, names: tuple[str, ...]) -> list[tuple[str, Any]]:
        excluded = _bare_names(names)
        pairs = ((key, item) for key, item in self.mapping.items() if _bare(key) not in excluded)
        return [(field_name(key), item) for key, item in pairs if not is_blank(item)]


def merge_fields(pairs: Iterable[tuple[object, object]]) -> Fields:
    fields: Fields = {}
    for key, value in pairs:
        name = field_name(key)
        if is_blank(fields.get(name)):
            fields[name] = value
        elif name in FIELDS and not is_blank(value) and value != fields[name]:
            raise InputError(f"{name} is given twice, with different values.")
    return fields


def has(fields: Fields, *names: str) -> bool:
    """Whether any of these fields has a value."""
    for name in names:  # noqa: SIM110 (every row calls this dozens of times, and a generator is slower)
        if not is_blank(fields.get(name)):
            return True
    return False


def has_prompt(fields: Fields) -> bool:
    return has(fields, "prompt", "messages")


def without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def listed_names(fields: Iterable[str]) -> str:
    return ", ".join(map(brief, list(fields)[:20])) or "none"


@dataclass(frozen=True)
class Columns:
    """(field, column) pairs. A column may be a path into nested objects, such as `vars.question`."""

    pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, option: ColumnOption) -> "Columns":
        if isinstance(option, Mapping):
            option = [f"{field}={name}" for field, name in option.items()]
        pairs: dict[tuple[str, str], None] = {}
        for text in [option] if isinstance(option, str) else option or ():
            field, _, name = map(field_name, str(text).partition("="))
            if not field or not name:
                raise InputError(f"--column takes FIELD=NAME, as in prompt=question, not {brief(text)}.")
            if field not in FIELDS:
                raise InputError(
                    f"--column {text}: {brief(field)} is not a field. The field comes first, and is one of "
                    f"prompt, messages, answer, {', '.join(OPTIONAL_FIELDS)} and the like."
                )
            if field != "distractors" and any(field == other and name != column for other, column in pairs):
                raise InputError(f"--column names two columns for {field}. Keep one.")
            pairs[field, name] = None
        return cls(tuple(pairs))

    @cached_property
    def known(self) -> frozenset[str]:
        """The columns that are read."""
        return FIELDS.union(self._sources(FIELDS), ["__expected"])

    @cached_property
    def _prompts(self) -> frozenset[str]:
        return self._sources(PROMPT_FIELDS).union(PROMPT_FIELDS, _LOG_FIELDS)

    def _sources(self, fields: Iterable[str]) -> frozenset[str]:
        names = [name for field, name in self.pairs if field in fields]
        return frozenset((*names, *(re.split(r"[.\[]", name)[0] for name in names)))

    def is_header(self, names: Iterable[object]) -> bool:
        return any(field_name(name) in self._prompts for name in names)

    def is_wide_header(self, names: Iterable[str]) -> bool:
        """Whether it names two known columns. A lone "Conversations" or "Prompt" may be a title."""
        return len(self.known.intersection(names)) > 1

    def finds_prompt(self, record: Fields) -> bool:
        """Whether a record has a prompt as it stands, and so is one row whatever lists it holds."""
        nested = (_look_up(record, name) for field, name in self.pairs if field in PROMPT_FIELDS)
        return any(field_name(key) in PROMPT_FIELDS for key in record) or any(nested)

    def rename(self, fields: Fields) -> Fields:
        """A named column replaces whatever else would have been read as its field."""
        if not self.pairs:
            return fields
        named: dict[str, list[object]] = {}
        context: Fields = {}
        for field, name in self.pairs:
            if values := _look_up(fields, name):
                named.setdefault(field, []).extend(values)
            elif field in (*PROMPT_FIELDS, *ANSWER_FIELDS):
                raise InputError(
                    f"--column {field}={name} names no column here; the row has {listed_names(fields)}."
                )
            if field in ("prompt", "messages"):
                context = _context_beside(fields, name)
        # promptfoo's assertions are known by their column's name.
        replaced = [name for pair in self.pairs for name in pair if not name.startswith("__expected")]
        if "prompt" in named or "messages" in named:
            replaced += ["prompt", "messages", "conversations"]
        if "answer" in named:
            # A thumbs up or down beside the answer is a rating of it, which must not be lost.
            is_rating = as_thumb(fields.get("label"), digits=False) is not None
            replaced += ["completion", "target", "chosen", *([] if is_rating else ["label"])]
        return without(context | fields, *replaced) | {
            field: values[0] if len(values) == 1 else [value for value in values if not is_blank(value)]
            for field, values in named.items()
        }

    def unmatched(self, fields: Fields) -> set[tuple[str, str]]:
        return {(field, name) for field, name in self.pairs if not _look_up(fields, name)}

    @cached_property
    def displaces_label(self) -> bool:
        """Whether the answer comes from another column, and nothing says what `label` is."""
        return "answer" in dict(self.pairs) and "label" not in self._sources(FIELDS)

    @property
    def answer_is_logged(self) -> bool:
        """Whether the answer's column is a model's own output, and not a correction of it."""
        return dict(self.pairs).get("answer") in ("response", "output", "reply", "completion")

    def for_prompts(self, fields: Fields) -> "Columns":
        """The pairs that shape a prompt, and that name a column of this record."""
        pairs = [pair for pair in self.pairs if pair[0] in _SHAPE_A_PROMPT and _look_up(fields, pair[1])]
        return Columns(tuple(pairs))


def _look_up(value: Any, path: str) -> list[object]:
    """The value at `path` in a list, or an empty list. `a.0.b` and `a[-1].b` reach into lists."""
    value = decoded(value)
    if not isinstance(value, Mapping) or path not in value:
        path = re.sub(r"\[(-?\d+)\]", r".\1", path)
    if isinstance(value, list | tuple):
        first, dot, rest = path.partition(".")
        if not re.fullmatch(r"-?\d{1,9}", first) or not -len(value) <= int(first) < len(value):
            return []
        return _look_up(value[int(first)], rest) if dot else [value[int(first)]]
    items = {field_name(key): item for key, item in value.items()} if isinstance(value, Mapping) else {}
    if path in items:
        return [items[path]]
    # A key may itself hold dots, as a span's attributes do.
    keys = [key for key in items if path.startswith(f"{key}.")]
    return next(filter(None, (_look_up(items[key], path[len(key) + 1 :]) for key in keys)), [])


def _context_beside(fields: Fields, path: str) -> Fields:
    """The tools and instructions in the objects on the way to a nested prompt."""
    parents = [_look_up(fields, path[: dot.start()]) for dot in re.finditer(r"[.\[]", path)]
    owners = [Keys(parent[0]) for parent in parents if parent]
    return {name: keys.get(name) for keys in owners for name in CONTEXT_FIELDS if name in keys}
