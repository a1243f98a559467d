"""A logit difference as a row of pushes, each starting where the last one ended."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rasteer.commands.diagnose.result import Diagnosis
from rasteer.diagnosis.records import ModelExplanation, Part


@dataclass(frozen=True)
class Step:
    """`role` is "right" or "wrong" for a component, "rest" for many together, and "total" for the sum."""

    name: str
    start: float
    value: float
    role: str
    promotes: Sequence[str] = ()
    gain: float = 1.0

    @property
    def end(self) -> float:
        return self.start + self.value

    @property
    def label(self) -> str:
        return self.name + (f" ×{self.gain:.2f}" if self.gain != 1 else "")


def extent(steps: Iterable[Step]) -> tuple[float, float]:
    """The lowest point and the highest, with 0 between them. They are never equal."""
    points = [0.0, *(point for step in steps for point in (step.start, step.end))]
    return min(points), max(*points, min(points) + 1e-6)


def of_pushes(side: ModelExplanation, each_side: int) -> list[Step]:
    """One side of an explanation. Parts past `each_side` join the other heads and neurons."""
    parts = side["parts"]
    shown = [part for part in parts if part["contribution"] > 0][:each_side]
    shown += [part for part in reversed(parts) if part["contribution"] <= 0][:each_side]
    names = {part["name"] for part in shown}
    rest = {"other heads": side["other_heads"], "other neurons": side["other_neurons"]}
    for part in parts:
        if part["name"] not in names:
            rest["other heads" if "H" in part["name"] else "other neurons"] += part["contribution"]
    return _chained(shown, rest | {"remainder": side["remainder"]}, side["logit_difference"])


def of_causes(side: ModelExplanation, each_side: int) -> list[Step]:
    """Measured effects do not add up, so each starts from 0. The worst comes first."""
    causes = side["causes"]
    shown = causes if len(causes) <= 2 * each_side else causes[:each_side] + causes[-each_side:]
    return [Step(one["name"], 0.0, one["effect"], "right" if one["effect"] > 0 else "wrong") for one in shown]


def of_diagnosis(diagnosis: Diagnosis, each_side: int = 6) -> list[Step]:
    """The mean over the failing rows; empty if there are none."""
    tug = diagnosis.tug_of_war
    if not tug["failing_rows"]:
        return []
    leading = diagnosis.rerank(top=each_side)
    shown = [
        Part(**part, promotes=diagnosis.promotes.get(part["name"], []), gain=1.0)
        for part in leading.helpful + leading.faulty
    ]
    others = tug["for_right"] + tug["for_wrong"] - sum(part["contribution"] for part in shown)
    return _chained(shown, {"all others": others, "remainder": tug["remainder"]}, tug["logit_difference"])


def _chained(parts: list[Part], rest: dict[str, float], total: float) -> list[Step]:
    steps, level = [], 0.0
    for part in parts:
        value = part["contribution"]
        role = "right" if value > 0 else "wrong"
        steps.append(Step(part["name"], level, value, role, part["promotes"], part["gain"]))
        level += value
    for name, value in rest.items():
        steps.append(Step(name, level, value, "rest"))
        level += value
    return [*steps, Step("total", 0.0, total, "total")]
