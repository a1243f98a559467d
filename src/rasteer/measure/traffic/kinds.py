"""From compared replies to the changes to judge, sorted into jobs and kinds of reply. No torch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from rasteer.config.traffic import TRAFFIC
from rasteer.measure.traffic.records import Changes, Group, ReplyChange
from rasteer.scoring.content import words_of
from rasteer.storage import digest
from rasteer.tasks import Message, Prompt
from rasteer.tasks.calls import calls_of, content_of
from rasteer.tasks.copies import near_copy_key, template_of, uniform

FORMAT = 1
_NAME_CHARACTERS = 48


@dataclass(frozen=True)
class Compared:
    """A prompt's old reply, and its new one if that differs. `ReplyChange` describes the flags.

    `job` and `kind` name the groups that it is in, and may be empty.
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

    A kind is the tools that are called, or else a text or an opening that recurs, as a label does.
    """
    texts = [content_of(turn) for _, turn in replies]
    wholes = list(map(template_of, texts))
    openings = [" ".join(words_of(text)[: TRAFFIC.opening_words]) for text in texts]
    whole_counts, opening_counts = (
        Counter(key for _, key in {(template, key) for (template, _), key in zip(replies, keys, strict=True)})
        for keys in (wholes, openings)
    )
    names, spelling = [], dict(zip(wholes, texts, strict=True))
    for (_, turn), whole, opening in zip(replies, wholes, openings, strict=True):
        if tools := sorted({call.name for call in calls_of(turn)}):
            names.append(f"calls of {quoted(', '.join(tools))}")
        elif whole_counts[whole] > 1:
            names.append(f"replies that were {quoted(spelling[whole])}")
        elif opening_counts[opening] >= TRAFFIC.fewest_openings:
            names.append(f"replies that began {quoted(opening)}")
        else:
            names.append("replies in other words")
    return names


def quoted(text: str) -> str:
    """What a finding quotes stays out of the patch and its model card."""
    line = " ".join(text.split())
    return f'"{line[:_NAME_CHARACTERS]}{"…" * (len(line) > _NAME_CHARACTERS)}"'


def distinct(compared: Iterable[Compared]) -> list[Compared]:
    """Near-copies with one kind of reply count once, and as changed if any of them is."""
    alike = defaultdict(list)
    for one in compared:
        alike[near_copy_key(one.prompt), one.kind].append(one)
    return [
        min(ones, key=lambda one: (one.after is None, not one.sampled, not one.cut))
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
                groups.append({"name": key[1] or key[0], "is_job": not key[1], "unchanged": 0})
            groups[places[key]]["unchanged"] += one.after is None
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
