"""Progress bars on stderr, for work that takes long enough to wonder about."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rasteer.errors import log

T = TypeVar("T")
_QUIET_SECONDS = 1.0
_LOG_EVERY_SECONDS = 20.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_bar_open = False
_heading: ContextVar[str] = ContextVar("heading", default="")


@contextmanager
def heading(text: str) -> Iterator[None]:
    """Put `text` before the label of every bar in the block, where the same stages run several times."""
    token = _heading.set(f"{text}. ")
    try:
        yield
    finally:
        _heading.reset(token)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. Only the outermost bar shows; off a terminal, it is an occasional log line."""
    global _bar_open
    if _bar_open:
        yield lambda amount: None
        return
    label = _heading.get() + label
    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    last_said = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_said
        bar.advance(task, amount)
        waited = time.monotonic() - last_said
        if console.is_terminal or console.is_jupyter:
            if waited > _QUIET_SECONDS and not bar.live.is_started:
                bar.start()
        elif waited > _LOG_EVERY_SECONDS:
            log.info("%s: %d%%", label, bar.tasks[0].percentage)
            last_said = time.monotonic()

    _bar_open = True
    try:
        yield advance
    finally:
        _bar_open = False
        if bar.live.is_started:
            bar.stop()


def track(items: Sequence[T], label: str) -> Iterable[T]:
    """Iterate under a progress bar."""
    with progress(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
