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
    """`values` joins the components' activations. The tokens are those in play at each position."""

    values: Tensor
    choice_tokens: Tokens
    mistake_tokens: Tokens


def describe(
    runner: Runner, examples: Sequence[Example], names: Sequence[str], at_mistakes: Collection[str] = ()
) -> tuple[dict[str, Description], dict[str, list[str]]]:
    """For each name, its description, and the vocabulary's tokens that its mean write promotes.

    A few rows are read where the task's answers differ. The names `at_mistakes` are read where the model
    goes wrong instead, if it does so earlier.
    """
    if not names:
        return {}, {}
    lens, decider = Lens(runner), Decider(examples, runner.encoder.size)
    homes = [locate(runner, runner.shape.position(name)) for name in names]
    drawn = sample(examples, _ROWS)
    rows = _read(runner, decider, drawn, homes, [name in at_mistakes for name in names])
    values = torch.stack([row.values for row in rows]).to(lens.device)
    writes = torch.stack(writes_of(lens, homes, values.split([site.width for site, _ in homes], 1)))
    lengths, descriptions = writes.norm(dim=2).tolist(), {}
    for is_early in {name in at_mistakes for name in names}:
        chosen = [index for index, name in enumerate(names) if (name in at_mistakes) == is_early]
        in_play = (row.mistake_tokens if is_early else row.choice_tokens for row in rows)
        tokens = sorted({token for part in in_play for token in part if token < lens.size})
        pieces = [runner.encoder.pieces[token] for token in tokens]
        logits = (writes[chosen].flatten(0, 1) @ lens.columns(tokens)).cpu()
        for index, by_row in zip(chosen, logits.split(len(rows)), strict=True):
            descriptions[index] = _description(by_row.numpy(), pieces, lengths[index], drawn)
    promotes = standing_out(runner, lens, writes.mean(1))
    return {name: descriptions[at] for at, name in enumerate(names)}, dict(zip(names, promotes, strict=True))


def _read(
    runner: Runner, decider: Decider, examples: list[Example], homes: list[Home], early: list[bool]
) -> list[_Row]:
    sites = list({site.path: site for site, _ in homes}.values())

    def work(rows: list[Example], batch: Batch) -> list[_Row]:
        seen, slots, in_play = capture(runner, batch, sites), [], []
        for example, readings in zip(rows, read(runner, rows, batch, seen.states), strict=True):
            position, wrong = positions[id(example)], mistake(readings)
            slot = readings[0].slots[position]
            tokens = tuple(token for option in example.options for token in option.tokens[position:][:1])
            mistaken = (wrong.token, *wrong.rivals) if wrong else tokens
            in_play.append((tokens + mistaken if wrong and wrong.slot == slot else tokens, mistaken))
            slots.append((slot, wrong.slot if wrong else slot))
        columns = [seen.activations[site.path][:, inputs].to(runner.device) for site, inputs in homes]
        at_choices, at_mistakes = torch.cat(columns, 1)[torch.tensor(slots).T].cpu()
        values = torch.where(is_early, at_mistakes, at_choices)
        return [_Row(row.clone(), *tokens) for row, tokens in zip(values, in_play, strict=True)]

    is_early = torch.tensor(early).repeat_interleave(torch.tensor([site.width for site, _ in homes]))
    places = [decider.choice(example).position for example in examples]
    shortened = list(map(_up_to, examples, places))
    positions = dict(zip(map(id, shortened), places, strict=True))
    with runner.reusing_prefix():
        return runner.map(shortened, Example.spans, work, "Reading components")


def _up_to(example: Example, position: int) -> Example:
    """Without the rest of a long answer, which would be most of the work."""
    tokens = example.answer.tokens
    if example.has_distractors or position == len(tokens) - 1:
        return example
    return replace(example, options=(replace(example.answer, tokens=tokens[: position + 1], ending=None),))


def _description(
    logits: np.ndarray, pieces: list[str], lengths: list[float], examples: list[Example]
) -> Description:
    """`logits` is [rows, pieces], and `lengths` [rows] are those of the writes."""

    def often_first(values: np.ndarray) -> list[str]:
        counts = Counter(values.argmax(1)[values.max(1) > 0].tolist())
        return [pieces[at] for at, count in counts.most_common(_TOKENS) if count >= _OFTEN * len(values)]

    strongest = [examples[at] for at in np.argsort(-np.array(lengths), kind="stable") if lengths[at] > 0]
    excerpts = [Excerpt(prompt_end(e.row.prompt, 100), beginning(e.answer.text, 60)) for e in strongest]
    return Description(often_first(logits), often_first(-logits), list(dict.fromkeys(excerpts))[:_EXAMPLES])


def writes_of(
    lens: Lens, homes: Sequence[Home], values: Sequence[Tensor], update: LowRank | None = None
) -> list[Tensor]:
    """Each component's activations [..., width] as its writes [..., hidden], on the lens's device."""
    writes: dict[int, Tensor] = {}
    for site in {site.path: site for site, _ in homes}.values():
        directions = directions_of(site, update)
        for index, (home, inputs) in enumerate(homes):
            if home is site:
                writes[index] = (values[index].to(directions.device) @ directions[inputs]).to(lens.device)
    return [writes[index] for index in range(len(homes))]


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
