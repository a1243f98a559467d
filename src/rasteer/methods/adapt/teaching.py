"""`adapt` on labelled rows alone: cross-entropy, within a trust region that follows the KL budget."""

import random
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch

from rasteer.config.methods import AdaptConfig
from rasteer.config.selection import SELECTION
from rasteer.measure.examples import Example
from rasteer.measure.guard import answer_passage
from rasteer.measure.kl import base_states, divergences
from rasteer.methods import training
from rasteer.methods.adapt.sampling import HardRowSampler, epochs
from rasteer.methods.adapt.update import Update
from rasteer.methods.adapt.variations import thinned
from rasteer.methods.adapt.whitening import GuardStatistics
from rasteer.methods.context import Context
from rasteer.methods.losses import CrossEntropy, Divergence, RowLoss, is_plain
from rasteer.methods.training import Plan, Score, Term
from rasteer.model.anatomy.sites import Site
from rasteer.patches.low_rank import LowRank


class Revision(NamedTuple):
    """An earlier update to train further, and rows of the `tasks` that it must go on getting right."""

    update: LowRank
    rows: Sequence[Example]
    tasks: int


class Teaching(Plan):
    """`enough` is the lead in logits past which a token is left alone, and `budget` is the most KL."""

    # The loss falls a hundredfold, faster than Adam forgets, so every gradient gets one length.
    clip = 1e-3

    def __init__(
        self,
        context: Context,
        train: Sequence[Example],
        sites: Sequence[Site],
        statistics: GuardStatistics,
        config: AdaptConfig,
        enough: float,
        budget: float,
        revision: Revision | None = None,
    ) -> None:
        runner, guard, seed = context.runner, context.guard, context.seed
        self._runner, self._config, self._enough, self._rows = runner, config, enough, len(train)
        self.steps = config.steps or config.most_steps_for(len(train))
        self._largest_radius = radius = (config.radius_per_kl * min(budget, config.largest_budget)) ** 0.5
        start, replayed, tasks = revision or Revision(LowRank(), (), 0)
        self.update = Update(
            sites, statistics.whiteners, runner.shape.hidden, config.rank, config.noise, seed, radius, start
        )
        self._sampler = HardRowSampler(train, context.protected, config, seed)
        # Each with the weight of its rows' mean loss. Every earlier task counts as much as the new one.
        self._samplers = [(self._sampler, 1)]
        if replayed:
            count = min(config.replayed_rows_each * tasks, config.most_replayed_rows)
            self._samplers.append((HardRowSampler(replayed, (), config.replace(rows=count), seed), tasks))
        self._drawn: list[list[Example]] = []
        self._varied, self._rng = set(map(id, train)), random.Random(seed)
        kept, near, self._held_out = guard.kept("train"), guard.neighbourhood(train), guard.held_out("choose")
        self._base = (
            statistics.states
            | base_states(runner, kept)
            | base_states(runner, near)
            | base_states(runner, self._held_out)
        )
        self._cross_entropy, self._row_loss = CrossEntropy(runner, enough), RowLoss(runner, enough)
        self._divergence, rng = Divergence(runner, self._base), random.Random(seed)
        self._guards = [
            (epochs(guard.samples("train"), rng), config.guard_passages, 1.0),
            (epochs(kept, rng), 1, config.keep_weight),
            (epochs(near, rng), 1, config.neighbourhood_weight),
        ]
        self._earlier_kl = context.earlier_kl
        self._allowance = max(SELECTION.headroom * budget - self._earlier_kl, 0) * config.budget_share
        # The measured KL for each unit of the predicted. Until it is known, the budget does not bind.
        self._calibration = 0.0

    def run(self) -> None:
        config, update = self._config, self.update
        shares = (1.0, update.new_weights), (config.revision_rate, update.old_weights)
        groups = [
            {"params": weights, "lr": share * config.learning_rate} for share, weights in shares if weights
        ]
        optimiser = torch.optim.AdamW(groups, betas=config.betas, weight_decay=config.weight_decay, eps=1e-12)
        training.train(self._runner, self, optimiser, update.applied, "Training a low-rank update")

    def learning_rate_scale(self, step: int) -> float:
        """The learning rate holds until the rows are learnt, and falls to zero over as many steps again."""
        return min((step + 1) / self._config.warm_up, 1, 2 * (1 - step / self.steps))

    def terms(self, step: int) -> list[Term]:
        self._drawn = [sampler.take() for sampler, _ in self._samplers]
        terms = [
            self._row_term(row, weight / len(rows))
            for rows, (_, weight) in zip(self._drawn, self._samplers, strict=True)
            for row in rows
        ]
        # The penalty grows as the trust region narrows.
        penalty = self._config.penalty / max(self.update.radius**2, 1e-12)
        for stream, count, weight in self._guards:
            passages = list(islice(stream, count))
            terms += [
                Term(self._divergence, one, penalty * weight / sum(map(len, passages))) for one in passages
            ]
        return terms

    def _row_term(self, row: Example, weight: float) -> Term:
        if not is_plain(row):
            return Term(self._row_loss, row, weight)
        if (share := self._config.dropped_words) and id(row) in self._varied:
            return Term(self._cross_entropy, thinned(self._runner.encoder, row, share, self._rng), weight)
        return Term(self._cross_entropy, answer_passage(row), weight)

    def observe(self, step: int, terms: list[Term], scores: list[Score]) -> None:
        config, remaining = self._config, iter(scores)
        for rows, (sampler, _) in zip(self._drawn, self._samplers, strict=True):
            sampler.note(rows, list(islice(remaining, len(rows))))
        if step in (self.steps // 2, self.steps * 4 // 5) or (
            self.update.old_weights and step == self.steps // 6
        ):
            self._calibrate()
        self._resize(
            min(score.lead for score in scores[: sum(map(len, self._drawn))]), self.learning_rate_scale(step)
        )
        if not config.steps and self._sampler.accuracy >= config.learnt:
            self.steps = min(self.steps, max(2 * (step + 1), config.least_steps_for(self._rows)))

    def _calibrate(self) -> None:
        (divergence,) = divergences(self._runner, self._held_out, [self.update.applied], base=self._base)
        self._calibration = (divergence.kl - self._earlier_kl) / max(self.update.predicted_kl(), 1e-30)

    def _resize(self, least_lead: float, rate_scale: float) -> None:
        """Narrow the trust region if the budget is passed or every row is safely right, and else widen it."""
        config, update = self._config, self.update
        # Much of the KL of a fast step is noise, which dies away with the learning rate.
        predicted = update.predicted_kl() if self._calibration else 0.0
        excess = self._calibration * predicted / max(self._allowance * (1 + rate_scale), 1e-30)
        if excess > 1:
            update.radius *= max(excess**-0.5, config.narrowing)
        elif least_lead > config.safe_share * self._enough:
            update.radius *= config.narrowing**rate_scale
        else:
            update.radius = min(update.radius * config.widening**rate_scale, self._largest_radius)
