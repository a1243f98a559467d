"""One prompt's logit difference, split among the heads and neurons that write it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rasteer.diagnosis.decisions import Decider, Decision, mistake
from rasteer.diagnosis.lens import Lens, directions_of
from rasteer.diagnosis.tokens import locate, top_tokens
from rasteer.errors import RasteerError
from rasteer.measure.accuracy import score
from rasteer.measure.examples import Example
from rasteer.measure.readout import read
from rasteer.model.batching import Span, lay_out
from rasteer.model.capture import capture
from rasteer.model.generation import generate_tokens
from rasteer.model.runner import Runner
from rasteer.patches.change import Change


@dataclass(frozen=True)
class TokenPair:
    """The right token against the wrong one, after the first `position` tokens of the answer."""

    position: int
    right: int
    wrong: int


@torch.no_grad()
def find_token_pair(runner: Runner, example: Example, change: Change) -> tuple[TokenPair, bool]:
    """Where the model goes wrong, or else where it comes closest to that; and whether it does go wrong."""
    batch = lay_out(example.spans(), 0)
    with change.steer(runner)():
        readings = read(runner.encoder, [example], batch, runner.logits(batch))[0]
    answer, found = readings[0], mistake(readings)
    if found:
        decision = found
    elif example.has_distractors:
        decision = Decider([example], runner.encoder.size).decide(readings)
    else:
        at = int(answer.leads.amin(1).argmin())
        decision = Decision(answer.slots[at], answer.option.tokens[at], (answer.wrong_tokens(at)[0],))
    wrong = decision.rivals[0]
    if wrong >= runner.encoder.size:
        real = (token for token in answer.top_tokens[0].tolist() if token < runner.encoder.size)
        wrong = next(token for token in (*real, 0, 1) if token != decision.token)
    return TokenPair(answer.slots.index(decision.slot), decision.token, wrong), found is not None


def account(
    runner: Runner, example: Example, change: Change, pair: TokenPair, top: int, match: str, new_tokens: int
) -> dict[str, Any]:
    """What the model says under `change`, whether that is right, and the attribution."""
    with change.steer(runner)():
        (outcome,) = score(runner, [example])
        (written,) = generate_tokens(runner, [example.context], new_tokens)
    return {
        "says": runner.encoder.continuation(example.context, written.tokens),
        "correct": outcome.correct(match),
        "respelled": outcome.by_text and not outcome.by_tokens,
        **attribute(runner, example, pair, change, top),
    }


@torch.no_grad()
def attribute(runner: Runner, example: Example, pair: TokenPair, change: Change, top: int) -> dict[str, Any]:
    """The `top` parts on each side (0 for all). With the other heads, other neurons and `remainder`,
    they add up to `logit_difference`. The remainder is the embedding, the biases, any uncovered
    blocks, and the effect of a logit cap.
    """
    tokens = example.context + example.answer.tokens[: pair.position]
    batch = lay_out([Span(tokens, len(tokens) - 1)], 0)
    with Change(update=change.update).steer(runner)():
        seen = capture(runner, batch, runner.anatomy.sites, change.gains)
    lens, slot = Lens(runner), 0
    difference = float(seen.logits[slot, pair.right] - seen.logits[slot, pair.wrong])
    right, wrong = lens.columns([pair.right, pair.wrong]).T
    contrast = (right - wrong) / float(seen.spread[slot])
    parts = torch.zeros(runner.shape.size)
    for site in runner.anatomy.sites:
        values = seen.activations[site.path][slot]
        effects = values * (directions_of(site, change.update) @ contrast.to(values.device))
        parts[site.place] = effects.view(site.count, -1).sum(1).cpu()
    if not parts.isfinite().all():
        raise RasteerError("The model's activations are not finite in this dtype. Use --dtype float32.")
    shown = _extremes(parts, top)
    names = [runner.shape.name(position) for position in shown]
    leading = list(dict.fromkeys(names[:20] + names[-20:]))
    homes = [locate(runner, name) for name in leading]
    tops = top_tokens(
        runner, lens, homes, [seen.activations[site.path][slot, at] for site, at in homes], change.update
    )
    promotes = dict(zip(leading, tops, strict=True))
    rest = parts.index_fill(0, torch.tensor(shown), 0).double()
    return {
        "logit_difference": difference,
        "parts": [
            {
                "name": name,
                "contribution": float(parts[position]),
                "promotes": promotes.get(name, []),
                "gain": change.gains.get(name, 1.0),
            }
            for name, position in zip(names, shown, strict=True)
        ],
        "other_heads": float(rest[runner.shape.span("heads")].sum()),
        "other_neurons": float(rest[runner.shape.span("neurons")].sum()),
        "remainder": difference - float(parts.double().sum()),
    }


def _extremes(parts: Tensor, top: int) -> list[int]:
    """From the strongest for the right token to the strongest for the wrong one."""
    order = parts.argsort(descending=True, stable=True).tolist()
    return order[:top] + order[-top:] if 0 < 2 * top < len(order) else order
