"""One prompt's logit difference, its measured causes, and its split among the components that write it."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from rasteer.diagnosis.causal.prompt_tokens import first_studied, token_effects
from rasteer.diagnosis.lens.decisions import Decider, Decision, mistake
from rasteer.diagnosis.lens.logits import Lens, directions_of
from rasteer.diagnosis.lens.tokens import standing_out, writes_of
from rasteer.diagnosis.records import Attribution, Cause, ModelExplanation, Part
from rasteer.errors import RasteerError
from rasteer.measure.accuracy import score
from rasteer.measure.examples import Example
from rasteer.measure.readout import read
from rasteer.model.chat.encoding import Tokens
from rasteer.model.execution.batching import lay_out
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.kv_cache import PrefixCache
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.capture import capture, write_sizes
from rasteer.model.hooks.silencing import last_tokens_batch, locate, silencing_effects
from rasteer.model.hooks.steering import gain_gradients, to_vector
from rasteer.patches.change import Change

T = TypeVar("T")
# With `top` at 0, the causes are shortlisted as for this many, and all that were measured are listed.
_ALL_CAUSES = 20
# A chat reply is followed this far past its answer's length, to show whether it ends.
_PAST_THE_END = 8
# For each cause to be listed, so many are measured: the most harmful by gradient, the most helpful, and
# those that write most. A gradient misjudges a write that is as large as the stream, as in the first layer.
_SHORTLIST = {"heads": (3, 2, 2), "neurons": (2, 2, 1)}
_LEAST_LISTED = 4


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
        readings = read(runner, [example], batch)[0]
    answer, wrong_choice = readings[0], mistake(readings)
    if wrong_choice:
        decision = wrong_choice
    elif example.has_distractors:
        decision = Decider([example], runner.encoder.size).decide(readings)
    else:
        at = int(answer.leads.amin(1).argmin())
        decision = Decision(answer.slots[at], answer.option.tokens[at], (answer.wrong_tokens(at)[0],))
    wrong = decision.rivals[0]
    if wrong >= runner.encoder.size:
        real = (token for token in answer.top_tokens[0].tolist() if token < runner.encoder.size)
        wrong = next(token for token in (*real, 0, 1) if token != decision.token)
    return TokenPair(answer.slots.index(decision.slot), decision.token, wrong), wrong_choice is not None


def explain_row(
    runner: Runner, example: Example, change: Change, pair: TokenPair, top: int, match: str, new_tokens: int
) -> ModelExplanation:
    """What the model says under `change`, whether that is right, its causes, and the attribution."""
    prefix = example.answer.tokens[: pair.position]
    if example.answer.ends_turn:
        new_tokens = max(new_tokens, len(example.answer.tokens) + _PAST_THE_END)
    # Every pass here is under `change`, so the early tokens of a long prompt need to run only once.
    with runner.reusing_prefix():
        direct = attribute(runner, example, pair, change, top)
        effects = _measure_causes(runner, example.context + prefix, pair, change, top or _ALL_CAUSES)
        with change.steer(runner)():
            tokens = token_effects(runner, example.context, prefix, pair.right, pair.wrong)
            (outcome,) = score(runner, [example])
            (written,) = generate_tokens(runner, [example.context], new_tokens)
    causes = [Cause(name=name, effect=effect) for name, effect in effects.items()]
    return {
        "says": runner.encoder.continuation(example.context, written.tokens),
        "ended": written.ended,
        "correct": outcome.correct(match),
        "respelled": outcome.by_text and not outcome.by_tokens,
        "causes": _ends(causes, top),
        "head_causes": _ends([cause for cause in causes if "H" in cause["name"]], top),
        "tokens": tokens,
        **direct,
    }


@torch.no_grad()
def attribute(runner: Runner, example: Example, pair: TokenPair, change: Change, top: int) -> Attribution:
    """The `top` parts on each side (0 for all). With the other heads, other neurons and `remainder`,
    they add up to `logit_difference`. The remainder is the embedding, the biases, any uncovered
    blocks, and the effect of a logit cap.
    """
    tokens = example.context + example.answer.tokens[: pair.position]
    batch = last_tokens_batch(runner, tokens, first_studied(len(tokens)))
    with Change(update=change.update).steer(runner)():
        seen = capture(runner, batch, runner.anatomy.sites, change.gains)
    lens, logits = Lens(runner), runner.anatomy.logits(seen.states)[0]
    difference = float(logits[pair.right] - logits[pair.wrong])
    right, wrong = lens.columns([pair.right, pair.wrong]).T
    contrast = (right - wrong) / float(seen.spread[0])
    parts = torch.zeros(runner.shape.size)
    for site in runner.anatomy.sites:
        values = seen.activations[site.path][0]
        effects = values * (directions_of(site, change.update) @ contrast.to(values.device))
        parts[site.place] = effects.view(site.count, -1).sum(1).cpu()
    if not parts.isfinite().all():
        raise RasteerError("The model's activations are not finite in this dtype. Use --dtype float32.")
    shown = _ends(parts.argsort(descending=True, stable=True).tolist(), top)
    names = [runner.shape.name(position) for position in shown]
    leading = list(dict.fromkeys(names[:20] + names[-20:]))
    homes = [locate(runner, runner.shape.position(name)) for name in leading]
    values_at_homes = [seen.activations[site.path][0, at] for site, at in homes]
    writes = writes_of(homes, values_at_homes, change.update)
    promotes = dict(zip(leading, standing_out(runner, lens, writes), strict=True))
    rest = parts.index_fill(0, torch.tensor(shown), 0).double()
    listed = [
        Part(name=name, contribution=push, promotes=promotes.get(name, []), gain=change.gains.get(name, 1.0))
        for name, push in zip(names, parts[shown].tolist(), strict=True)
    ]
    return {
        "logit_difference": difference,
        "parts": listed,
        "other_heads": float(rest[runner.shape.span("heads")].sum()),
        "other_neurons": float(rest[runner.shape.span("neurons")].sum()),
        "remainder": difference - float(parts.double().sum()),
    }


def _ends(ordered: list[T], top: int) -> list[T]:
    """The first `top` and the last `top`; 0 keeps all."""
    return ordered[:top] + ordered[-top:] if 0 < 2 * top < len(ordered) else ordered


def _measure_causes(
    runner: Runner, tokens: Tokens, pair: TokenPair, change: Change, top: int
) -> dict[str, float]:
    """The effect of each shortlisted component, worst first: enough to list `top` on each side.

    An effect is (right logit - wrong logit) after `tokens`, less the same with that component's gain at 0.
    """
    start = first_studied(len(tokens))
    estimates, sizes = _estimates(runner, tokens, start, pair, change)
    shortlist = []
    for kind, multiples in _SHORTLIST.items():
        span = runner.shape.span(kind)
        counts = [multiple * max(top, _LEAST_LISTED) for multiple in multiples]
        shortlist += [span.start + at for at in _shortlist(estimates[span], sizes[span], counts)]
    with change.steer(runner)():
        effects = silencing_effects(runner, tokens, pair.right, pair.wrong, shortlist, start)
    return {runner.shape.name(at): effects[at] for at in sorted(effects, key=effects.__getitem__)}


def _estimates(
    runner: Runner, tokens: Tokens, start: int, pair: TokenPair, change: Change
) -> tuple[Tensor, Tensor]:
    """Each component's effect by attribution patching, and the size of its write: both [components]."""
    batch, gains = last_tokens_batch(runner, tokens, start), to_vector(runner.shape, change.gains)
    with torch.no_grad(), change.steer(runner)():
        cache = PrefixCache(runner.prefix_of(batch)) if batch.prefix else None

    def difference() -> Tensor:
        logits = runner.anatomy.logits(runner.hidden(batch, cache))[0]
        return logits[pair.right] - logits[pair.wrong]

    studied = (torch.arange(len(batch.prefix), len(tokens)) >= start).float()[None].to_sparse()
    with Change(update=change.update).steer(runner)(), write_sizes(runner.anatomy) as sizes:
        gradients = gain_gradients(runner.anatomy.sites, gains, studied, difference)[0]
    return (gains * gradients).nan_to_num(0), sizes.nan_to_num(0)


def _shortlist(estimates: Tensor, sizes: Tensor, counts: list[int]) -> list[int]:
    chosen: list[int] = []
    for key, count in zip((-estimates, estimates, sizes), counts, strict=True):
        unchosen = key.index_fill(0, torch.tensor(chosen, dtype=torch.long), -torch.inf)
        chosen += unchosen.topk(min(count, len(key) - len(chosen))).indices.tolist()
    return chosen
