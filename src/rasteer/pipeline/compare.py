"""The stages of one row of `compare`: propose, choose on dev rows, and only then measure on test rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rasteer.baselines.control import control
from rasteer.baselines.registry import ROWS
from rasteer.measure.examples import hash_examples
from rasteer.measure.guard import Passage
from rasteer.measure.kl import mean_kls
from rasteer.measure.side_effects import over_production
from rasteer.methods.base import NotApplicable
from rasteer.methods.context import Candidate, Context
from rasteer.pipeline.inputs import Inputs
from rasteer.pipeline.records import candidate_records, evaluation
from rasteer.results.comparison import ComparisonRow
from rasteer.results.records import RowTime, Seconds
from rasteer.selection.budget import Selection
from rasteer.selection.verdict import choose_on_dev
from rasteer.storage import cached_json
from rasteer.storage.timings import Timings, recording

# The part of a row's time that each cached stage belongs to. All the others are "making".
_PARTS = {
    "diagnosis": "diagnosis",
    "guard": "guard text",
    "neighbourhood": "guard text",
    "scores": "choosing",
    "kl": "choosing",
}


def compare_row(name: str, inputs: Inputs, text: Sequence[Passage]) -> ComparisonRow:
    """`text` is human text, on which KL is reported too."""
    context, test = inputs.context(), inputs.splits["test"]
    if name == "base":
        return ComparisonRow(
            name, "done", test=evaluation(test, context.base(test), "test", context.match), kl=0.0, size=0
        )
    if name == "control":
        counts = cached_json("control", context.key(context.train), lambda: control(context))
        return ComparisonRow(name, "done", generality=counts)
    try:
        with recording() as timings:
            selection = select_row(name, inputs)
    except NotApplicable as reason:
        return ComparisonRow(name, "not_applicable", str(reason))
    row = ComparisonRow(
        name, "done", time=_time(timings), candidates=candidate_records(selection, context.match)
    )
    if selection.chosen is None:
        return replace(row, status="over_budget", note=_why_none(context, selection.candidates))
    return _measured(row, inputs, selection, text)


def select_row(name: str, inputs: Inputs) -> Selection:
    """Each row has a context of its own, so that it is charged for every stage that it uses."""
    # Only the grid carries over: `steps` is not meant for rasteer's own methods, which keep their defaults.
    options = inputs.config if name in ("lora", "ia3") else inputs.config.replace(steps=None)
    method = ROWS[name](inputs.context(), options)
    if not method.has_budget:
        method = replace(method, context=replace(method.context, max_kl=math.inf))
    return choose_on_dev(method)[1]


def _measured(
    row: ComparisonRow, inputs: Inputs, selection: Selection, text: Sequence[Passage]
) -> ComparisonRow:
    context, test, chosen = inputs.context(), inputs.splits["test"], selection.chosen
    assert chosen
    runner, change = context.runner, chosen.change
    scores = evaluation(test, context.score(chosen, test, "Scoring the test rows"), "test", context.match)
    row = replace(
        row, setting=chosen.label, dev_accuracy=chosen.accuracy(context.match), test=scores, size=change.size
    )
    if selection.kl is None:
        return replace(row, note="The model is unchanged, but its caller must know where this task is due.")
    key = runner.key, change.id, hash_examples(test)
    return replace(
        row,
        kl=selection.kl.kl,
        text_kl=mean_kls(runner, text, [change])[0] if text else None,
        over_production=cached_json(
            "over-production", key, lambda: over_production(runner, test, change.steer(runner))
        ),
    )


def _time(timings: Timings) -> RowTime:
    def total(part: str | None) -> Seconds:
        own = [spent for stage, *spent in timings.values() if part in (None, _PARTS.get(stage, "making"))]
        return {"seconds": round(sum(s[0] for s in own), 2), "cpu_seconds": round(sum(s[1] for s in own), 2)}

    parts = dict.fromkeys(_PARTS.get(stage, "making") for stage, *_ in timings.values())
    return {**total(None), "parts": {part: total(part) for part in parts}}


def _why_none(context: Context, candidates: list[Candidate]) -> str:
    changing = [candidate for candidate in candidates if candidate.acts and math.isfinite(candidate.kl)]
    note = f"Nothing fits the KL budget of {context.max_kl:g}."
    if not changing:
        return note + " No setting both changes the model and has a finite KL."
    mildest = min(changing, key=lambda candidate: candidate.kl)
    return f"{note} The mildest setting, {mildest.label}, has a KL of about {mildest.kl:.2g}."
