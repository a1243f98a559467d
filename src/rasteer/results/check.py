"""What `check` returns."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rasteer.results.base import Result, plain


@dataclass(frozen=True)
class Change:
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
        return plain(asdict(self) | {"change": self.after - self.before})


@dataclass(frozen=True)
class Benchmark:
    """A group's `metrics` pool the items of its `subtasks`. `details` says how the benchmark was run."""

    name: str
    metrics: list[Change]
    subtasks: dict[str, list[Change]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self))


@dataclass(frozen=True, repr=False)
class Check(Result):
    """A patch's side effects. Whatever was not measured is None.

    `kl` is KL(base || patched) in nats per token, on the `text` that has `source`, `passages` and
    `tokens`. `generation` has `repetition` and `stopped`, `before` and `after`, and `degraded`.
    """

    kind = "check"

    model: str
    patch: str
    kl: float | None = None
    kl_interval: list[float] | None = None
    text: dict[str, Any] | None = None
    perplexity: Change | None = None
    generation: dict[str, Any] | None = None
    benchmarks: list[Benchmark] = field(default_factory=list)
