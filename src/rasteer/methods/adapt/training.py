"""The steps of `adapt`: Adam in whitened coordinates, within a trust region that follows the KL budget."""

import random
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from rasteer.config.methods import AdaptConfig
from rasteer.config.selection import SELECTION
from rasteer.errors import log
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.measure.kl import base_states
from rasteer.measure.readout import read
from rasteer.methods.adapt.losses import row_loss
from rasteer.methods.adapt.sampling import HardRowSampler, epochs
from rasteer.methods.adapt.update import Update
from rasteer.methods.adapt.whitening import GuardStatistics
from rasteer.methods.context import Context
from rasteer.methods.gradients import add_gradient, passage_kls
from rasteer.model.anatomy import Site
from rasteer.model.batching import Batch
from rasteer.patches.low_rank import LowRank
from rasteer.progress import progress


class Revision(NamedTuple):
    """An earlier update to train further, and rows of the `tasks` that it must go on getting right."""

    update: LowRank
    rows: Sequence[Example]
    tasks: int


class Training:
    """`sure` is the lead in logits past which a token is left alone, and `budget` is the most KL."""

    def __init__(
        self,
        context: Context,
        train: Sequence[Example],
        sites: Sequence[Site],
        statistics: GuardStatistics,
        config: AdaptConfig,
        sure: float,
        budget: float,
        revision: Revision | None = None,
    ) -> None:
        runner, guard, rng = context.runner, context.guard, random.Random(context.seed)
        self._runner, self._config, self._sure, self._rows = runner, config, sure, len(train)
        self._largest_radius = radius = (config.radius_per_kl * min(budget, config.largest_budget)) ** 0.5
        start, replayed, tasks = revision or Revision(LowRank(), (), 0)
        self.update = Update(
            sites, statistics.whiteners, runner.shape.hidden, config, context.seed, radius, start
        )
        self._add_gradient = partial(add_gradient, runner, self.update.weights, self.update.applied)
        self._sampler = HardRowSampler(train, context.held, config, context.seed)
        # Each with the weight of its rows' mean loss. Every earlier task counts as much as the new one.
        self._samplers = [(self._sampler, 1)]
        if replayed:
            count = min(config.replayed_rows_each * tasks, config.most_replayed_rows)
            self._samplers.append(
                (HardRowSampler(replayed, (), config.replace(rows=count), context.seed), tasks)
            )
        kept, near, self._held_out = guard.kept("fit"), guard.neighbourhood(train), guard.held_out("choose")
        self._base = (
            statistics.states | base_states(runner, kept + near) | base_states(runner, self._held_out)
        )
        self._guards = [
            (epochs(guard.samples("fit"), rng), config.guard_passages, 1.0),
            (epochs(kept, rng), 1, config.keep_weight),
            (epochs(near, rng), 1, config.neighbourhood_weight),
        ]
        self._earlier_kl = context.earlier_kl
        self._allowance = max(SELECTION.headroom * budget - self._earlier_kl, 0) * config.budget_share
        # The measured KL for each unit of the predicted. Until it is known, the budget does not bind.
        self._calibration = 0.0

    def run(self) -> None:
        """The learning rate holds until the rows are learnt, and falls to zero over as many steps again."""
        config, weights = self._config, self.update.weights
        shares = (1.0, self.update.new_weights), (config.revision_rate, self.update.old_weights)
        groups = [{"params": own, "share": share} for share, own in shares if own]
        optimiser = torch.optim.AdamW(groups, betas=config.betas, weight_decay=config.weight_decay, eps=1e-12)
        steps, step, done = config.steps or config.most_steps_for(self._rows), 0, 0.0
        with progress("Training a low-rank update", 1) as advance:
            while step < steps:
                if not config.steps and self._sampler.accuracy >= config.learnt:
                    steps = min(steps, max(2 * step, config.least_steps_for(self._rows)))
                pace = min((step + 1) / config.warm_up, 1, 2 * (1 - step / steps))
                for own in optimiser.param_groups:
                    own["lr"] = config.learning_rate * pace * own["share"]
                optimiser.zero_grad()
                leads = [
                    lead for sampler, weight in self._samplers for lead in self._add_rows(sampler, weight)
                ]
                self._add_penalty()
                # The loss falls a hundredfold, faster than Adam forgets, so every gradient gets one length.
                if torch.nn.utils.clip_grad_norm_(weights, 1e-3).isfinite():
                    optimiser.step()
                if step in (steps // 2, steps * 4 // 5) or (self.update.old_weights and step == steps // 6):
                    self._calibrate()
                self._resize(leads, pace)
                log.debug(
                    "Step %d: %.2f right, radius %.3g, predicted KL %.2g x %.2g",
                    step,
                    self._sampler.accuracy,
                    self.update.radius,
                    self.update.predicted_kl(),
                    self._calibration,
                )
                advance(share := (1 - done) / (steps - step))
                step, done = step + 1, done + share

    def _add_rows(self, sampler: HardRowSampler, weight: float) -> list[float]:
        """Returns the rows' least leads."""
        rows, leads = sampler.take(), {}

        def losses(own: list[Example], batch: Batch) -> Tensor:
            readings = read(self._runner, own, batch, normalise=True)
            found = [row_loss(reading, self._sure) for reading in readings]
            leads.update({id(row): lead for row, (_, lead) in zip(own, found, strict=True)})
            return torch.stack([loss for loss, _ in found])

        found = self._add_gradient(rows, Example.spans, losses, weight / len(rows))
        sampler.note(rows, found.tolist(), [leads[id(row)] for row in rows])
        return list(leads.values())

    def _add_penalty(self) -> None:
        """All kinds of guard text share one batch. The penalty grows as the trust region narrows."""
        shares: dict[Passage, float] = {}
        for stream, count, weight in self._guards:
            passages = list(islice(stream, count))
            shares |= {passage: weight / sum(map(len, passages)) for passage in passages}

        def losses(own: list[Passage], batch: Batch) -> Tensor:
            kls = self._kls(own, batch)
            return kls * kls.new_tensor([shares[passage] for passage in own])

        penalty = self._config.penalty / max(self.update.radius**2, 1e-12)
        self._add_gradient(list(shares), Passage.spans, losses, penalty)

    def _kls(self, passages: list[Passage], batch: Batch) -> Tensor:
        return passage_kls(self._runner, passages, batch, self._base)

    def _calibrate(self) -> None:
        with torch.no_grad(), self.update.applied():
            sums = self._runner.map(
                self._held_out, Passage.spans, lambda *own: self._kls(*own).tolist(), "Measuring KL"
            )
        added = sum(sums) / sum(map(len, self._held_out)) - self._earlier_kl
        self._calibration = added / max(self.update.predicted_kl(), 1e-30)

    def _resize(self, leads: list[float], pace: float) -> None:
        """Narrow the trust region if the budget is passed or every row is safely right, and else widen it."""
        config, update = self._config, self.update
        # Much of the KL of a fast step is noise, which dies away with the learning rate.
        excess = self._calibration * update.predicted_kl() / max(self._allowance * (1 + pace), 1e-30)
        if excess > 1:
            update.radius *= max(excess**-0.5, config.narrowing)
        elif min(leads) > config.safe_share * self._sure:
            update.radius *= config.narrowing**pace
        else:
            update.radius = min(update.radius * config.widening**pace, self._largest_radius)
