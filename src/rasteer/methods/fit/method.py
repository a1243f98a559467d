"""From train rows to `fit`'s candidates."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from torch import Tensor

from rasteer.measure.examples import Example, hash_examples
from rasteer.measure.guard import hash_passages
from rasteer.methods.candidates import Brief, Candidate
from rasteer.methods.fit.descent import Descent, Recipe
from rasteer.methods.fit.harm import Harm, sketch
from rasteer.methods.fit.sampling import Sampler
from rasteer.model.gains import to_mapping
from rasteer.storage import cached_json

_STRENGTHS = (0.8, 0.9, 1.1)
_KEEP_WEIGHT = 0.5
_NEIGHBOURHOOD_WEIGHT = 0.1


@dataclass(frozen=True)
class Fit:
    """`failing` rows get more turns, and `held` rows, from `--keep`, must stay right."""

    brief: Brief
    components: str = "both"
    recipe: Recipe = field(default_factory=Recipe)
    failing: Sequence[Example] = ()
    held: Sequence[Example] = ()

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        # A tight budget does not lower the first ceiling, so that the user can be told what a repair needs.
        recipe = replace(self.recipe, ceiling=max(self.recipe.ceiling, 2 * self.brief.max_kl))
        free = self._family(train, recipe, varied)
        main, allowance = free[0], self.brief.allowance
        if main.kl <= allowance:
            return free
        if not allowance:
            return [main]
        # Refitting under a lower ceiling spends the budget better than weakening does.
        ceiling = self._fitted(train, recipe)["costs"][0] * min(1, allowance / main.kl)
        bound = self._family(train, replace(recipe, ceiling=ceiling), varied)
        if bound[0].kl > allowance:
            bound = [bound[0].at_strength(0.95 * (allowance / bound[0].kl) ** 0.5), *bound[1:]]
        return [*bound, main]

    def _family(self, train: Sequence[Example], recipe: Recipe, varied: bool) -> list[Candidate]:
        """The fitted patch first, with its KL measured; then other strengths and sizes."""
        fitted = self._fitted(train, recipe)
        main, *smaller = (Candidate(f"{len(gains)} gains", gains) for gains in fitted["gains"])
        main.favourite = True
        self.brief.measure([main])
        if not varied:
            return [main]
        for candidate, cost in zip(smaller, fitted["costs"][1:], strict=True):
            candidate.kl = main.kl * cost / max(fitted["costs"][0], 1e-30)
        return [main, *(main.at_strength(strength, recipe.max_gain) for strength in _STRENGTHS), *smaller]

    def _gains(self, change: Tensor) -> dict[str, float]:
        return to_mapping(self.brief.runner.shape, (1 + change).clamp(0, self.recipe.max_gain))

    def _fitted(self, train: Sequence[Example], recipe: Recipe) -> dict:
        """`gains` and `costs`, each for the full size and then for smaller ones."""
        brief, guard = self.brief, self.brief.guard

        def build() -> dict:
            harm = self._harm(train)
            descent = Descent(brief.runner, harm, self.components, recipe, len(train))
            sampler = Sampler(train, self.failing, self.held, brief.seed)
            changes = [descent.run(sampler)]
            sizes = [
                size for size in (recipe.size // 4, recipe.size // 16) if 0 < size < len(changes[0].nonzero())
            ]
            changes += [descent.shrunk(changes[0], size) for size in sizes]
            return {"gains": list(map(self._gains, changes)), "costs": list(map(harm.cost, changes))}

        rows = [hash_examples(examples) for examples in (train, self.failing, self.held)]
        guarded = guard.seed, guard.tokens, hash_passages(guard.keep)
        return cached_json("fit", (brief.runner.key, rows, guarded, self.components, asdict(recipe)), build)

    def _harm(self, train: Sequence[Example]) -> Harm:
        runner, guard = self.brief.runner, self.brief.guard
        texts = [
            ("harm", guard.samples("fit"), 1.0),
            ("harm-kept", guard.kept("fit"), _KEEP_WEIGHT),
            ("harm-neighbourhood", guard.neighbourhood(train), _NEIGHBOURHOOD_WEIGHT),
        ]
        sketches = [
            (sketch(runner, text, guard.seed, stage), weight) for stage, text, weight in texts if text
        ]
        return Harm(sketches, runner.shape.span("neurons" if any(runner.shape.neurons) else "heads"))
