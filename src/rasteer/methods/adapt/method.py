"""From train rows to `adapt`'s candidates."""

from collections.abc import Sequence
from pathlib import Path

from rasteer import workers
from rasteer.config.methods import AdaptConfig, FitConfig
from rasteer.measure.examples import Example
from rasteer.methods.adapt.training import Training
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate
from rasteer.methods.fit.descent import Schedule
from rasteer.model.anatomy import Site
from rasteer.patches.change import Change
from rasteer.patches.low_rank import LowRank
from rasteer.progress import heading
from rasteer.storage import cached


class Adapt(Method):
    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        main, allowance = self._trained(train, self.context.max_kl), self.context.allowance
        if main.kl <= allowance or not allowance:
            return [main]
        weaker = main.at_strength(0.98 * (allowance / main.kl) ** 0.5)
        self.context.measure([weaker])
        # Far from the base model, KL falls more slowly than the square of the strength.
        return [
            weaker
            if weaker.kl <= allowance
            else main.at_strength(0.95 * allowance / (main.kl * weaker.kl) ** 0.5),
            main,
        ]

    def beyond_budget(self, train: Sequence[Example]) -> list[Candidate]:
        config = AdaptConfig.of(self.options)
        if self.context.max_kl >= config.largest_budget:
            return []
        with heading("With a larger budget"):
            return [self._trained(train, config.looser * max(self.context.max_kl, config.usual_budget))]

    def _trained(self, train: Sequence[Example], budget: float) -> Candidate:
        context, config = self.context, AdaptConfig.of(self.options)
        sure = self._sure(train, config)

        def build() -> LowRank:
            training = Training(context, train, self._sites(config), config, sure, budget)
            training.run()
            # Every process trains alike, but two devices may round otherwise.
            return workers.gathered(training.update.pruned(config.pruned_share))[0]

        def load(path: Path) -> LowRank:
            return LowRank.from_bytes(path.read_bytes(), str(path))

        key = context.key(train), config.model_dump(), sure, budget
        update = cached("adapt", key, build, lambda own, path: path.write_bytes(own.to_bytes()), load)
        candidate = Candidate(f"an update of {update.size:,} numbers", Change({}, update), preferred=True)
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
