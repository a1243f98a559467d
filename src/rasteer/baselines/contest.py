"""From a row's name to its figures: choose on dev, and only then measure on test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rasteer.baselines.addition import Addition
from rasteer.baselines.bench import Bench
from rasteer.baselines.circuit import Circuit
from rasteer.baselines.control import control
from rasteer.baselines.fitted import Fitted
from rasteer.baselines.ia3 import Ia3
from rasteer.baselines.lora import Lora
from rasteer.baselines.random_heads import RandomHeads
from rasteer.baselines.ranked import Ranked
from rasteer.baselines.restricted import Restricted
from rasteer.baselines.rival import NotApplicable, Rival, Setting
from rasteer.baselines.tuning import kls_of, outcomes_of, tune
from rasteer.measure.accuracy import Outcome, score_gains
from rasteer.measure.examples import Example, hash_examples
from rasteer.measure.guard import Passage
from rasteer.measure.side_effects import over_production
from rasteer.measure.statistics import accuracy


@dataclass(frozen=True)
class Contest:
    """`sizes` and `gains` are the grid of every row that scales by one gain; `text` is for final figures."""

    bench: Bench
    test: list[Example]
    text: list[Passage]
    sizes: Sequence[int]
    gains: Sequence[float]
    steps: int

    def row(self, name: str) -> dict[str, Any]:
        """The fields of one row of a comparison. A finished row is never run again."""
        try:
            if name == "base":
                return self._base()
            return self._control() if name == "control" else self._tuned(name, self.rival(name))
        except NotApplicable as reason:
            return {"status": "not_applicable", "note": str(reason)}

    def rival(self, name: str) -> Rival:
        bench, grid = self.bench, (self.sizes, self.gains)
        method, *words = name.split("-")
        if method == "rank":
            components = next((word for word in words if word in ("neurons", "both")), "heads")
            metric = next((word for word in words if word in ("precision", "recall")), "f1")
            return Ranked(bench, *grid, components, metric)
        return {
            "fit": Fitted(bench),
            "circuit": Circuit(bench, *grid),
            "random": RandomHeads(bench, *grid),
            "caa": Addition(bench),
            "restricted": Restricted(bench),
            "lora": Lora(bench, self.steps),
            "ia3": Ia3(bench, self.steps),
        }[name]

    def _accuracy(self, outcomes: list[Outcome]) -> dict[str, Any]:
        match = self.bench.match
        return {"split": "test", "match": match, **accuracy(self.test, outcomes, match)}

    def _base(self) -> dict[str, Any]:
        outcomes = score_gains(self.bench.runner, self.test, {}, "Scoring the base model")
        return {"status": "done", "test": self._accuracy(outcomes), "kl": 0.0, "size": 0}

    def _control(self) -> dict[str, Any]:
        bench = self.bench
        counts = bench.ledger.stage(
            "making", ("control", bench.train_key, bench.seed), partial(control, bench)
        )
        return {"status": "done", "generality": counts}

    def _tuned(self, name: str, rival: Rival) -> dict[str, Any]:
        bench = self.bench
        key = name, rival.options, bench.key, hash_examples(bench.dev), bench.match
        choice, time = bench.ledger.billed("making", key, partial(tune, rival))
        row, setting = {"time": time, "candidates": choice["candidates"]}, choice["setting"]
        if setting is None:
            return row | {"status": "over_budget", "note": choice["note"]}
        row |= {
            "status": "done",
            "setting": choice["label"],
            "dev_accuracy": choice["dev_accuracy"],
            "test": self._accuracy(outcomes_of(rival, setting, self.test)),
            "kl": choice["kl"],
            "size": rival.size(setting),
        }
        if not rival.changes_model:
            return row | {"note": "The model is unchanged, but its caller must know where an answer is due."}
        return row | self._side_effects(rival, setting)

    def _side_effects(self, rival: Rival, setting: Setting) -> dict[str, Any]:
        def build() -> dict[str, Any] | None:
            return over_production(self.bench.runner, self.test, rival.steer(setting))

        key = "over-production", rival.identity(setting), hash_examples(self.test)
        return {
            "over_production": self.bench.ledger.stage("measuring", key, build),
            "text_kl": kls_of(rival, [setting], self.text)[0] if self.text else None,
        }
