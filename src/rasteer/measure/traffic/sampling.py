"""Choosing, in one pass and in flat memory, which prompts of a log guard a repair and which judge it."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

from rasteer.config.traffic import TRAFFIC
from rasteer.errors import InputError
from rasteer.measure.traffic.prompts import LOOK_AHEAD, TaskSystems, request, words_in
from rasteer.tasks import Prompt
from rasteer.tasks.copies import is_held_out, near_copy_key, sample_rank, uniform

# The key under which system prompts past the first few are pooled.
POOLED = "pooled"
# Word frequencies are only known at the end of the log, so this many times as many near prompts are kept.
_NEAR_POOL = 8
# How many near prompts to add, by whether they are of the task's job and whether they are held out.
_NEAR_SIZES = {
    (True, False): TRAFFIC.nearest_rows,
    (True, True): TRAFFIC.nearest_rows,
    (False, False): TRAFFIC.other_nearest_rows,
}


@dataclass(frozen=True, slots=True)
class Logged:
    """A prompt of the log. Its near-copies have its `template`, and the log has `copies` of them in all.

    One that is `near` was chosen for the words that it shares with the task, and not at random.
    """

    prompt: Prompt
    where: str
    key: str
    template: str
    system: str
    in_task: bool
    copies: int = 1
    held_out: bool = False
    near: bool = False


@dataclass(frozen=True)
class TrafficSample:
    """`total` counts the log's prompts, copies included. `rows` are distinct.

    A chat reply is read for `reply_tokens` or as far as the task's answers go, and a held-out one on to
    `reply_limit`.
    """

    source: str
    total: int
    rows: list[Logged]
    task_systems: int
    reply_tokens: int = TRAFFIC.reply_tokens
    reply_limit: int = TRAFFIC.reply_limit

    def all_held_out(self) -> "TrafficSample":
        """For a patch that was trained on none of this log."""
        return replace(self, rows=[replace(row, held_out=True) for row in self.rows])


def sample_traffic(
    log: Iterable[tuple[Prompt, str]],
    source: str,
    task: Sequence[Prompt],
    seed: int,
    max_changed: float = 0.05,
) -> TrafficSample:
    """A later run with more rows meets the same guard, and finds its replies in the cache."""
    log = iter(log)
    first = list(islice(log, LOOK_AHEAD))
    systems = TaskSystems(task, [prompt for prompt, _ in first])
    others, total = set[str](), 0
    sizes = _sizes(max_changed, len(task))
    # Once held-out prompts have become rows of the task, a large log gives a fresh sample.
    draw = sorted({near_copy_key(prompt) for prompt in task if is_held_out(prompt, seed)})
    salts = {False: seed, True: uniform(seed, draw)}
    nearness = {in_task: Nearness(task) for in_task in (True, False)}
    near = {part: _Lowest(_NEAR_POOL * size) for part, size in _NEAR_SIZES.items()}
    strata: dict[tuple[bool, bool], dict[str, _Lowest]] = defaultdict(dict)
    for prompt, where in chain(first, log):
        total += 1
        prompt = systems.as_asked(prompt)
        system, in_task = systems.key(prompt)
        if not in_task and system not in others:
            system = system if len(others) < TRAFFIC.most_systems else POOLED
            others.add(system)
        held_out = is_held_out(prompt, seed)
        row = Logged(prompt, where, prompt.loose_key, near_copy_key(prompt), system, in_task, 1, held_out)
        stratum = strata[in_task, held_out].setdefault(system, _Lowest(sizes[in_task, held_out]))
        stratum.add(sample_rank(row.template, salts[held_out]), row)
        if (in_task, held_out) in near:
            nearness[in_task].count(prompt)
            near[in_task, held_out].add(-nearness[in_task].of(prompt), row)
    if not total:
        raise InputError(f"{source} holds no prompts, so it cannot serve as --traffic.")
    rows = [row for part, size in sizes.items() for row in _evenly(strata[part], size)]
    taken = {row.template for row in rows}
    for part, size in _NEAR_SIZES.items():
        rest = [copies[0] for copies in near[part].templates() if copies[0].template not in taken]
        nearest = sorted(rest, key=lambda row: -nearness[row.in_task].of(row.prompt))[:size]
        rows += [replace(row, near=True) for row in nearest]
    return TrafficSample(source, total, rows, systems.count)


def _sizes(max_changed: float, labelled: int) -> dict[tuple[bool, bool], int]:
    """How many templates to take, by whether they are of the task's job and whether they are held out."""
    fewest, most = TRAFFIC.held_out_rows
    held_out = max(
        fewest, math.ceil(TRAFFIC.expected_at_limit / max(max_changed, TRAFFIC.expected_at_limit / most))
    )
    return {
        (True, False): min(
            max(TRAFFIC.guard_rows, TRAFFIC.guard_rows_each * labelled), TRAFFIC.most_guard_rows
        ),
        (True, True): held_out,
        (False, False): TRAFFIC.other_guard_rows,
        (False, True): held_out // 2,
    }


class _Lowest:
    """The templates of lowest rank among those that it has been given, with a few prompts of each."""

    def __init__(self, size: int) -> None:
        self._size, self._heap = size, list[tuple[float, str]]()
        self._rows, self._copies = dict[str, dict[str, Logged]](), Counter[str]()

    def add(self, rank: float, row: Logged) -> None:
        if row.template not in self._rows:
            heapq.heappush(self._heap, (-rank, row.template))
        variants = self._rows.setdefault(row.template, {})
        variants.setdefault(row.key, row)
        self._copies[row.template] += 1
        if len(variants) > TRAFFIC.variants:
            del variants[max(variants)]
        if len(self._heap) > self._size:
            _, dropped = heapq.heappop(self._heap)
            del self._rows[dropped], self._copies[dropped]

    def templates(self) -> list[list[Logged]]:
        return [
            [replace(row, copies=self._copies[template]) for _, row in sorted(self._rows[template].items())]
            for _, template in sorted(self._heap, reverse=True)
        ]


def _evenly(strata: dict[str, _Lowest], size: int) -> list[Logged]:
    """System prompts take turns, so that a rare one is measured too."""
    turns = zip_longest(*(stratum.templates() for _, stratum in sorted(strata.items())))
    templates = [copies for turn in turns for copies in turn if copies]
    return [row for copies in templates[:size] for row in copies]


class Nearness:
    """How many of the task's words a prompt has, each weighed by how rare it is in the log so far."""

    def __init__(self, task: Sequence[Prompt]) -> None:
        self._task_counts = Counter(word for prompt in task for word in words_in(request(prompt)))
        self._log_counts, self._prompts = Counter[str](), 0

    def count(self, prompt: Prompt) -> None:
        self._prompts += 1
        self._log_counts.update(words_in(request(prompt)) & self._task_counts.keys())

    def of(self, prompt: Prompt) -> float:
        words = words_in(request(prompt))
        shared = (
            math.sqrt(self._task_counts[word]) * math.log((self._prompts + 1) / self._log_counts[word])
            for word in words & self._task_counts.keys()
        )
        return math.fsum(shared) / math.sqrt(len(words) + 1)
