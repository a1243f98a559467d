"""Gives every row a group and a split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from rasteer.storage import digest
from rasteer.tasks.chat import answer_text
from rasteer.tasks.conversations import link_rows
from rasteer.tasks.records import UNSET
from rasteer.tasks.rows import Row

MAX_ANSWER_GROUPS = 20
# Fewer prompts than this are a bug report. Holding some out would hide failures, and prove nothing.
MIN_PROMPTS_TO_SPLIT = 20

# Prompts are dealt out in this order, group after group without restarting, so that the shares hold
# both within large groups and across many tiny ones. Train gets one of any two prompts in a row.
_DEAL = ("train", "dev", "train", "test", "train")


def assign_groups(rows: Sequence[Row]) -> list[Row]:
    """Group by answer if no row names a group and the answers are few; else the unnamed are in `all`."""
    if all(row.group == UNSET for row in rows):
        answers = [answer_text(row.answer) for row in rows]
        if all(answers) and len(set(answers)) <= MAX_ANSWER_GROUPS:
            return [replace(row, group=answer) for row, answer in zip(rows, answers, strict=True)]
    return [row if row.group else replace(row, group="all") for row in rows]


def assign_splits(rows: Sequence[Row], seed: int) -> list[Row]:
    """Split the rows that name no split, by conversation. The result does not depend on their order."""
    prompts = _shared_keys(rows)
    keys, common_openings = link_rows(rows, prompts)
    sizes = Counter(key for key, _ in set(zip(keys, prompts, strict=True)))
    names = [key if sizes[key] > 1 else "" for key in keys]
    rows = [
        row if row.conversation == name else replace(row, conversation=name)
        for row, name in zip(rows, names, strict=True)
    ]
    named = sorted((row.split, key) for row, key in zip(rows, keys, strict=True) if row.split)
    # Held out, the reply to a common opening would stand inside prompts that are trained on.
    splits = dict.fromkeys(common_openings, "train") | {key: split for split, key in named}
    free = [(row.group, key) for row, key in zip(rows, keys, strict=True) if key not in splits]
    trainable = {key for row, key in zip(rows, prompts, strict=True) if row.split in (UNSET, "train")}
    is_few = len(trainable) < MIN_PROMPTS_TO_SPLIT
    splits |= _deal(free, ["train"] if is_few else _order({split for split, _ in named}), seed)
    rows = [replace(row, split=row.split or splits[key]) for row, key in zip(rows, keys, strict=True)]
    has_dev = any(row.split == "dev" for row in rows)
    return rows if has_dev or is_few else _take_dev_from_train(rows, keys, common_openings, seed)


def _shared_keys(rows: Sequence[Row]) -> list[str]:
    """Each row's prompt key. Near-copies all get the least of theirs, and so stay in one split."""
    pairs = [(row.prompt.loose_key, row.prompt.key) for row in rows]
    least = dict(sorted(pairs, reverse=True))
    return [least[loose] for loose, _ in pairs]


def _order(named: set[str]) -> Sequence[str]:
    """Someone who marks only held-out rows has chosen them, and the other rows are not to join them."""
    return _DEAL if "train" in named else [split for split in _DEAL if split not in named]


def _take_dev_from_train(rows: list[Row], keys: list[str], kept: set[str], seed: int) -> list[Row]:
    train = [(row.group, key) for row, key in zip(rows, keys, strict=True) if row.split == "train"]
    splits = _deal(train, _order({"test"}), seed) | dict.fromkeys(kept, "train")
    return [
        replace(row, split=splits[key]) if row.split == "train" else row
        for row, key in zip(rows, keys, strict=True)
    ]


def _deal(prompts: list[tuple[str, str]], order: Sequence[str], seed: int) -> dict[str, str]:
    """A split for each prompt key, given (group, key) pairs."""
    ranks = {group: digest(seed, group) for group in {group for group, _ in prompts}}
    shuffled = sorted(prompts, key=lambda pair: (ranks[pair[0]], digest(seed, pair[1])))
    return dict(zip(dict.fromkeys(key for _, key in shuffled), cycle(order)))
