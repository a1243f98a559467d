"""Running a user's code or pattern, which may raise or hang."""

import signal
import threading
from collections.abc import Callable
from copy import copy
from multiprocessing import TimeoutError as PoolTimeoutError
from multiprocessing.pool import ThreadPool
from typing import Self, TypeVar

from rasteer.tasks.rows import Prompt, Row
from rasteer.tasks.rules.base import Parse, Rule, RuleError, RuleTimeoutError
from rasteer.tasks.values import brief

T = TypeVar("T")
NO_ROW = Row(Prompt(), "", where="")


class _Overdue(BaseException):
    """Not an `Exception`, which the user's code may well catch."""


def guarded(work: Callable[[], T], seconds: float, who: str, row: Row, output: str) -> T:
    """Any failure of `work` becomes an error that names the row."""
    who = f"{row.where}: the {who}" if row.where else f"The {who}"
    try:
        return _within(seconds, work)
    except (_Overdue, PoolTimeoutError):
        raise RuleTimeoutError(
            f"{who} took over {seconds:g} seconds on the output {brief(output)}. "
            "Fix it, or raise --rule-timeout."
        ) from None
    except (Exception, SystemExit) as error:
        raise RuleError(f"{who} raised {error!r:.300} on the output {brief(output)}.") from error


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Only a signal can interrupt a regular expression, and only a Unix process's main thread gets one."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        with ThreadPool(1) as pool:
            return pool.apply_async(work).get(seconds)
    alarms = []

    def interrupt(*_: object) -> None:
        alarms.append(True)
        raise _Overdue

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        result = work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
    if alarms:  # A bare `except` swallowed it, so the result is no verdict.
        raise _Overdue
    return result


class TimedRule(Rule):
    def __init__(self, name: str, seconds: float) -> None:
        self.name, self.seconds, self.row = name, seconds, NO_ROW
        self.parse: Parse | None = None

    def for_row(self, row: Row, parse: Parse | None = None) -> Self:
        bound = copy(self)
        bound.row, bound.parse = row, parse or self.parse
        return bound

    def timed(self, work: Callable[[], T], output: str) -> T:
        return guarded(work, self.seconds, f"rule {self.name}", self.row, output)
