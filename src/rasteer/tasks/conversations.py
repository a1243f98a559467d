"""Finds the rows of one conversation, in which a later prompt holds an earlier row's answer."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from rasteer.tasks.rows import Row, gist

# A reply is seldom regenerated more often. An opening with more sequels, such as "Hi", starts many chats.
_MOST_SEQUELS = 3
# Fewer ids than this cannot fill three splits, and more likely name a batch or a server's run.
_FEWEST_IDS = 5


def link_rows(rows: Sequence[Row], keys: Sequence[str]) -> tuple[list[str], set[str]]:
    """For each row, the least of the `keys` in its conversation; and the keys of openings that many share.

    Rows are linked by an equal key, by a conversation's id, and by one's chat being the start of the other's.
    """
    from scipy.cluster.hierarchy import DisjointSet  # --help can do without scipy.

    histories = [_history(row) for row in rows]
    sequels: dict[int, set[int]] = defaultdict(set)
    for history in histories:
        for earlier, later in pairwise(history):
            sequels[earlier].add(later)
    prompts = {history[-1] for history in histories if history}
    continued = {prompt for prompt in prompts if 0 < len(sequels.get(prompt, ())) <= _MOST_SEQUELS}
    has_ids = len({row.conversation for row in rows} - {""}) >= _FEWEST_IDS
    sets, common = DisjointSet([*keys, *continued, *(("id", row.conversation) for row in rows)]), set()
    for row, key, history in zip(rows, keys, histories, strict=True):
        if history and history[-1] in sequels and history[-1] not in continued:
            common.add(key)
            continue
        for prompt in continued.intersection(history):
            sets.merge(key, prompt)
        if has_ids and row.conversation:
            sets.merge(key, ("id", row.conversation))
    least = {sets[key]: key for key in sorted(keys, reverse=True)}
    return [least[sets[key]] for key in keys], common


def _history(row: Row) -> list[int]:
    """A hash of the chat before each reply, down to the row's. System turns may vary within a chat."""
    history, so_far = [], 0
    for turn in row.prompt.messages:
        if turn["role"] == "assistant" and so_far:
            history.append(so_far)
        if turn["role"] not in ("system", "developer"):
            so_far = hash((so_far, gist(turn)))
    return [*history, so_far] if row.prompt.wants_whole_reply else history
