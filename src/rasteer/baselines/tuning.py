"""The choice that people make among the settings of a baseline that has no KL budget."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rasteer.errors import log
from rasteer.measure.statistics import share_right
from rasteer.methods.context import Candidate, Context

T = TypeVar("T")


def dev_accuracy(context: Context, candidate: Candidate) -> float:
    """On the train rows, for a task that is too small to have dev rows."""
    split, rows = ("dev", context.dev) if context.dev else ("train", context.train)
    share = share_right(context.score(candidate, rows, f"Tuning on {split} rows"), context.match)
    log.info("With %s, %.1f%% of %s rows are right.", candidate.label, 100 * share, split)
    return share


def climbed(settings: Sequence[T], merit: Callable[[T], float]) -> T:
    """From the middle setting to one that neither neighbour beats. `merit` should remember its answers."""
    best, last = len(settings) // 2, None
    while best != last:
        near = [index for index in (best, best - 1, best + 1) if 0 <= index < len(settings)]
        best, last = max(near, key=lambda index: merit(settings[index])), best
    return settings[best]
