"""How far a steered model's predictions move: KL(base || steered) from raw logits, and log-odds."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from rasteer.measure.guard import Passage, guarded_tokens, hash_passages
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner, Steer
from rasteer.model.execution.vocabulary import token_log_odds
from rasteer.patches.change import Intervention
from rasteer.storage import cached_json
from rasteer.storage.cache import cached_tensors

_POSITIONS_AT_ONCE = 128


@dataclass(frozen=True)
class Divergence:
    """Each list holds, for each passage, a tensor [guarded tokens], in nats."""

    passages: Sequence[Passage]
    by_token: list[Tensor]
    base_loss: list[Tensor]
    loss: list[Tensor]

    @property
    def kl(self) -> float:
        """The mean for each token; infinite if any value is not finite, so that it fails every budget."""
        mean = float(torch.cat(self.by_token).double().mean())
        return max(mean, 0.0) if math.isfinite(mean) else math.inf


def base_states(runner: Runner, passages: Sequence[Passage]) -> dict[Passage, Tensor]:
    """Each passage's last hidden states, [guarded tokens, hidden]: all that a KL needs of the base model."""

    def work(_: list[Passage], batch: Batch) -> list[Tensor]:
        states = runner.hidden(batch).cpu()
        return [states[slots] for slots in batch.slots]

    def build() -> dict[str, Tensor]:
        with runner.reusing_prefix():
            return {"states": torch.cat(runner.map(passages, Passage.spans, work, "Reading guard text"))}

    if not passages:
        return {}
    states = cached_tensors("states", (runner.key, hash_passages(passages)), build)["states"]
    return dict(zip(passages, states.split(list(map(len, passages))), strict=True))


def divergences(
    runner: Runner,
    passages: Sequence[Passage],
    steers: Sequence[Steer],
    base: dict[Passage, Tensor] | None = None,
) -> list[Divergence]:
    """One divergence for each steer. They share batches, and the base model runs once, unless it is given."""

    def work(part: list[Passage], batch: Batch) -> list[Tensor]:
        def states_under(steer: Steer) -> Tensor:
            with steer():
                return runner.hidden(batch)[batch.all_slots]

        states = list(map(states_under, steers))
        states.insert(
            0, torch.cat([base[p] for p in part]).to(states[0]) if base else states_under(nullcontext)
        )
        targets = torch.tensor(guarded_tokens(part))
        chunks = zip(*(column.split(_POSITIONS_AT_ONCE) for column in (targets, *states)), strict=True)
        table = torch.cat([_compare(runner, sides, due) for due, *sides in chunks])
        return [rows.clone() for rows in table.cpu().split(list(map(len, part)))]

    tables = runner.map(passages, Passage.spans, work, "Measuring KL")
    return [
        Divergence(
            passages,
            [table[:, index, 0] for table in tables],
            [table[:, 0, 1] for table in tables],
            [table[:, index, 1] for table in tables],
        )
        for index in range(1, len(steers) + 1)
    ]


def divergence(runner: Runner, passages: Sequence[Passage], steer: Steer) -> Divergence:
    return divergences(runner, passages, [steer])[0]


def mean_kls(runner: Runner, passages: Sequence[Passage], changes: Sequence[Intervention]) -> list[float]:
    """Each change's KL, as a cached stage."""

    def build() -> list[float]:
        steers = [change.steer(runner) for change in changes]
        return [
            moved.kl for moved in divergences(runner, passages, steers, base=base_states(runner, passages))
        ]

    return cached_json("kl", (runner.key, hash_passages(passages), [change.id for change in changes]), build)


def cached_divergence(runner: Runner, passages: Sequence[Passage], change: Intervention) -> Divergence:
    """`divergence`, as a cached stage."""

    def build() -> list[list[list[float]]]:
        moved = divergence(runner, passages, change.steer(runner))
        return [
            [values.tolist() for values in part] for part in (moved.by_token, moved.base_loss, moved.loss)
        ]

    parts = cached_json("kl", (runner.key, hash_passages(passages), change.id), build)
    return Divergence(passages, *(list(map(torch.tensor, part)) for part in parts))


def _compare(runner: Runner, states: list[Tensor], targets: Tensor) -> Tensor:
    """Hidden states [positions, hidden], the base's first -> [positions, states, (KL, loss)]."""
    base = runner.anatomy.logits(states[0]).log_softmax(-1)
    weights, targets = base.exp(), targets.to(base.device)[:, None]
    columns = [torch.stack([base.new_zeros(len(base)), -base.gather(1, targets)[:, 0]], -1)]
    for state in states[1:]:
        steered = runner.anatomy.logits(state).log_softmax(-1)
        loss = -steered.gather(1, targets)[:, 0]
        columns.append(torch.stack([-steered.sub_(base).mul_(weights).sum(-1), loss], -1))
    return torch.stack(columns, 1)


def passage_log_odds(
    runner: Runner, passages: Sequence[Passage], change: Intervention, label: str
) -> list[Tensor]:
    """For each passage: [guarded tokens]. Unlike a probability, they still move where a model is sure."""

    def work(batch_passages: list[Passage], batch: Batch) -> Sequence[Tensor]:
        states = runner.hidden(batch)[batch.all_slots]
        odds, _ = token_log_odds(runner.anatomy, states, guarded_tokens(batch_passages))
        return odds.cpu().split(list(map(len, batch_passages)))

    def build() -> dict[str, Tensor]:
        with change.steer(runner)(), runner.reusing_prefix((runner.key, change.id)):
            return {"odds": torch.cat(runner.map(passages, Passage.spans, work, label))}

    if not passages:
        return []
    key = runner.key, hash_passages(passages), change.id
    return list(cached_tensors("log-odds", key, build)["odds"].split(list(map(len, passages))))
