"""The names of a row's fields, and `--column`, which reads a field from a column of another name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.values import as_flag, brief, is_blank, unpack

PROMPT_FIELDS = ("prompt", "messages", "chosen", "conversations", "instruction", "preferred_output")
ANSWER_FIELDS = ("answer", "label", "completion", "target", "chosen")
OPTIONAL_FIELDS = ("distractors", "group", "split", "system", "tools", "rejected")
_LAYOUT_FIELDS = (
    *("input", "context", "output", "response", "history", "kto_tag"),
    *("functions", "parallel_tool_calls", "non_preferred_output"),
)
FIELDS = frozenset((*PROMPT_FIELDS, *ANSWER_FIELDS, *OPTIONAL_FIELDS, *_LAYOUT_FIELDS))
HOW_TO_MAP = "For columns of other names, pass --column prompt=NAME --column answer=NAME."

Fields = dict[str, Any]
ColumnOption = Mapping[str, str] | Iterable[str] | None


def field_name(key: object) -> str:
    """A key or header cell, without its letter case and padding."""
    return str(key).replace("\ufeff", "").replace("\u200b", "").strip().lower()


def has(fields: Fields, name: str) -> bool:
    return not is_blank(fields.get(name))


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
            if field != "distractors" and any(field == other and name != own for other, own in pairs):
                raise InputError(f"--column names two columns for {field}. Keep one.")
            pairs[field, name] = None
        return cls(tuple(pairs))

    @cached_property
    def known(self) -> frozenset[str]:
        """The columns that are read."""
        return FIELDS | self._sources(FIELDS)

    @cached_property
    def _prompts(self) -> frozenset[str]:
        return self._sources(PROMPT_FIELDS).union(PROMPT_FIELDS)

    def _sources(self, fields: Iterable[str]) -> frozenset[str]:
        names = [name for field, name in self.pairs if field in fields]
        return frozenset((*names, *(name.partition(".")[0] for name in names)))

    def is_header(self, names: Iterable[object]) -> bool:
        return any(field_name(name) in self._prompts for name in names)

    def rename(self, fields: Fields) -> Fields:
        """A named column replaces whatever else would have been read as its field."""
        if not self.pairs:
            return fields
        found: dict[str, list[object]] = {}
        for field, name in self.pairs:
            if values := _look_up(fields, name):
                found.setdefault(field, []).extend(values)
            elif field in (*PROMPT_FIELDS, *ANSWER_FIELDS):
                raise InputError(
                    f"--column {field}={name} names no column here; the row has {listed_names(fields)}."
                )
        replaced = [name for pair in self.pairs for name in pair]
        if "prompt" in found or "messages" in found:
            replaced += ["prompt", "messages", "conversations"]
        if "answer" in found:
            # A label of true or false beside the answer is a rating of it, which must not be lost.
            is_rating = as_flag(fields.get("label"), digits=False) is not None
            replaced += ["completion", "target", "chosen", *([] if is_rating else ["label"])]
        return without(fields, *replaced) | {
            field: values[0] if len(values) == 1 else [value for value in values if not is_blank(value)]
            for field, values in found.items()
        }

    def unmatched(self, fields: Fields) -> set[tuple[str, str]]:
        return {(field, name) for field, name in self.pairs if not _look_up(fields, name)}


OWN_COLUMNS = Columns()


def _look_up(value: Any, path: str) -> list[object]:
    """The value at `path` in a list, or an empty list."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = unpack(value, "a cell")
    if not isinstance(value, Mapping):
        return []
    items = {field_name(key): item for key, item in value.items()}
    if path in items:
        return [items[path]]
    first, dot, rest = path.partition(".")
    return _look_up(items.get(first), rest) if dot else []
