"""What a check finds. No torch."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class MetricChange:
    """One measure on the same `items`, before and after the patch.

    `interval` is a paired 95% interval of after - before. `verdict` is "better", "worse", "no clear
    change" or "inconclusive", and `reason` explains the last. `fixed` and `broken` count items, where
    each is simply right or wrong.
    """

    metric: str
    items: int
    before: float
    after: float
    interval: list[float] | None
    verdict: str
    reason: str | None = None
    fixed: int | None = None
    broken: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"change": self.after - self.before}


@dataclass(frozen=True)
class Benchmark:
    """A group's `metrics` pool the items of its `subtasks`. `details` says how the benchmark was run."""

    name: str
    metrics: list[MetricChange]
    subtasks: dict[str, list[MetricChange]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))
