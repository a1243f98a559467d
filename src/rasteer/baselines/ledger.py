"""Cached stages that remember what they cost, so that a warm cache flatters no row."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from rasteer.storage import cache_folder, cached, digest

T = TypeVar("T")
# For each stage: the part of the work that it belongs to, its seconds, and its CPU seconds.
Charges = dict[str, tuple[str, float, float]]


class Ledger:
    """A stage is built once, on an empty cache. Whatever uses it is charged that time, once and in full.

    A value may hold tensors, bytes, and whatever JSON can.
    """

    def __init__(self, key: str) -> None:
        self._key, self._home = key, cache_folder()
        self._known: dict[str, tuple[Any, Charges]] = {}
        self._charges: Charges = {}
        self._in_stages = np.zeros(2)

    def stage(self, part: str, key: object, build: Callable[[], T]) -> T:
        return self._entry(part, key, build)[0]

    def billed(self, part: str, key: object, build: Callable[[], T]) -> tuple[T, dict[str, Any]]:
        """A stage's value, and its time with that of every stage it used: in all, and by part."""
        value, charges = self._entry(part, key, build)
        parts = dict.fromkeys(charge[0] for charge in charges.values())
        by_part = {name: _total([c for c in charges.values() if c[0] == name]) for name in parts}
        return value, _total(list(charges.values())) | {"parts": by_part}

    def _entry(self, part: str, key: object, build: Callable[[], T]) -> tuple[T, Charges]:
        name = digest(self._key, part, key)
        if name not in self._known:
            earlier, started = self._in_stages, _now()
            with _cache_at(self._home):
                timed = partial(self._timed, name, part, build)
                self._known[name] = cached("compare", name, timed, torch.save, _load)
            self._in_stages = earlier + _now() - started
        self._charges |= self._known[name][1]
        return self._known[name]

    def _timed(self, name: str, part: str, build: Callable[[], T]) -> tuple[T, Charges]:
        outer, self._charges = self._charges, {}
        started = _now() - self._in_stages
        try:
            # What other commands have cached took a time that nobody recorded.
            with tempfile.TemporaryDirectory(prefix="rasteer-") as empty, _cache_at(Path(empty)):
                value = build()
            seconds, cpu_seconds = (_now() - self._in_stages - started).tolist()
            return value, self._charges | {name: (part, seconds, cpu_seconds)}
        finally:
            self._charges = outer


def _now() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def _total(charges: list[tuple[str, float, float]]) -> dict[str, Any]:
    return {
        "seconds": round(sum(charge[1] for charge in charges), 2),
        "cpu_seconds": round(sum(charge[2] for charge in charges), 2),
    }


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def _cache_at(folder: Path) -> Iterator[None]:
    previous = os.environ.get("RASTEER_CACHE")
    os.environ["RASTEER_CACHE"] = str(folder)
    try:
        yield
    finally:
        if previous is None:
            del os.environ["RASTEER_CACHE"]
        else:
            os.environ["RASTEER_CACHE"] = previous
