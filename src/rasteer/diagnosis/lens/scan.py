"""One pass over the rows that scores every head and neuron, in memory that does not grow with the rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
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
from rasteer.storage import cached

_LEAST_BUFFER = 2**26
_TALLIES = {"heads": HeadTally, "neurons": NeuronTally}


def diagnose_components(
    runner: Runner, examples: Sequence[Example], components: str, promotion: float
) -> Scores:
    """`promotion` is the share of the largest lens logit at which a token counts as promoted.

    With `components` "none" this is one scoring pass without the lens, for `failed`, `spread` and `gap`.
    """

    def scan(lens: Lens, room: int) -> dict[str, np.ndarray]:
        with runner.reusing_prefix((runner.key, Change().id)):
            return _Scan(runner, lens, examples, components, promotion).run(room)

    def build() -> dict[str, np.ndarray]:
        if components == "none":
            return _without_components(runner, examples)
        room = max(_LEAST_BUFFER, sum(weight.numel() for weight in runner.model.parameters()) // 16)
        arrays = runner.attempt(lambda: scan(Lens(runner), room), len(examples))
        # If memory ran out the counts are half done, so they start again, and leave the model its device.
        return arrays or scan(Lens(runner, "cpu"), room // 16)

    def save(arrays: dict[str, np.ndarray], path: Path) -> None:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)

    key = runner.key, hash_examples(examples), components, promotion, ARRAYS
    arrays = cached("diagnosis", key, build, save, load_file)
    return Scores(runner.shape, components, list(_groups_of(examples)), **arrays)


def _groups_of(examples: Sequence[Example]) -> Counter[str]:
    """The rows of each group, in the order in which the groups appear."""
    return Counter(example.row.group for example in examples) or Counter(all=0)


def _without_components(runner: Runner, examples: Sequence[Example]) -> dict[str, np.ndarray]:
    def work(rows: list[Example], batch: Batch) -> list[tuple[float, float | None]]:
        states = runner.hidden(batch)
        readings = _finite(read(runner, rows, batch, states))
        mistakes = [mistake(options) for options in readings]
        gaps = iter(_logit_gaps(runner, states, [wrong for wrong in mistakes if wrong]))
        pairs = zip(readings, mistakes, strict=True)
        return [(float(margin(options)), next(gaps) if wrong else None) for options, wrong in pairs]

    with runner.reusing_prefix((runner.key, Change().id)):
        readings = runner.map(examples, Example.spans, work, "Diagnosing") if examples else []
    margins, gaps = [lead for lead, _ in readings], [gap for _, gap in readings]
    groups, row_groups = _groups_of(examples), [example.row.group for example in examples]
    return {
        **{name: np.zeros(0, np.float32) for name in ("precision", "recall", "f1", "contribution")},
        "near_top": np.zeros(0, bool),
        "right": np.zeros((0, len(groups)), np.int32),
        "rows": np.array(list(groups.values()), np.int32),
        "failed": np.array([gap is not None for gap in gaps], bool),
        "gap": np.array([np.mean([gap for gap in gaps if gap is not None] or [0])], np.float32),
        "spread": np.array([spread_within(margins, row_groups)], np.float32),
    }


def _finite(readings: list[list[Reading]]) -> list[list[Reading]]:
    if not all(reading.top_logits[:, 0].isfinite().all() for options in readings for reading in options):
        raise RasteerError("The model's logits are not finite in this dtype. Use --dtype float32.")
    return readings


def _logit_gaps(runner: Runner, states: Tensor, mistakes: list[Decision]) -> list[float]:
    """Right logit - wrong logit, for each mistake. `states` is [wanted, hidden]."""
    logits, rows = runner.anatomy.logits(states[[m.slot for m in mistakes]]), list(range(len(mistakes)))
    right, wrong = [m.token for m in mistakes], [m.rivals[0] for m in mistakes]
    return (logits[rows, right] - logits[rows, wrong]).tolist()


@dataclass(frozen=True)
class _Findings:
    """One batch. The values are by site path, each [rows or mistakes, inputs]."""

    decisions: list[Decision]
    values: dict[str, Tensor]
    choice_values: dict[str, Tensor]
    mistake_values: dict[str, Tensor]
    contrasts: Tensor  # [mistakes, hidden]
    gap: float
    failed: list[bool]
    margins: Tensor  # [rows]


class _Buffer:
    """Holds activations until there are enough rows to be worth reading the weights for."""

    def __init__(self, tallies: Sequence[Tally | Votes], room: int, empty: Callable[..., None]) -> None:
        self._tallies, self._room, self._empty = tallies, room, empty
        self._values: list[list[Tensor]] = []
        self._notes: list = []

    def add(self, values: dict[str, Tensor], notes: Sequence) -> None:
        self._values.append([values[tally.site.path] for tally in self._tallies])
        self._notes += notes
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
        self.design = Design(examples, [self.decider.choice(example) for example in examples])
        self.votes = [Votes(site, self.lens, self.design) for site in self.sites]
        self.rows = torch.zeros(len(self.groups), len(self.answers))
        self.mistakes = torch.zeros(2, dtype=torch.float64)  # Their count, and their summed logit gap.

    def run(self, room: int) -> dict[str, np.ndarray]:
        """`room` is the bytes of activations to buffer."""
        by_kind = [[t for t in self.tallies if t.site.kind == kind] for kind in ("heads", "neurons")]
        decided = [_Buffer(by_kind[0], room, Tally.add), _Buffer(by_kind[1], room // 4, Tally.add)]
        mistaken = _Buffer(self.tallies, room // 4, Tally.add_mistakes)
        voted = _Buffer(self.votes, room // 4, Votes.add)
        column = {token: index for index, token in enumerate(self.answers)}
        mine, numbers = workers.share(self.examples), workers.share(range(len(self.examples)))
        failed, margins = torch.zeros(len(mine), dtype=torch.bool), torch.zeros(len(mine))
        for indices, findings in self.runner.batches(mine, Example.spans, self._look, "Diagnosing"):
            row_groups = (self.groups[mine[index].row.group] for index in indices)
            notes = list(zip(findings.decisions, row_groups, strict=True))
            for decision, group in notes:
                self.rows[group, column[decision.token]] += 1
            for buffer in decided:
                buffer.add(findings.values, notes)
            mistaken.add(findings.mistake_values, list(findings.contrasts))
            self._add_tested(voted, findings, [numbers[index] for index in indices])
            self.mistakes += torch.tensor([len(findings.contrasts), findings.gap])
            failed[indices], margins[indices] = torch.tensor(findings.failed), findings.margins
        for buffer in (*decided, mistaken, voted):
            buffer.flush()
        groups = [example.row.group for example in self.examples]
        return self._scores() | {
            "failed": np.array(workers.joined(failed.tolist()), dtype=bool),
            "spread": np.array([spread_within(workers.joined(margins.tolist()), groups)], np.float32),
        }

    def _add_tested(self, buffer: _Buffer, findings: _Findings, numbers: list[int]) -> None:
        tested = {at: self.design.row_of[n] for at, n in enumerate(numbers) if n in self.design.row_of}
        values = {path: site_values[list(tested)] for path, site_values in findings.choice_values.items()}
        buffer.add(values, list(tested.values()))

    def _look(self, examples: list[Example], batch: Batch) -> _Findings:
        # A long answer's activations would take gigabytes. A second pass then reads the few that count.
        is_long = len(batch.wanted) > 4 * self.runner.reads
        seen = capture(self.runner, batch, [] if is_long else self.sites)
        readings = _finite(read(self.runner, examples, batch, seen.states))
        decisions = [self.decider.decide(options) for options in readings]
        positions = (self.decider.choice(example).position for example in examples)
        choices = [options[0].slots[at] for options, at in zip(readings, positions, strict=True)]
        errors = [mistake(options) for options in readings]
        mistakes = [m for m in errors if m and max(m.token, *m.rivals) < self.lens.size]
        right, wrong = [m.token for m in mistakes], [m.rivals[0] for m in mistakes]
        contrasts = (self.lens.columns(right) - self.lens.columns(wrong)).T
        gap = sum(_logit_gaps(self.runner, seen.states, mistakes))
        places = [[d.slot for d in decisions], choices, [m.slot for m in mistakes]]
        if is_long:
            wanted = [batch.wanted[slot] for chosen in places for slot in chosen]
            seen = capture(self.runner, replace(batch, wanted=wanted), self.sites)
            places = [chosen.tolist() for chosen in torch.arange(len(wanted)).split(list(map(len, places)))]
        at_decisions, at_choices, at_mistakes = (
            {path: values[chosen] for path, values in seen.activations.items()} for chosen in places
        )
        return _Findings(
            decisions,
            at_decisions,
            at_choices,
            at_mistakes,
            contrasts / seen.spread[places[2]].to(contrasts.device),
            gap,
            [m is not None for m in errors],
            torch.stack([margin(options) for options in readings]).float(),
        )

    def _scores(self) -> dict[str, np.ndarray]:
        rows, (failing, gap) = workers.summed(self.rows), workers.summed(self.mistakes).tolist()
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
        tensors = {
            "right": total("right").T.int(),
            "rows": sizes[:, 0].int(),
            "precision": precision.mean(0) * undefined,
            "recall": recall.mean(0),
            "f1": f1.mean(0) * undefined,
            "contribution": total("contribution") / max(failing, 1),
            "near_top": torch.cat([tally.near_top for tally in self.tallies]),
            "gap": torch.tensor([gap / max(failing, 1)]),
            **find_sound(self.votes, self.design),
        }
        return {name: tensor.numpy() for name, tensor in tensors.items()}
