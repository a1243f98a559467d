"""The tokens that a component promotes on a task, to tell a reader what it is for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rasteer.diagnosis.decisions import Decider
from rasteer.diagnosis.lens import Lens, directions_of
from rasteer.measure.examples import Example
from rasteer.measure.readout import read
from rasteer.measure.side_effects import spread_out
from rasteer.model.anatomy import Site
from rasteer.model.batching import Batch
from rasteer.model.capture import capture
from rasteer.model.runner import Runner
from rasteer.patches.low_rank import LowRank

_ROWS = 32
_TOKENS = 5


def promoted_tokens(
    runner: Runner, examples: Sequence[Example], names: Sequence[str]
) -> dict[str, list[str]]:
    """For each name, the top tokens of its mean write at the decision positions of a few rows."""
    if not names:
        return {}
    lens, decider = Lens(runner), Decider(examples, runner.encoder.size)
    homes = [locate(runner, name) for name in names]
    sites = list({site.path: site for site, _ in homes}.values())

    def work(own: list[Example], batch: Batch) -> list[list[Tensor]]:
        seen = capture(runner, batch, sites)
        slots = [decider.decide(readings).slot for readings in read(runner.encoder, own, batch, seen.logits)]
        columns = [seen.activations[site.path][slots, inputs].cpu() for site, inputs in homes]
        return [[column[row] for column in columns] for row in range(len(own))]

    rows = runner.map(spread_out(examples, _ROWS), Example.spans, work, "Reading components")
    means = [torch.stack(values).mean(0) for values in zip(*rows, strict=True)]
    return dict(zip(names, top_tokens(runner, lens, homes, means), strict=True))


def locate(runner: Runner, name: str) -> tuple[Site, slice]:
    """A component's site, and its inputs there."""
    position = runner.shape.position(name)
    site = next(site for site in runner.anatomy.sites if site.place.start <= position < site.place.stop)
    start = (position - site.place.start) * site.width
    return site, slice(start, start + site.width)


def top_tokens(
    runner: Runner,
    lens: Lens,
    homes: Sequence[tuple[Site, slice]],
    values: Sequence[Tensor],
    update: LowRank | None = None,
) -> list[list[str]]:
    """`values` holds each component's activation: [width]."""
    writes: dict[int, Tensor] = {}
    for site in {site.path: site for site, _ in homes}.values():
        directions = directions_of(site, update)
        for index, (home, inputs) in enumerate(homes):
            if home is site:
                writes[index] = lens.fold(values[index].to(directions.device) @ directions[inputs])
    logits = lens.logits(torch.stack([writes[index] for index in range(len(homes))]))
    return [[runner.encoder.pieces[token] for token in row] for row in logits.topk(_TOKENS).indices.tolist()]
