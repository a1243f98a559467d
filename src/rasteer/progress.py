"""Progress on stderr: a bar on a terminal, and otherwise a line in the log every 20 seconds."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import Event, Thread
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, Task, TaskID, TextColumn

from rasteer.errors import log

T = TypeVar("T")
_QUIET_SECONDS = 1.0
_LOG_EVERY_SECONDS = 20.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


@dataclass
class _Status:
    """What the running command is doing. `shown` counts the bars that have had each label.

    `bar` has a task for each running `progress`, outermost first. `watcher` is that of `watched`.
    """

    headings: list[str] = field(default_factory=list)
    bar: Progress | None = None
    shown: Counter[str] = field(default_factory=Counter)
    is_reported: bool = False
    watcher: Callable[[], None] | None = None


_status = _Status()


@contextmanager
def reporting() -> Iterator[None]:
    """Log the status from a thread, so that neither a slow batch nor a download leaves a long silence."""
    if _status.is_reported:
        yield
        return
    done, started = Event(), time.monotonic()

    def report() -> None:
        while not done.wait(_LOG_EVERY_SECONDS):
            if not ((bar := _status.bar) and bar.live.is_started) and not _status.watcher:
                log.info("%s", _status_line(time.monotonic() - started))

    thread = Thread(target=report, name="rasteer-progress", daemon=True)
    _status.is_reported, _status.shown = True, Counter()
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _status.is_reported = False


@contextmanager
def watched(watcher: Callable[[], None]) -> Iterator[None]:
    """Show no progress on stderr, and call `watcher` after each step. It may raise, to stop the work."""
    _status.watcher, _status.shown = watcher, Counter()
    try:
        yield
    finally:
        _status.watcher = None


def under_way() -> list[tuple[str, float | None]]:
    """The label and the share done of each running bar, outermost first. Any thread may ask."""
    if tasks := _tasks():
        return [(task.description, task.percentage / 100) for task in tasks]
    return [(". ".join(_status.headings), None)] if _status.headings else []


def _tasks() -> list[Task]:
    return bar.tasks if (bar := _status.bar) else []


def _status_line(elapsed: float) -> str:
    if not (tasks := _tasks()):
        return ". ".join([*_status.headings, f"Still working, after {_duration(elapsed)}."])
    task, *inner = tasks
    share, spent = task.percentage / 100, task.elapsed or 0
    if share >= 0.005:
        return f"{task.description}: {share:.0%}, about {_duration(spent * (1 - share) / share)} left."
    # The first of a few long parts would show 0% for minutes, so say how far the work within it is.
    moving = next((one for one in inner if one.percentage >= 0.5), None)
    detail = f" ({moving.description}, {moving.percentage:.0f}% done)" if moving else ""
    return f"{task.description}: started {_duration(spent)} ago{detail}."


def announce(seconds: float) -> None:
    """Say how long a whole run should take. `Runner.seconds_per_token` measures what to base that on."""
    log.info("This should take about %s.", _duration(seconds if seconds >= 90 else round(seconds, -1) or 5))


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


@contextmanager
def heading(text: str) -> Iterator[None]:
    """Put `text`, such as the stage or the fold, before the label of every bar in the block."""
    _status.headings.append(text)
    started = time.process_time()
    try:
        yield
    finally:
        _status.headings.pop()
        log.debug("%s took %.1f CPU s.", text, time.process_time() - started)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`. Only the outermost bar shows.

    A label that comes again gets a number, so that new work does not look like old work going backwards.
    """
    if bar := _status.bar:
        inner = bar.add_task(label, total=total, visible=False)
        try:
            yield partial(_advance, bar, inner)
        finally:
            bar.remove_task(inner)
        return
    label = ". ".join([*_status.headings, label])
    _status.shown[label] += 1
    label += f" ({count})" if (count := _status.shown[label]) > 1 else ""
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, started = bar.add_task(label, total=total), time.process_time()
    _status.bar = bar
    try:
        yield partial(_advance, bar, task)
    finally:
        _status.bar = None
        if bar.live.is_started:
            bar.stop()
        log.debug("%s took %.1f CPU s.", label, time.process_time() - started)


def _advance(bar: Progress, task: TaskID, amount: float) -> None:
    bar.advance(task, max(amount, 0))
    if _status.watcher:
        _status.watcher()
    elif (console.is_terminal or console.is_jupyter) and (bar.tasks[0].elapsed or 0) > _QUIET_SECONDS:
        bar.start()


def track(items: Sequence[T], label: str) -> Iterable[T]:
    """Iterate under a progress bar."""
    with progress(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
