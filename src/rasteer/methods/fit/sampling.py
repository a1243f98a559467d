"""Which rows each step of `fit` looks at."""

import random
from collections.abc import Iterator, Sequence
from itertools import count, cycle

from rasteer.config.methods import SamplerConfig
from rasteer.measure.examples import Example


class Sampler:
    """Groups take turns, and those that fall short of the target margin take more.

    Close calls come back, so that a rare kind of row is not forgotten. Rows that are far wrong do
    not, since wrong labels are among them. `held` rows are one more group.
    """

    def __init__(
        self,
        train: Sequence[Example],
        failing: Sequence[Example],
        held: Sequence[Example],
        seed: int,
        config: SamplerConfig,
    ) -> None:
        rng, fails = random.Random(seed), set(map(id, failing))
        self._config = config
        self._rows = [*train, *held]
        groups: dict[str | None, list[Example]] = {None: list(held)} if held else {}
        for example in train:
            groups.setdefault(example.row.group, []).append(example)
        self._streams = [_group_stream(rng.sample(own, len(own)), fails, config) for own in groups.values()]
        self._group = {id(example): index for index, own in enumerate(groups.values()) for example in own}
        self._short = [0.5] * len(groups)
        self._turns = [0.0] * len(groups)
        self._close: dict[int, tuple[float, int, Example]] = {}
        self._step = 0

    def take(self, rows: int) -> list[Example]:
        if len(self._rows) <= rows:
            return self._rows
        due = [entry for entry in self._close.values() if entry[1] <= self._step]
        batch = [
            example
            for *_, example in sorted(due, key=lambda entry: entry[0])[
                : int(rows * self._config.replay_share)
            ]
        ]
        while len(batch) < rows:
            group = self._turns.index(min(self._turns))
            self._turns[group] += 1 / (self._config.safe_weight + self._short[group])
            batch.append(next(self._streams[group]))
        return batch

    def note(self, batch: Sequence[Example], shares: Sequence[float]) -> None:
        """`shares` holds each row's margin as a share of the target."""
        self._step += 1
        for example, share in zip(batch, shares, strict=True):
            if self._close.pop(id(example), None) is None:
                group = self._group[id(example)]
                self._short[group] += 0.1 * ((share < 1) - self._short[group])
            if abs(share) < 0.8 and self._step > self._config.replay_after:
                self._close[id(example)] = share, self._step + self._config.replay_after, example


def _group_stream(rows: list[Example], fails: set[int], config: SamplerConfig) -> Iterator[Example]:
    wrong = [row for row in rows if id(row) in fails]
    actual = len(wrong) / len(rows)
    share = max(actual, min(config.failing_share, config.most_boost * actual))
    failing, passing = cycle(wrong), cycle([row for row in rows if id(row) not in fails])
    for turn in count():
        yield next(failing if int((turn + 1) * share) > int(turn * share) else passing)
