"""Which rows each step of `fit` looks at."""

import random
from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice, repeat

from rasteer.measure.examples import Example

# Rare failures get more turns, but never most of a group's: some of them are wrong labels.
_FAILING_SHARE = 0.25
_MOST_BOOST = 5


def row_stream(
    train: Sequence[Example], failing: Sequence[Example], held: Sequence[Example], rows: int, seed: int
) -> Iterator[list[Example]]:
    """Batches of `rows` without end, balanced over groups. `held` rows are one more group."""
    if len(train) + len(held) <= rows:
        return repeat([*train, *held])
    chance, fails = random.Random(seed), set(map(id, failing))
    groups: dict[str | None, list[Example]] = {None: list(held)} if held else {}
    for example in train:
        groups.setdefault(example.row.group, []).append(example)
    streams = [_group_stream(chance.sample(own, len(own)), fails) for own in groups.values()]
    turns = (next(stream) for stream in cycle(streams))
    return (list(islice(turns, rows)) for _ in count())


def _group_stream(rows: list[Example], fails: set[int]) -> Iterator[Example]:
    wrong = [row for row in rows if id(row) in fails]
    actual = len(wrong) / len(rows)
    share = max(actual, min(_FAILING_SHARE, _MOST_BOOST * actual))
    failing, passing = cycle(wrong), cycle([row for row in rows if id(row) not in fails])
    for turn in count():
        yield next(failing if int((turn + 1) * share) > int(turn * share) else passing)
