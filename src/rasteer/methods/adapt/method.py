"""From train rows to `adapt`'s candidates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from rasteer import workers
from rasteer.config.methods import AdaptConfig, CorrectingConfig, FitConfig, LastLayerConfig
from rasteer.config.selection import SELECTION
from rasteer.measure.examples import Example
from rasteer.measure.guard import answer_passage
from rasteer.methods.adapt.correction import Correction, is_correction
from rasteer.methods.adapt.last_layer import LastLayer, last_site
from rasteer.methods.adapt.rounds import Rounds
from rasteer.methods.adapt.teaching import Revision, Teaching
from rasteer.methods.adapt.update import Update
from rasteer.methods.adapt.whitening import Text, guard_statistics
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate, Context
from rasteer.methods.fit.descent import Schedule
from rasteer.model.anatomy.sites import Site
from rasteer.patches.change import Change
from rasteer.patches.low_rank import LowRank
from rasteer.progress import heading
from rasteer.storage import cached

Ranked = TypeVar("Ranked", CorrectingConfig, LastLayerConfig)


class Adapt(Method):
    stops_early = True

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        shallow, suffices = self._in_last_layer(train)
        candidates = self._within_budget(self._candidate(shallow)) if shallow else []
        if suffices:
            return candidates
        return candidates + self._within_budget(self._trained(train, self.context.max_kl))

    def _within_budget(self, main: Candidate) -> list[Candidate]:
        context, weaker = self.context, main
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
        is_possible = (
            bool(context.earlier_tasks and updated) and updated <= sites and not is_correction(context)
        )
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
        if self.context.max_kl >= config.largest_budget or is_correction(self.context):
            return []
        with heading("With a larger budget"):
            return [self._trained(train, config.looser * max(self.context.max_kl, config.usual_budget))]

    def _trained(self, train: Sequence[Example], budget: float) -> Candidate:
        context, config, revises = self.context, AdaptConfig.of(self.options), self.revises()

        def build() -> LowRank:
            update = (
                self._corrected(train, config)
                if is_correction(context)
                else self._taught(train, config, budget)
            )
            # Every process trains alike, but two devices may round otherwise.
            return workers.gathered(update.pruned(config.pruned_share))[0]

        def load(path: Path) -> LowRank:
            return LowRank.from_bytes(path.read_bytes(), str(path))

        key = context.key(train), config.model_dump(), budget, revises
        # The user may have edited a rule or a mender since the last run, and no key would show it.
        update = (
            build()
            if context.has_rules
            else cached("adapt", key, build, lambda trained, path: path.write_bytes(trained.to_bytes()), load)
        )
        return self._candidate(update, revises)

    def _candidate(self, update: LowRank, revises: bool = False) -> Candidate:
        label = f"an update of {update.size:,} numbers"
        candidate = Candidate(label, Change({}, update, revises), preferred=True)
        self.context.measure([candidate])
        return candidate

    def _in_last_layer(self, train: Sequence[Example]) -> tuple[LowRank, bool]:
        """Most edits that a rule asks for need no more. Returns the update, and whether it suffices."""
        context, config = self.context, AdaptConfig.of(self.options)
        site = last_site(context.runner.anatomy, self._sites(config))
        if not (site and all(example.has_rule for example in train)):
            return LowRank(), False
        layer = LastLayer(context, site, self._with_rank(config.last_layer))
        rounds, traffic = (
            Rounds(context, train, config.rounds),
            context.traffic.guard if context.traffic else [],
        )
        held = [*rounds.passing(), *map(answer_passage, context.protected), *(row.passage for row in traffic)]
        layer.learn(held, rounds.first())
        failing = rounds.later(layer.applied, partial(layer.learn, held)) if layer.update else 1.0
        return workers.gathered((layer.update, failing <= config.rounds.deep_above))[0]

    def _with_rank(self, settings: Ranked) -> Ranked:
        """The user's `--rank` overrides a default that was tuned for one kind of repair."""
        rank = AdaptConfig.of(self.options).rank
        return settings if rank == AdaptConfig().rank else settings.replace(rank=rank)

    def _corrected(self, train: Sequence[Example], config: AdaptConfig) -> Update:
        correcting = self._with_rank(config.under_a_rule if self.context.has_rules else config.correcting)
        # A larger budget than usual lets everyday text move further.
        looser = max(1, self.context.max_kl / config.usual_budget)
        correcting = correcting.replace(everyday_weight=correcting.everyday_weight / looser**0.5)
        sites = self._sites(config.replace(frozen_share=correcting.frozen_share))
        return Correction(self.context, train, sites, config, correcting).trained()

    def _taught(self, train: Sequence[Example], config: AdaptConfig, budget: float) -> Update:
        context, fixed = self.context, self._fixed()
        # One Fisher matrix covers the sites of any task, so that a second task reuses it.
        statistics = guard_statistics(
            context.runner, [Text(context.guard.samples("train"))], self._sites(config), config
        )
        revision = (
            Revision(context.earlier.update, context.replayed, len(context.earlier_tasks))
            if self.revises()
            else None
        )
        answers = {example.answer.tokens for example in train}
        if config.closed_set_repeats * len(answers) <= len(train) and not revision:
            is_small = len(train) <= config.few_rows and all(example.is_whole_reply for example in train)
            config = config.replace(**config.closed_set, **(config.small_closed_set if is_small else {}))
        enough = self._enough_lead(train, config)
        teaching = Teaching(fixed, train, self._sites(config), statistics, config, enough, budget, revision)
        with fixed.base_model():
            teaching.run()
        return teaching.update

    def _sites(self, config: AdaptConfig) -> list[Site]:
        runner = self.context.runner
        allowed = [site for site in runner.anatomy.sites if config.components in (None, "both", site.kind)]
        return [
            site for site in allowed if site.layer >= int(config.frozen_share * runner.shape.layers)
        ] or allowed

    def _enough_lead(self, train: Sequence[Example], config: AdaptConfig) -> float:
        """A short raw answer needs only the lead that its rows' scatter calls for, as in `fit`."""
        if any(example.answer.ends_turn for example in train):
            return config.enough_lead
        schedule = Schedule.of(FitConfig(), len(train), self.context.margins.spread.item())
        return max(schedule.margin, config.least_lead)
