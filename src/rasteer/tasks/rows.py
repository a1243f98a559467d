"""A task: the rows that a model should get right."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rasteer.storage import digest

SPLITS = ("train", "dev", "test")
SYSTEM_ROLES = ("system", "developer")

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Prompt:
    """Raw `text`, or `messages` for the chat template. A last assistant turn is one to continue."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def key(self) -> str:
        """Equal for equal prompts."""
        return digest(self.text, self.messages, self.tools)

    @property
    def wants_whole_reply(self) -> bool:
        """Whether this is a chat in which the assistant's turn has yet to begin."""
        return bool(self.messages) and self.messages[-1]["role"] != "assistant"

    @property
    def loose_key(self) -> str:
        """Equal for prompts that differ only in spaces, letter case, or what a log adds, such as ids."""
        return digest(_loosely(self.text), list(map(gist, self.messages)), self.tools)

    @property
    def opening(self) -> str:
        """The text that an output directly continues: none, for a fresh chat reply."""
        if not self.messages:
            return self.text
        return (self.messages[-1].get("content") or "") if self.messages[-1]["role"] == "assistant" else ""


@dataclass(frozen=True, slots=True)
class Row:
    """One example.

    `answer` and each distractor is text, or an assistant turn with `tool_calls`, whose text only the
    model's chat template knows. `where` names the row in messages, as in "rows.jsonl, line 3".

    `answer` is what is learnt, and is "" in a row that only rules judge. `alternatives` are right too.
    `rules` are in the syntax of `--validate`, and `columns` holds the record's other fields.
    Rows with one `conversation` share a split.
    """

    prompt: Prompt
    answer: str | Message
    distractors: tuple[str | Message, ...] = ()
    group: str = "all"
    split: str = "train"
    where: str = "a row"
    alternatives: tuple[str | Message, ...] = ()
    rules: tuple[str, ...] = ()
    columns: Mapping[str, object] = field(default_factory=dict, compare=False)
    conversation: str = field(default="", compare=False)


@dataclass(frozen=True)
class Task:
    """Rows, each with its group and split. `name` is the file's path or the built-in's name.

    `marked_splits` are those that the source itself gave to some rows.
    """

    name: str
    rows: tuple[Row, ...]
    warnings: tuple[str, ...] = ()
    marked_splits: frozenset[str] = frozenset()

    @cached_property
    def groups(self) -> list[str]:
        """Group names, in the order in which they first appear."""
        return list(dict.fromkeys(row.group for row in self.rows))

    @cached_property
    def hash(self) -> str:
        """Equal for equal rows, whatever file they came from."""
        return digest([_hash_row(row) for row in self.rows])

    def split(self, name: str) -> list[Row]:
        return [row for row in self.rows if name in (row.split, "all")]


def gist(turn: Message) -> tuple[str, str, str]:
    """A turn's role, its text without spaces or letter case, and its calls without their ids."""
    calls = [call.get("function", call) for call in turn.get("tool_calls") or ()]
    return turn["role"], _loosely(turn.get("content") or ""), digest(calls) if calls else ""


def _loosely(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hash_row(row: Row) -> str:
    # A row without these keeps the hash that stored results have for it.
    judging = (row.alternatives, row.rules)
    basics = (row.prompt.key, row.answer, row.distractors, row.group, row.split)
    return digest(*basics, *(judging if any(judging) else ()))
