"""The steps of `fit`: linearise a few rows, remember them, and move to the cheapest gains that serve all."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from rasteer.measure.examples import Example
from rasteer.methods.fit.benefit import linearise
from rasteer.methods.fit.harm import Harm
from rasteer.methods.fit.solver import Demands, Subspace, best_components
from rasteer.model.runner import Runner
from rasteer.progress import track


@dataclass(frozen=True)
class Recipe:
    size: int = 1024
    steps: int = 24
    margin: float = 0.6
    max_gain: float = 5.0
    rows: int = 32
    memory: int = 8
    fading: float = 0.8
    keep: float = 0.6
    pull: float = 10
    stride: float = 0.1
    ceiling: float = 0.01
    average: float = 0.35
    swap: float = 0.6
    verbose: bool = False


class Descent:
    def __init__(self, runner: Runner, harm: Harm, components: str, recipe: Recipe) -> None:
        self.runner, self.harm, self.recipe = runner, harm, recipe
        self.allowed = torch.zeros(runner.shape.size, dtype=torch.bool)
        self.allowed[runner.shape.span(components)] = True
        self.change = torch.zeros(runner.shape.size)
        self.memory: deque[tuple[Tensor, Tensor]] = deque(maxlen=recipe.memory)
        self.space: Subspace | None = None
        self.weights = torch.zeros(0)

    def run(self, batches: Iterator[list[Example]]) -> Tensor:
        """The change to the gains: [components]."""
        recipe = self.recipe
        late = []
        for step in track(range(recipe.steps), "Fitting gains"):
            margins = self._observe(next(batches))
            self._move(swap=step < recipe.swap * recipe.steps and step % 2 == 0)
            if recipe.verbose:
                print(
                    step,
                    f"acc {(margins > 0).float().mean():.2f} short {(recipe.margin - margins).clamp_min(0).mean():.2f} cost {self.harm.cost(self.change):.5f}",
                    flush=True,
                )
            if step >= (1 - recipe.average) * recipe.steps:
                late.append(self.change)
        return torch.stack(late or [self.change]).mean(0)

    def shrunk(self, change: Tensor, size: int) -> Tensor:
        """The best stand-in for `change` with only `size` components, by the remembered rows."""
        assert self.space is not None
        space, held, demands = self.space, self.harm.times(change), self._demands()
        fitted = change[space.chosen]
        while len(space.chosen) > size:
            space = space.pruned(fitted, max(size, len(space.chosen) // 2))
            fitted = space.solve(demands, space.divide(held[space.chosen, None])[:, 0])[0]
        return torch.zeros_like(change).index_add(0, space.chosen, fitted)

    def _observe(self, rows: list[Example]) -> Tensor:
        margins, slopes = linearise(self.runner, rows, 1 + self.change)
        usable = margins.isfinite() & slopes.isfinite().all(1)
        needs = self.recipe.margin - margins + slopes @ self.change
        self.memory.appendleft((slopes[usable], needs[usable]))
        return margins

    def _demands(self) -> Demands:
        recipe = self.recipe
        fading = torch.cat([torch.full_like(n, recipe.fading**age) for age, (_, n) in enumerate(self.memory)])
        slopes, needs = (torch.cat(parts) for parts in zip(*self.memory, strict=True))
        return Demands(
            slopes, needs, recipe.pull * recipe.ceiling * (1 - recipe.keep) * fading / fading.sum()
        )

    def _move(self, swap: bool) -> None:
        recipe, demands = self.recipe, self._demands()
        anchor = recipe.keep * self.change
        if swap or self.space is None:
            self.space, anchor = self._swapped(demands, anchor)
        chosen = self.space.chosen
        move = self.space.solve(demands, anchor[chosen])[0] - anchor[chosen]
        target = anchor.index_add(0, chosen, move)
        start = anchor / recipe.keep
        distance = self.harm.cost(target - start)
        change = start + (target - start) * min(
            1, (recipe.stride * recipe.ceiling / max(distance, 1e-12)) ** 0.5
        )
        self.change = change * min(1, (recipe.ceiling / max(self.harm.cost(change), 1e-12)) ** 0.5)

    def _swapped(self, demands: Demands, anchor: Tensor) -> tuple[Subspace, Tensor]:
        """Let the best outsiders in, and drop as many of the components that matter least."""
        size, harm = self.recipe.size, self.harm
        held = harm.times(anchor)
        if self.space is None:
            pull = demands.needs.clamp(0, 1) @ demands.slopes
            chosen = best_components(harm, pull, self.allowed, 2 * size)
        else:
            inside = self.space.chosen
            change, weights = self.space.solve(demands, anchor[inside])
            pull = (
                weights @ demands.slopes
                + held
                - harm.times(torch.zeros_like(anchor).index_add(0, inside, change))
            )
            outside = self.allowed.index_fill(0, inside, False)
            chosen = torch.cat([inside, best_components(harm, pull, outside, size // 2)])
        wide = Subspace(chosen, harm.block(chosen), self.recipe.max_gain - 1)
        space = wide.pruned(wide.solve(demands, anchor[chosen])[0], size)
        carried = space.divide(held[space.chosen, None])[:, 0]
        return space, torch.zeros_like(anchor).index_add(0, space.chosen, carried)
