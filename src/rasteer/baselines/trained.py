"""What LoRA and IA3 have in common: one training run, and a choice among its checkpoints and strengths."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

from torch import Tensor

from rasteer.baselines.adapter import Adapter
from rasteer.baselines.rival import Rival, Setting
from rasteer.baselines.training import Training
from rasteer.methods.candidates import Brief, Candidate
from rasteer.model.runner import Steer

STEPS = 100
_CHECKPOINTS = (0.25, 0.5, 1.0)
_STRENGTHS = (0.8, 0.9, 1.15)


@dataclass
class Trained(Rival):
    learning_rate: ClassVar[float]
    # The adapter's effect is linear in the weights with this in their name, so they carry its strength.
    linear_in: ClassVar[str]
    steps: int = STEPS

    @abstractmethod
    def new_adapter(self) -> Adapter: ...

    @cached_property
    def adapter(self) -> Adapter:
        return self.new_adapter()

    @property
    def options(self) -> object:
        return type(self).__name__, self.steps, self.learning_rate

    def propose(self, brief: Brief) -> list[Candidate]:
        saved = [Candidate(f"{step} steps", {"step": step, "strength": 1.0}) for step in self.checkpoints()]
        brief.measure(saved)
        last, strengths = saved[-1], list(_STRENGTHS)
        last.favourite = True
        if last.kl > brief.allowance > 0:
            strengths += [share * (brief.allowance / last.kl) ** 0.5 for share in (0.95, 0.7)]
        return saved + [
            Candidate(
                f"{last.label} × {factor:.2g}",
                last.gains | {"strength": factor},
                last.kl * factor**2,
                rescaled=True,
            )
            for factor in strengths
            if factor > 0
        ]

    def identity(self, setting: Setting) -> object:
        return self.options, self.bench.key, setting

    def size(self, setting: Setting) -> int:
        return sum(weight.numel() for weight in self.adapter.weights.values())

    def steer(self, setting: Setting) -> Steer:
        initial, trained = self.adapter.initial, self.checkpoints()[int(setting["step"])]
        state = {
            name: initial[name].lerp(weight, setting["strength"]) if self.linear_in in name else weight
            for name, weight in trained.items()
        }
        return partial(self._applied, state)

    def checkpoints(self) -> dict[int, dict[str, Tensor]]:
        """The adapter's weights, by step."""

        def build() -> dict[int, dict[str, Tensor]]:
            wanted = {max(1, round(share * self.steps)) for share in _CHECKPOINTS}
            run = Training(self.bench, adapter).run(self.steps, self.learning_rate)
            return {step: adapter.state() for step in run if step in wanted}

        adapter = self.adapter
        return self.bench.ledger.stage("making", self.identity({}), build)

    @contextmanager
    def _applied(self, state: dict[str, Tensor]) -> Iterator[None]:
        self.adapter.load(state)
        with self.adapter.applied():
            yield
