"""The steps of `fit`: linearise a few rows, remember them, and move to the cheapest gains that serve all."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from rasteer.errors import RasteerError
from rasteer.measure.examples import Example
from rasteer.methods.fit.benefit import linearise
from rasteer.methods.fit.harm import Harm
from rasteer.methods.fit.sampling import Sampler
from rasteer.methods.fit.solver import Demands, Subspace, best_components
from rasteer.model.runner import Runner
from rasteer.progress import track

_ROWS = 32
# Steps whose rows are remembered, and how much a row's weight fades with each, as its slope goes stale.
_MEMORY, _FADING = 10, 0.85
# Each step starts from this share of the patch, so that what no row needs any more dies away.
_CARRIED = 0.6
# As multiples of the ceiling: all rows' total weight, and the cost of the longest step.
_PULL, _STRIDE = 6.0, 0.1
# In logits, for rows that are all alike. The three grow with `Recipe.width`.
_MARGIN, _RAMP, _DOUBTFUL_LAG = 0.6, 0.3, 1.0
_LEAST_TRUST = 0.12
# The spread of margins among rows of one template, and how many times that is allowed for.
_TEMPLATE_SPREAD, _WIDEST = 0.4, 6.0


@dataclass(frozen=True)
class Recipe:
    """`ceiling` is the most that d'Hd/2 may be. With the damping, that is about three times the KL.

    `spread` is how far the base model's margins scatter within a group, in logits.
    """

    size: int = 1024
    steps: int | None = None
    margin: float | None = None
    max_gain: float = 5.0
    ceiling: float = 0.02
    spread: float = 0.0

    @property
    def width(self) -> float:
        """New rows scatter as the train rows do, so varied rows must be moved further from the boundary."""
        return min(max(self.spread / _TEMPLATE_SPREAD, 1.0), _WIDEST)

    @property
    def ramp(self) -> float:
        """How far short a row falls before it pulls its hardest.

        Of varied rows, many stay short. Unless they pull gently, the patch pays to learn each by heart.
        """
        return _RAMP * self.width * min(self.width, 2)

    def steps_for(self, rows: int) -> int:
        """Rows of one template say all that they can in fewer steps."""
        return self.steps or min(round(16 * self.width), 24, 12 + rows // _ROWS)

    def margin_for(self, rows: int) -> float:
        """The fewer the rows, the further a new one may fall from them, so the more lead they need."""
        scarcity = (400 / max(rows, 12)) ** 0.25
        return _MARGIN * max(self.width, scarcity) if self.margin is None else self.margin


class Descent:
    """Changes d to the gains are vectors [components]; the gains are 1 + d."""

    def __init__(self, runner: Runner, harm: Harm, components: str, recipe: Recipe, rows: int) -> None:
        self._steps, self._target = recipe.steps_for(rows), recipe.margin_for(rows)
        self._runner, self._harm, self._recipe = runner, harm, recipe
        self._allowed = torch.zeros(runner.shape.size, dtype=torch.bool)
        self._allowed[runner.shape.span(components)] = True
        self._change = torch.zeros(runner.shape.size)
        self._memory: deque[Demands] = deque(maxlen=_MEMORY)
        self._space: Subspace | None = None

    def run(self, sampler: Sampler) -> Tensor:
        steps, late = self._steps, []
        # Components are swapped before this step, and the steps from it on are averaged.
        settled = min(0.6 * steps, 5 + steps / 4)
        for step in track(range(steps), "Fitting gains"):
            rows = sampler.take(_ROWS)
            sampler.note(rows, (self._observe(rows) / max(self._target, 1e-3)).tolist())
            self._move(swap=step < settled and step % 2 == 0)
            if step >= int(settled):
                late.append(self._change)
        return torch.stack(late).mean(0)

    def shrunk(self, change: Tensor, size: int) -> Tensor:
        """The best stand-in for `change` with only `size` components, by the remembered rows."""
        assert self._space is not None
        space, held, demands = self._space, self._harm.times(change), self._demands()
        fitted = change[space.chosen]
        while len(space.chosen) > size:
            space = space.pruned(fitted, max(size, len(space.chosen) // 2))
            fitted = space.solve(demands, space.nearest(held))[0]
        return self._spread(space, fitted)

    def _spread(self, space: Subspace, values: Tensor) -> Tensor:
        """[chosen] -> [components]"""
        return torch.zeros_like(self._change).index_copy(0, space.chosen, values)

    def _observe(self, rows: list[Example]) -> Tensor:
        """Remember what these rows demand, and return their margins."""
        margins, slopes = linearise(self._runner, rows, 1 + self._change)
        usable = margins.isfinite() & slopes.isfinite().all(1)
        if not usable.any():
            raise RasteerError("The rows' gradients are not finite in this dtype. Use --dtype float32.")
        needs = self._target - margins + slopes @ self._change
        trust = _trust(margins[usable], self._target, _DOUBTFUL_LAG * self._recipe.width)
        self._memory.appendleft(Demands(slopes[usable], needs[usable], trust, self._recipe.ramp))
        return margins

    def _demands(self) -> Demands:
        memory = self._memory
        limits = torch.cat([step.limits * _FADING**age for age, step in enumerate(memory)])
        rows = sum(len(step.needs) * _FADING**age for age, step in enumerate(memory))
        limits *= _PULL * self._recipe.ceiling * (1 - _CARRIED) / rows
        slopes = torch.cat([step.slopes for step in memory])
        needs = torch.cat([step.needs for step in memory])
        return Demands(slopes, needs, limits, self._recipe.ramp)

    def _move(self, swap: bool) -> None:
        demands, start = self._demands(), self._change
        if swap or self._space is None:
            held = self._harm.times(start)
            self._space = self._swapped(demands, held)
            start = self._spread(self._space, self._space.nearest(held))
        target = self._spread(
            self._space, self._space.solve(demands, _CARRIED * start[self._space.chosen])[0]
        )
        step = self._capped(target - start, _STRIDE * self._recipe.ceiling)
        self._change = self._capped(start + step, self._recipe.ceiling)

    def _capped(self, change: Tensor, most: float) -> Tensor:
        return change * min(1, (most / max(self._harm.cost(change), 1e-30)) ** 0.5)

    def _swapped(self, demands: Demands, held: Tensor) -> Subspace:
        """Let the best outsiders in, and drop as many of the components that matter least. `held` is Hd."""
        size, harm, anchor = self._recipe.size, self._harm, _CARRIED * self._change
        if self._space is None:
            chosen = best_components(
                harm, demands.needs.clamp(0, 1) @ demands.slopes, self._allowed, 2 * size
            )
        else:
            inside = self._space.chosen
            change, weights = self._space.solve(demands, anchor[inside])
            # The objective's gradient: zero for the insiders, and for an outsider what it could still add.
            pull = weights @ demands.slopes + _CARRIED * held - harm.times(self._spread(self._space, change))
            outside = self._allowed.index_fill(0, inside, False)
            chosen = torch.cat([inside, best_components(harm, pull, outside, (size + 1) // 2)])
        wide = Subspace(chosen, harm.block(chosen), self._recipe.max_gain - 1)
        return wide.pruned(wide.solve(demands, anchor[chosen])[0], size)


def _trust(margins: Tensor, target: float, doubtful: float) -> Tensor:
    """Each row's weight, up to 1. A row that lags far behind most others may have a wrong label."""
    lag = (margins.quantile(0.35).clamp_max(target) - margins).clamp_min(0)
    return (1 / (1 + (lag / doubtful) ** 2)).clamp_min(_LEAST_TRUST)
