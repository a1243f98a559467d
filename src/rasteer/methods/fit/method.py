"""From train rows to `fit`'s candidates."""

from collections.abc import Sequence

from torch import Tensor

from rasteer.config.methods import FitConfig
from rasteer.measure.examples import Example
from rasteer.methods.base import Method
from rasteer.methods.context import Candidate
from rasteer.methods.fit.descent import Descent, Schedule
from rasteer.methods.fit.fisher import Fisher, sketch
from rasteer.methods.fit.sampling import Sampler
from rasteer.model.hooks.steering import to_mapping
from rasteer.patches.change import Change
from rasteer.storage import cached_json

# Gains, and their d'Hd/2.
Fitted = tuple[dict[str, float], float]


class Fit(Method):
    only_rescales = True

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        config, allowance = FitConfig.of(self.options), self.context.allowance
        # A tight budget does not narrow the first trust region, so that we can say what a repair needs.
        config = config.replace(trust_region=max(config.trust_region, 2 * self.context.max_kl))
        fitted = self._fitted(train, config)
        first_fit = self._variants(fitted, config, varied)
        main = first_fit[0]
        if main.kl <= allowance:
            return first_fit
        # An earlier patch's share of the KL does not shrink with this one.
        floor = self.context.earlier_kl
        if (room := allowance - floor) <= 0:
            return [main]
        # Refitting in a narrower region spends the budget better than weakening does.
        narrow = config.replace(trust_region=fitted[0][1] * min(1, room / (main.kl - floor)))
        refit = self._variants(self._fitted(train, narrow), config, varied)
        if refit[0].kl > allowance:
            strength = 0.95 * (room / (refit[0].kl - floor)) ** 0.5
            refit[0] = refit[0].at_strength(strength)
            refit[0].kl += floor * (1 - strength**2)
        return [*refit, main]

    def _variants(self, fitted: list[Fitted], config: FitConfig, varied: bool) -> list[Candidate]:
        """The fitted patch first, with its KL measured; then other strengths and sizes."""
        main, *smaller = (Candidate(f"{len(gains)} gains", Change(gains)) for gains, _ in fitted)
        main.preferred = True
        self.context.measure([main])
        if not varied:
            return [main]
        for candidate, (_, cost) in zip(smaller, fitted[1:], strict=True):
            candidate.kl = main.kl * cost / max(fitted[0][1], 1e-30)
        return [
            main,
            *(main.at_strength(strength, max_gain=config.max_gain) for strength in config.strengths),
            *smaller,
        ]

    def _fitted(self, train: Sequence[Example], config: FitConfig) -> list[Fitted]:
        """At the full size, and then at smaller ones."""
        context, spread = self.context, self.context.diagnosis.spread.item()

        def gains(change: Tensor) -> dict[str, float]:
            return to_mapping(context.runner.shape, (1 + change).clamp(0, config.max_gain))

        def build() -> list[Fitted]:
            fisher = self._fisher(train, config)
            descent = Descent(context.runner, fisher, config, Schedule.of(config, len(train), spread))
            sampler = Sampler(train, context.protected, context.seed, config.sampler)
            with context.base_model():
                full = descent.run(sampler)
            sizes = [size for size in (config.size // 4, config.size // 16) if 0 < size < len(full.nonzero())]
            changes = [full, *(descent.shrunk(full, size) for size in sizes)]
            return [(gains(change), fisher.cost(change)) for change in changes]

        key = context.key(train), spread, config.model_dump()
        return cached_json("fit", key, build)

    def _fisher(self, train: Sequence[Example], config: FitConfig) -> Fisher:
        runner, guard = self.context.runner, self.context.guard
        texts = [
            (guard.samples("train"), 1.0),
            (guard.kept("train"), config.keep_weight),
            (guard.neighbourhood(train), config.neighbourhood_weight),
        ]
        sketches = [(sketch(runner, text, guard.seed), weight) for text, weight in texts if text]
        return Fisher(
            sketches, runner.shape.span("neurons" if any(runner.shape.neurons) else "heads"), config
        )
