"""What cached stages cost when they were built, so that a warm cache flatters no row of a comparison."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
# By cache entry: its stage, and the seconds and CPU seconds that it took, without the stages inside it.
Timings = dict[str, tuple[str, float, float]]


@dataclass
class _Recording:
    timings: Timings = field(default_factory=dict)
    in_stages: tuple[float, float] = (0.0, 0.0)


_recording: ContextVar[_Recording | None] = ContextVar("timings", default=None)


def _now() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


@contextmanager
def stage_in_use() -> Iterator[Timings]:
    """Put a stage's timings into what this yields. The block's own time is charged to nothing else."""
    outer, (wall, cpu) = _recording.get() or _Recording(), _now()
    yield outer.timings
    outer.in_stages = outer.in_stages[0] + _now()[0] - wall, outer.in_stages[1] + _now()[1] - cpu


def timed(entry: str, stage: str, build: Callable[[], T]) -> tuple[T, Timings]:
    """The value, with its own timing and those of the stages that it used."""
    token, (wall, cpu) = _recording.set(inner := _Recording()), _now()
    try:
        value = build()
    finally:
        _recording.reset(token)
    spent = _now()[0] - wall - inner.in_stages[0], _now()[1] - cpu - inner.in_stages[1]
    return value, inner.timings | {entry: (stage, *spent)}
