"""From compared replies to the changes to judge, sorted into jobs and kinds of reply. No torch."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from rasteer.config.traffic import TRAFFIC
from rasteer.measure.traffic.records import Changes, Group, ReplyChange
from rasteer.scoring.content import words_of
from rasteer.storage import digest
from rasteer.tasks import Message, Prompt
from rasteer.tasks.calls import calls_of, content_of
from rasteer.tasks.copies import near_copy_key, request_key, template_of, uniform
from rasteer.tasks.rules.schema import is_json

FORMAT = 1
_NAME_CHARACTERS = 80

T = TypeVar("T")


@dataclass(frozen=True)
class Compared:
    """A prompt's old reply, and its new one if that differs. `ReplyChange` describes the flags.

    `job` and `kind` name the groups that it is in, and may be empty. They have users' text in quotes, which
    keeps it out of the patch.
    """

    prompt: Prompt
    where: str
    before: Message
    after: Message | None
    job: str
    kind: str
    cut: tuple[str, ...] = ()
    sampled: bool = False
    trained: bool = False
    broke_rule: bool = False
    copies: int = 1


def reply_kinds(replies: Sequence[tuple[str, Message]]) -> list[str]:
    """A name for each reply of one job, given with its prompt's template so that near-copies count once.

    A kind is the tools that are called, or else a text, some JSON fields or an opening that recurs.
    """
    templates, texts = [template for template, _ in replies], [content_of(turn) for _, turn in replies]

    def prompts_with(keys: Iterable[Iterable[T]]) -> Counter[T]:
        pairs = {(template, key) for template, own in zip(templates, keys, strict=True) for key in own}
        return Counter(key for _, key in pairs)

    wholes = prompts_with([template_of(text)] for text in texts)
    openings = prompts_with([_opening(text)] for text in texts)
    fields = prompts_with(map(_fields, texts))
    spelling = {template_of(text): text for text in texts}

    def kind(turn: Message, text: str) -> str:
        if tools := sorted({call.name for call in calls_of(turn)}):
            return f'calls of "{", ".join(tools)}"'
        if wholes[template_of(text)] > 1:
            return f'replies that were "{spelling[template_of(text)]}"'
        if recurring := [field for field in _fields(text) if fields[field] > 1]:
            return f'replies with "{min(recurring, key=lambda field: fields[field])}"'
        if openings[_opening(text)] >= TRAFFIC.fewest_openings:
            return f'replies that began "{_opening(text)}"'
        return "replies in other words"

    return [kind(turn, text) for (_, turn), text in zip(replies, texts, strict=True)]


def _opening(text: str) -> str:
    """The first few words, or fewer where a label or a yes is set off from what follows."""
    return " ".join(words_of(re.split(r"(?<=\w)[:,.!\n]", text, maxsplit=1)[0])[: TRAFFIC.opening_words])


def _fields(text: str) -> list[str]:
    """Those of a JSON object that could hold a label or a decision."""
    value = json.loads(text) if is_json(text) else None
    items = value.items() if isinstance(value, dict) else ()
    return [f"{key}: {item}" for key, item in items if isinstance(item, str | bool)]


def _shortened(name: str) -> str:
    line = " ".join(name.split())
    return line if len(line) <= _NAME_CHARACTERS else f'{line[:_NAME_CHARACTERS]}…"'


def distinct(compared: Iterable[Compared]) -> list[Compared]:
    """One request, in one job and with one kind of reply, counts once, and as changed if any copy is."""
    alike = defaultdict(list)
    for one in compared:
        alike[one.job, request_key(one.prompt), one.kind].append(one)
    return [
        replace(
            min(ones, key=lambda one: (one.after is None, not one.sampled, not one.cut)),
            copies=sum({near_copy_key(one.prompt): one.copies for one in ones}.values()),
        )
        for ones in alike.values()
    ]


def changes_among(compared: Iterable[Compared], seed: int) -> Changes:
    rows = sorted(distinct(compared), key=lambda one: uniform(seed, "question", near_copy_key(one.prompt)))
    groups, places, replies = list[Group](), dict[tuple[str, str], int](), []
    for one in rows:
        # One kind of reply under two system prompts is two groups.
        keys = [key for key in ((one.job, ""), (one.job, one.kind)) if any(key)]
        for key in keys:
            if key not in places:
                places[key] = len(groups)
                groups.append({"name": _shortened(key[1] or key[0]), "is_job": not key[1], "unchanged": 0})
            group = groups[places[key]]
            group["unchanged"] += one.after is None
            group["sampled"] = group.get("sampled", 0) + one.sampled
        if one.after is not None:
            replies.append(_change(one, one.after, [places[key] for key in keys]))
    sample = [one for one in rows if one.sampled]
    same = [one for one in sample if one.after is None]
    return {
        "format": FORMAT,
        "rows": len(sample),
        "copies": sum(one.copies for one in sample),
        "unread": sum(bool(one.cut) and not (one.trained or one.broke_rule) for one in same),
        "used": sum(one.trained for one in same),
        "groups": groups,
        "replies": replies,
    }


def _change(one: Compared, after: Message, groups: list[int]) -> ReplyChange:
    return {
        "id": digest(one.prompt.key, one.before, after),
        "prompt": {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(one.prompt).items()
            if value
        },
        "where": one.where,
        "before": one.before,
        "after": after,
        "cut": list(one.cut),
        "sampled": one.sampled,
        "trained": one.trained,
        "broke_rule": one.broke_rule,
        "copies": one.copies,
        "groups": groups,
    }
