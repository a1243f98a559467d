"""One pass over the rows that scores every head and neuron, in memory that does not grow with the rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rasteer import workers
from rasteer.diagnosis.lens.decisions import Decider, Decision, mistake
from rasteer.diagnosis.lens.logits import Lens
from rasteer.diagnosis.lens.scores import ARRAYS, Scores
from rasteer.diagnosis.lens.soundness import Design, Votes, find_sound
from rasteer.diagnosis.lens.tally import HeadTally, NeuronTally, Tally
from rasteer.errors import RasteerError
from rasteer.measure.examples import Example, hash_examples
from rasteer.measure.readout import Reading, margin, read
from rasteer.measure.statistics import spread_within
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.capture import capture
from rasteer.patches.change import Change
from rasteer.progress import track
from rasteer.storage.cache import cached_tensors

_LEAST_BUFFER = 2**26
_TALLIES = {"heads": HeadTally, "neurons": NeuronTally}


def diagnose_components(
    runner: Runner, examples: Sequence[Example], components: str, promotion: float
) -> Scores:
    """`promotion` is the share of the largest lens logit at which a token counts as promoted.

    With `components` "none" this is one scoring pass without the lens, for `failed`, `spread` and `gap`.
    """

    def scan(lens: Lens, room: int) -> dict[str, Tensor]:
        with runner.reusing_prefix((runner.key, Change().id)):
            return _Scan(runner, lens, examples, components, promotion).run(room)

    def build() -> dict[str, Tensor]:
        if components == "none":
            return _without_components(runner, examples)
        room = max(_LEAST_BUFFER, sum(weight.numel() for weight in runner.model.parameters()) // 16)
        scores = runner.attempt(lambda: scan(Lens(runner), room), len(examples))
        # If memory ran out the counts are half done, so they start again, and leave the model its device.
        return scores or scan(Lens(runner, "cpu"), room // 16)

    key = runner.key, hash_examples(examples), components, promotion, ARRAYS
    arrays = {name: tensor.numpy() for name, tensor in cached_tensors("diagnosis", key, build).items()}
    return Scores(runner.shape, components, list(_groups_of(examples)), **arrays)


def _groups_of(examples: Sequence[Example]) -> Counter[str]:
    """The rows of each group, in the order in which the groups appear."""
    return Counter(example.row.group for example in examples) or Counter(all=0)


class _Outcome(NamedTuple):
    """`gap` is the right logit less the wrong one at the row's mistake, and None for a row without one."""

    margin: float
    gap: float | None


def _mistakes(readings: list[list[Reading]]) -> dict[int, Decision]:
    """Of a batch's failing rows, by their index in it."""
    if not all(reading.top_logits[:, 0].isfinite().all() for options in readings for reading in options):
        raise RasteerError("The model's logits are not finite in this dtype. Use --dtype float32.")
    return {row: found for row, options in enumerate(readings) if (found := mistake(options))}


def _outcomes(
    runner: Runner, readings: list[list[Reading]], mistakes: dict[int, Decision], states: Tensor
) -> list[_Outcome]:
    """For each row of a batch, whose `states` are [wanted, hidden]."""
    logits, at = runner.anatomy.logits(states[[m.slot for m in mistakes.values()]]), range(len(mistakes))
    right, wrong = [m.token for m in mistakes.values()], [m.rivals[0] for m in mistakes.values()]
    gaps = dict(zip(mistakes, (logits[at, right] - logits[at, wrong]).tolist(), strict=True))
    return [_Outcome(float(margin(options)), gaps.get(row)) for row, options in enumerate(readings)]


def _row_scores(examples: Sequence[Example], outcomes: list[_Outcome]) -> dict[str, Tensor]:
    """The arrays of `Scores` that need no lens."""
    gaps = [outcome.gap for outcome in outcomes if outcome.gap is not None]
    margins, groups = [outcome.margin for outcome in outcomes], [example.row.group for example in examples]
    return {
        "rows": torch.tensor(list(_groups_of(examples).values()), dtype=torch.int32),
        "failed": torch.tensor([outcome.gap is not None for outcome in outcomes], dtype=torch.bool),
        "gap": torch.tensor([sum(gaps) / max(len(gaps), 1)]),
        "spread": torch.tensor([spread_within(margins, groups)]),
    }


def _without_components(runner: Runner, examples: Sequence[Example]) -> dict[str, Tensor]:
    def work(rows: list[Example], batch: Batch) -> list[_Outcome]:
        states = runner.hidden(batch)
        readings = read(runner, rows, batch, states)
        return _outcomes(runner, readings, _mistakes(readings), states)

    with runner.reusing_prefix((runner.key, Change().id)):
        outcomes = runner.map(examples, Example.spans, work, "Diagnosing") if examples else []
    return {
        **_row_scores(examples, outcomes),
        **{name: torch.zeros(0) for name in ("precision", "recall", "f1", "contribution")},
        "near_top": torch.zeros(0, dtype=torch.bool),
        "right": torch.zeros(0, len(_groups_of(examples)), dtype=torch.int32),
    }


class _Sample(NamedTuple):
    """By site path, the activations [places, inputs]; and what a tally must know of each place."""

    values: dict[str, Tensor]
    notes: list


class _Buffer:
    """Holds activations until there are enough rows to be worth reading the weights for."""

    def __init__(self, tallies: Sequence[Tally | Votes], room: int, empty: Callable[..., None]) -> None:
        self._tallies, self._room, self._empty = tallies, room, empty
        self._values: list[list[Tensor]] = []
        self._notes: list = []

    def add(self, sample: _Sample) -> None:
        self._values.append([sample.values[tally.site.path] for tally in self._tallies])
        self._notes += sample.notes
        if sum(part.nbytes for parts in self._values for part in parts) >= self._room:
            self.flush()

    def flush(self) -> None:
        if self._notes:
            for tally, parts in zip(self._tallies, zip(*self._values, strict=True), strict=True):
                self._empty(tally, torch.cat(parts), self._notes)
        self._values, self._notes = [], []


class _Scan:
    def __init__(
        self, runner: Runner, lens: Lens, examples: Sequence[Example], components: str, promotion: float
    ) -> None:
        self.runner, self.examples, self.lens = runner, examples, lens
        self.groups = {name: index for index, name in enumerate(_groups_of(examples))}
        self.decider = Decider(examples, self.lens.size)
        self.answers = self.decider.tokens
        ordered = sorted(runner.anatomy.sites, key=lambda site: site.place.start)
        self.sites = [site for site in ordered if components in (site.kind, "both")]
        self.tallies = [
            _TALLIES[site.kind](site, lens, self.answers, len(self.groups), promotion)
            for site in track(self.sites, "Reading neurons through the lens")
        ]
        self.choices = [self.decider.choice(example) for example in examples]
        self.design = Design(examples, self.choices)
        self.votes = [Votes(site, self.lens, self.design) for site in self.sites]

    def run(self, room: int) -> dict[str, Tensor]:
        """`room` is the bytes of activations to buffer."""
        by_kind = [[t for t in self.tallies if t.site.kind == kind] for kind in ("heads", "neurons")]
        heads, neurons = _Buffer(by_kind[0], room, Tally.add), _Buffer(by_kind[1], room // 4, Tally.add)
        mistaken = _Buffer(self.tallies, room // 4, Tally.add_mistakes)
        voted = _Buffer(self.votes, room // 4, Votes.add)
        column = {token: index for index, token in enumerate(self.answers)}
        rows, outcomes = torch.zeros(len(self.groups), len(self.answers)), dict[int, _Outcome]()
        mine = workers.share(range(len(self.examples)))
        batches = self.runner.batches(mine, lambda n: self.examples[n].spans(), self._look, "Diagnosing")
        for indices, (found, at_decisions, at_choices, at_mistakes) in batches:
            outcomes.update(zip(indices, found, strict=True))
            for decision, group in at_decisions.notes:
                rows[group, column[decision.token]] += 1
            heads.add(at_decisions)
            neurons.add(at_decisions)
            mistaken.add(at_mistakes)
            voted.add(at_choices)
        for buffer in (heads, neurons, mistaken, voted):
            buffer.flush()
        by_row = _row_scores(self.examples, workers.joined([outcomes[at] for at in sorted(outcomes)]))
        return by_row | self._scores(workers.summed(rows), int(by_row["failed"].sum()))

    def _look(self, numbers: list[int], batch: Batch) -> tuple[list[_Outcome], _Sample, _Sample, _Sample]:
        """The rows' outcomes, and their activations: at decisions, at tested choices, and at mistakes."""
        # A long answer's activations would take gigabytes. A second pass then reads the few that count.
        is_long = len(batch.wanted) > 4 * self.runner.reads
        seen = capture(self.runner, batch, [] if is_long else self.sites)
        examples = [self.examples[number] for number in numbers]
        readings = read(self.runner, examples, batch, seen.states)
        failing = _mistakes(readings)
        outcomes = _outcomes(self.runner, readings, failing, seen.states)
        decisions = list(map(self.decider.decide, readings))
        groups = [self.groups[example.row.group] for example in examples]
        tested = {
            self.design.row_of[number]: options[0].slots[self.choices[number].position]
            for number, options in zip(numbers, readings, strict=True)
            if number in self.design.row_of
        }
        mistakes = [m for m in failing.values() if max(m.token, *m.rivals) < self.lens.size]
        right, wrong = [m.token for m in mistakes], [m.rivals[0] for m in mistakes]
        places = [[d.slot for d in decisions], list(tested.values()), [m.slot for m in mistakes]]
        spreads = seen.spread[places[2]].to(self.lens.device)
        contrasts = (self.lens.columns(right) - self.lens.columns(wrong)).T / spreads
        if is_long:
            wanted = [batch.wanted[slot] for chosen in places for slot in chosen]
            seen = capture(self.runner, replace(batch, wanted=wanted), self.sites)
            places = [chosen.tolist() for chosen in torch.arange(len(wanted)).split(list(map(len, places)))]
        at_decisions, at_choices, at_mistakes = (
            {path: values[chosen] for path, values in seen.activations.items()} for chosen in places
        )
        return (
            outcomes,
            _Sample(at_decisions, list(zip(decisions, groups, strict=True))),
            _Sample(at_choices, list(tested)),
            _Sample(at_mistakes, list(contrasts)),
        )

    def _scores(self, rows: Tensor, failing: int) -> dict[str, Tensor]:
        """`rows` [groups, answers] counts the decisions by their right token."""
        sizes = rows.sum(1, keepdim=True)
        # A group's token is set against the rows with another answer, weighted to be as many as its own.
        others = rows.sum() - rows.sum(0)
        weights = rows / sizes / others.clamp_min(1)

        def total(name: str) -> Tensor:
            return workers.summed(torch.cat([getattr(tally, name) for tally in self.tallies], dim=-1))

        recall = total("recalled") / sizes
        alarms = torch.cat([tally.false_alarms(weights) for tally in self.tallies], dim=1)
        precision = (recall / (recall + alarms)).nan_to_num(0)
        f1 = (2 * precision * recall / (precision + recall)).nan_to_num(0)
        undefined = 1.0 if (others[rows.sum(0) > 0] > 0).all() else torch.nan
        return {
            "right": total("right").T.int(),
            "precision": precision.mean(0) * undefined,
            "recall": recall.mean(0),
            "f1": f1.mean(0) * undefined,
            "contribution": total("contribution") / max(failing, 1),
            "near_top": torch.cat([tally.near_top for tally in self.tallies]),
            **find_sound(self.votes, self.design),
        }
