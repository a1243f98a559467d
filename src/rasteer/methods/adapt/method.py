"""From train rows to `adapt`'s candidates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rasteer import workers
from rasteer.config.methods import AdaptConfig, FitConfig
from rasteer.config.selection import SELECTION
from rasteer.measure.examples import Example
from rasteer.methods.adapt.training import Revision, Training
from rasteer.methods.adapt.whitening import guard_statistics
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate, Context
from rasteer.methods.fit.descent import Schedule
from rasteer.model.anatomy import Site
from rasteer.patches.change import Change
from rasteer.patches.low_rank import LowRank
from rasteer.progress import heading
from rasteer.storage import cached


class Adapt(Method):
    stops_early = True

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        context = self.context
        main = weaker = self._trained(train, context.max_kl)
        floor, strength = self._fixed().earlier_kl, 1.0
        # KL falls about as the square of the strength, but more slowly far from the base model.
        for _ in range(SELECTION.attempts):
            if weaker.kl <= context.allowance or floor >= context.allowance:
                break
            strength *= 0.98 * ((context.allowance - floor) / (weaker.kl - floor)) ** 0.5
            weaker = main.at_strength(strength)
            context.measure([weaker])
        return list(dict.fromkeys([weaker, main]))

    def revises(self) -> bool:
        """Whether the earlier update is trained too. Without rows of each of its tasks, it would fade."""
        context, config = self.context, AdaptConfig.of(self.options)
        updated, sites = set(context.earlier.update.factors), {site.name for site in self._sites(config)}
        is_possible = bool(context.earlier_tasks and updated) and updated <= sites
        return is_possible and context.earlier_kl > config.revised_above * context.allowance

    def _fixed(self) -> Context:
        """With only as much of the earlier change as training leaves alone."""
        context = self.context
        return (
            replace(context, earlier=Change(context.earlier.gains), replayed=())
            if self.revises()
            else context
        )

    def beyond_budget(self, train: Sequence[Example]) -> list[Candidate]:
        config = AdaptConfig.of(self.options)
        if self.context.max_kl >= config.largest_budget:
            return []
        with heading("With a larger budget"):
            return [self._trained(train, config.looser * max(self.context.max_kl, config.usual_budget))]

    def _trained(self, train: Sequence[Example], budget: float) -> Candidate:
        context, config = self.context, AdaptConfig.of(self.options)
        # One Fisher matrix covers the sites of any task, so that a second task reuses it.
        covered, sure = self._sites(config), self._sure(train, config)
        is_closed = config.closed_set_repeats * len({example.answer.tokens for example in train}) <= len(
            train
        )
        revision = (
            Revision(context.earlier.update, context.replayed, len(context.earlier_tasks))
            if self.revises()
            else None
        )
        if is_closed and not revision:
            config = config.replace(
                frozen_share=config.closed_set_frozen_share, weight_decay=config.closed_set_weight_decay
            )

        def build() -> LowRank:
            statistics = guard_statistics(context.runner, context.guard.samples("fit"), covered, config)
            fixed = self._fixed()
            training = Training(fixed, train, self._sites(config), statistics, config, sure, budget, revision)
            with fixed.base_model():
                training.run()
            # Every process trains alike, but two devices may round otherwise.
            return workers.gathered(training.update.pruned(config.pruned_share))[0]

        def load(path: Path) -> LowRank:
            return LowRank.from_bytes(path.read_bytes(), str(path))

        key = context.key(train), config.model_dump(), sure, budget, revision is not None
        update = cached("adapt", key, build, lambda own, path: path.write_bytes(own.to_bytes()), load)
        change = Change({}, update, revises=revision is not None)
        candidate = Candidate(f"an update of {update.size:,} numbers", change, preferred=True)
        context.measure([candidate])
        return candidate

    def _sites(self, config: AdaptConfig) -> list[Site]:
        runner = self.context.runner
        allowed = [site for site in runner.anatomy.sites if config.components in (None, "both", site.kind)]
        return [
            site for site in allowed if site.layer >= int(config.frozen_share * runner.shape.layers)
        ] or allowed

    def _sure(self, train: Sequence[Example], config: AdaptConfig) -> float:
        """A short raw answer needs only the lead that its rows' scatter calls for, as in `fit`."""
        if any(example.answer.ends_turn for example in train):
            return config.sure_lead
        schedule = Schedule.of(FitConfig(), len(train), self.context.diagnosis.spread.item())
        return max(schedule.margin, config.least_lead)
