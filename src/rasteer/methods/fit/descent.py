"""The steps of `fit`: linearise a few rows, remember them, and move to the cheapest gains that serve all."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from rasteer.config.methods import FitConfig
from rasteer.diagnosis.causal.margins import linearise
from rasteer.errors import RasteerError
from rasteer.measure.examples import Example
from rasteer.methods.fit.fisher import Fisher
from rasteer.methods.fit.sampling import Sampler
from rasteer.methods.fit.solver import Constraints, Subspace, best_components
from rasteer.model.execution.runner import Runner
from rasteer.progress import track


@dataclass(frozen=True)
class Schedule:
    """What a task's rows ask of the descent. Margins are in logits."""

    steps: int
    margin: float
    smoothing: float
    doubtful_lag: float

    @classmethod
    def of(cls, config: FitConfig, rows: int, spread: float) -> "Schedule":
        """`spread` is how far the base model's margins scatter within a group."""
        # New rows scatter as the train rows do, so varied rows must be moved further from the boundary.
        width = min(max(spread / config.template_spread, 1.0), config.widest)
        # The fewer the rows, the further a new one may fall from them.
        scarcity = (400 / max(rows, 12)) ** 0.25
        return cls(
            # Rows of one template are alike, so they need fewer steps.
            steps=config.steps or min(round(16 * width), 24, 12 + rows // config.rows),
            margin=config.least_margin * max(width, scarcity) if config.margin is None else config.margin,
            # Many varied rows miss the margin. Smooth the hinge more, or the patch memorises each one.
            smoothing=config.smoothing * width * min(width, 2),
            doubtful_lag=config.doubtful_lag * width,
        )


class Descent:
    """Changes d to the gains are vectors [components]; the gains are 1 + d."""

    def __init__(self, runner: Runner, fisher: Fisher, config: FitConfig, schedule: Schedule) -> None:
        self._runner, self._fisher, self._config, self._schedule = runner, fisher, config, schedule
        self._allowed = torch.zeros(runner.shape.size, dtype=torch.bool)
        self._allowed[runner.shape.span(config.components or "both")] = True
        self._change = torch.zeros(runner.shape.size)
        self._memory: deque[Constraints] = deque(maxlen=config.memory)
        self._space: Subspace | None = None

    def run(self, sampler: Sampler) -> Tensor:
        steps, averaged = self._schedule.steps, []
        # Components are swapped before this step, and the steps from it on are averaged.
        settled = min(0.6 * steps, 5 + steps / 4)
        for step in track(range(steps), "Fitting gains"):
            rows = sampler.take(self._config.rows)
            sampler.note(rows, (self._observe(rows) / max(self._schedule.margin, 1e-3)).tolist())
            self._move(swap=step < settled and step % 2 == 0)
            if step >= int(settled):
                averaged.append(self._change)
        return torch.stack(averaged).mean(0)

    def shrunk(self, change: Tensor, size: int) -> Tensor:
        """The best stand-in for `change` with only `size` components, by the remembered rows."""
        assert self._space is not None
        space, hessian_product, constraints = self._space, self._fisher.times(change), self._constraints()
        fitted = change[space.chosen]
        while len(space.chosen) > size:
            space = space.pruned(fitted, max(size, len(space.chosen) // 2))
            fitted = space.solve(constraints, space.nearest(hessian_product))[0]
        return self._spread(space, fitted)

    def _spread(self, space: Subspace, values: Tensor) -> Tensor:
        """[chosen] -> [components]"""
        return torch.zeros_like(self._change).index_copy(0, space.chosen, values)

    def _observe(self, rows: list[Example]) -> Tensor:
        """Remember what these rows need, and return their margins."""
        margins, slopes = linearise(self._runner, rows, 1 + self._change, "Fitting")
        usable = margins.isfinite() & slopes.isfinite().all(1)
        if not usable.any():
            raise RasteerError("The rows' gradients are not finite in this dtype. Use --dtype float32.")
        needs = self._schedule.margin - margins + slopes @ self._change
        weights = self._row_weights(margins[usable])
        self._memory.appendleft(Constraints(slopes[usable], needs[usable], weights, self._schedule.smoothing))
        return margins

    def _constraints(self) -> Constraints:
        memory = self._memory
        limits = torch.cat([step.limits * self._config.fading**age for age, step in enumerate(memory)])
        rows = sum(len(step.needs) * self._config.fading**age for age, step in enumerate(memory))
        limits *= self._config.hinge_weight * self._config.trust_region * (1 - self._config.shrinkage) / rows
        slopes = torch.cat([step.slopes for step in memory])
        needs = torch.cat([step.needs for step in memory])
        return Constraints(slopes, needs, limits, self._schedule.smoothing)

    def _move(self, swap: bool) -> None:
        constraints, start = self._constraints(), self._change
        if swap or self._space is None:
            hessian_product = self._fisher.times(start)
            self._space = self._swapped(constraints, hessian_product)
            start = self._spread(self._space, self._space.nearest(hessian_product))
        solved, _ = self._space.solve(constraints, self._config.shrinkage * start[self._space.chosen])
        target = self._spread(self._space, solved)
        cost = max(self._fisher.cost(target), 1e-30)
        self._change = target * min(1, (self._config.trust_region / cost) ** 0.5)

    def _swapped(self, constraints: Constraints, hessian_product: Tensor) -> Subspace:
        """Add the most useful components, and drop as many of the least useful. `hessian_product` is Hd."""
        size, fisher, anchor = self._config.size, self._fisher, self._config.shrinkage * self._change
        if self._space is None:
            chosen = best_components(
                fisher, constraints.needs.clamp(0, 1) @ constraints.slopes, self._allowed, 2 * size
            )
        else:
            inside = self._space.chosen
            change, weights = self._space.solve(constraints, anchor[inside])
            # The objective's gradient: zero for a chosen component, and for another what it could add.
            gradient = (
                weights @ constraints.slopes
                + self._config.shrinkage * hessian_product
                - fisher.times(self._spread(self._space, change))
            )
            outside = self._allowed.index_fill(0, inside, False)
            chosen = torch.cat([inside, best_components(fisher, gradient, outside, (size + 1) // 2)])
        wide = Subspace(chosen, fisher.block(chosen), self._config.max_gain - 1)
        return wide.pruned(wide.solve(constraints, anchor[chosen])[0], size)

    def _row_weights(self, margins: Tensor) -> Tensor:
        """Each up to 1. A row that lags far behind most others may have a wrong label."""
        lag = (margins.quantile(0.35).clamp_max(self._schedule.margin) - margins).clamp_min(0)
        return (1 / (1 + (lag / self._schedule.doubtful_lag) ** 2)).clamp_min(self._config.least_weight)
