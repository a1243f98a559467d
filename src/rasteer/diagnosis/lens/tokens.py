"""Telling a reader what a component is for: by the task's own tokens, by examples, and by the vocabulary."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rasteer.diagnosis.causal.margins import sample
from rasteer.diagnosis.lens.decisions import Decider, mistake
from rasteer.diagnosis.lens.logits import Lens, directions_of
from rasteer.diagnosis.records import Description, Excerpt, beginning, prompt_end
from rasteer.measure.examples import Example
from rasteer.measure.readout import read
from rasteer.model.anatomy.sites import Site
from rasteer.model.chat.encoding import Tokens
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.capture import capture
from rasteer.model.hooks.silencing import locate
from rasteer.patches.low_rank import LowRank

_ROWS = 32
_TOKENS = 5
_EXAMPLES = 3
# A token describes a component that puts it first, or last, on this share of the rows.
_OFTEN = 0.15
# The margin over the noise level, in standard deviations.
# Rare tokens have long vectors, so the tails are heavier than normal ones.
_CLEAR_OF_NOISE = 2
# A component's site, and its inputs there.
Home = tuple[Site, slice]


@dataclass(frozen=True)
class _Row:
    """Each field holds two places: where the task's answers differ, and where the model goes wrong."""

    values: Tensor  # [2, inputs]: the components' activations, joined
    tokens: tuple[Tokens, Tokens]  # Those in play.


def describe(
    runner: Runner, examples: Sequence[Example], names: Sequence[str], at_mistakes: Collection[str] = ()
) -> tuple[dict[str, Description], dict[str, list[str]]]:
    """For each name, its description, and the vocabulary's tokens that its mean write promotes.

    A few rows are read where the task's answers differ. The names `at_mistakes` are read where the model
    goes wrong instead, if it does so earlier.
    """
    if not names:
        return {}, {}
    lens, drawn = Lens(runner), sample(examples, _ROWS)
    homes = [locate(runner, runner.shape.position(name)) for name in names]
    rows = _read(runner, Decider(examples, lens.size), drawn, homes)
    places = [int(name in at_mistakes) for name in names]
    by_name = torch.stack([row.values for row in rows]).split([site.width for site, _ in homes], 2)
    writes = writes_of(homes, [values[:, place] for values, place in zip(by_name, places, strict=True)])
    in_play = [sorted({t for row in rows for t in row.tokens[place] if t < lens.size}) for place in (0, 1)]
    columns = [lens.columns(tokens).cpu() for tokens in in_play]
    pieces = [[runner.encoder.pieces[token] for token in tokens] for tokens in in_play]
    lengths = lens.normed(writes).norm(dim=2).cpu().numpy()
    descriptions = {
        name: _description((written @ columns[place]).numpy(), pieces[place], length, drawn)
        for name, written, length, place in zip(names, writes.cpu(), lengths, places, strict=True)
    }
    return descriptions, dict(zip(names, standing_out(runner, lens, writes.mean(1)), strict=True))


def _read(runner: Runner, decider: Decider, examples: list[Example], homes: list[Home]) -> list[_Row]:
    sites = list({site.path: site for site, _ in homes}.values())

    def work(items: list[tuple[Example, int]], batch: Batch) -> list[_Row]:
        seen, slots, in_play = capture(runner, batch, sites), [], []
        by_row = read(runner, [example for example, _ in items], batch, seen.states)
        for (example, position), readings in zip(items, by_row, strict=True):
            slot, wrong = readings[0].slots[position], mistake(readings)
            tokens = tuple(token for option in example.options for token in option.tokens[position:][:1])
            mistaken = (wrong.token, *wrong.rivals) if wrong else tokens
            in_play.append((tokens + mistaken if wrong and wrong.slot == slot else tokens, mistaken))
            slots.append((slot, wrong.slot if wrong else slot))
        columns = [seen.activations[site.path][:, inputs].to(runner.device) for site, inputs in homes]
        values = torch.cat(columns, 1)[torch.tensor(slots)].cpu()
        return [_Row(row.clone(), tokens) for row, tokens in zip(values, in_play, strict=True)]

    items = [(_up_to(example, at := decider.choice(example).position), at) for example in examples]
    with runner.reusing_prefix():
        return runner.map(items, lambda item: item[0].spans(), work, "Reading components")


def _up_to(example: Example, position: int) -> Example:
    """Without the rest of a long answer, which would be most of the work."""
    tokens = example.answer.tokens
    if example.has_distractors or position == len(tokens) - 1:
        return example
    return replace(example, options=(replace(example.answer, tokens=tokens[: position + 1], ending=None),))


def _description(
    logits: np.ndarray, pieces: list[str], lengths: np.ndarray, examples: list[Example]
) -> Description:
    """`logits` is [rows, pieces], and `lengths` [rows] are those of the writes."""

    def often_first(values: np.ndarray) -> list[str]:
        counts = Counter(values.argmax(1)[values.max(1) > 0].tolist())
        return [pieces[at] for at, count in counts.most_common(_TOKENS) if count >= _OFTEN * len(values)]

    strongest = [examples[at] for at in np.argsort(-lengths, kind="stable") if lengths[at] > 0]
    excerpts = [Excerpt(prompt_end(e.row.prompt, 100), beginning(e.answer.text, 60)) for e in strongest]
    return Description(often_first(logits), often_first(-logits), list(dict.fromkeys(excerpts))[:_EXAMPLES])


def writes_of(homes: Sequence[Home], values: Sequence[Tensor], update: LowRank | None = None) -> Tensor:
    """Each component's activations [..., width] as its writes: [components, ..., hidden]."""
    writes: dict[int, Tensor] = {}
    for site in {site.path: site for site, _ in homes}.values():
        directions = directions_of(site, update)
        for index, (home, inputs) in enumerate(homes):
            if home is site:
                writes[index] = values[index].to(directions.device) @ directions[inputs]
    return torch.stack([writes[index].to(writes[0].device) for index in range(len(homes))])


def standing_out(runner: Runner, lens: Lens, writes: Tensor) -> list[list[str]]:
    """For writes [components, hidden], the top tokens whose lens logits are too high to be noise.

    The largest of n normal values is near sqrt(2 ln n) deviations. And a write that mainly holds tokens down
    lifts whatever lies opposite them, so a token must also stand further out than the lowest one does.
    """
    logits = lens.logits(writes)
    noise = (math.sqrt(2 * math.log(lens.size)) + _CLEAR_OF_NOISE) * logits.std(1)
    top, bars = logits.topk(_TOKENS), noise.maximum(-logits.amin(1))
    clear = top.indices.where(top.values > bars[:, None], -1).tolist()
    return [[runner.encoder.pieces[token] for token in tokens if token >= 0] for tokens in clear]
