"""What a repair's measures of side effects come to. The words follow the worst of them."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from rasteer.results.repair import Repair


class Harm(IntEnum):
    NEGLIGIBLE = 0
    SLIGHT = 1
    MARKED = 2
    SEVERE = 3


class Concern(NamedTuple):
    harm: Harm
    text: str


# The largest KL of each degree but the last. At 0.07, a small model has been seen to forget plain facts.
_KL_LIMITS = (0.002, 0.01, 0.05)


def harm_of_kl(kl: float) -> Harm:
    return Harm(sum(not kl <= limit for limit in _KL_LIMITS))


def worst_harm(result: Repair) -> Harm:
    return max([harm_of_kl(result.kl or 0), *(concern.harm for concern in concerns(result))])


def concerns(result: Repair) -> list[Concern]:
    """The measures that show more than slight harm, worst first."""
    found = [*_of_kl(result), *_of_text(result), *_of_kept(result), *_of_earlier(result)]
    return sorted(found, key=lambda concern: -concern.harm)


def _of_kl(result: Repair) -> Iterator[Concern]:
    if (harm := harm_of_kl(result.kl or 0)) > Harm.SLIGHT:
        degree = "a lot" if harm is Harm.SEVERE else "noticeably"
        yield Concern(
            harm, f"At a KL of {result.kl:.2g}, the model changes {degree} on other text. Lower --max-kl."
        )
    extra = result.over_production
    if extra and extra["after"] > 1.5 * extra["before"] and extra["after"] - extra["before"] > 0.01:
        yield Concern(
            Harm.MARKED,
            f"The answers' tokens became likelier where they are not due, from {extra['before']:.1%} to "
            f"{extra['after']:.1%}. Add `distractors`, or rows where something else is due.",
        )


def _of_text(result: Repair) -> Iterator[Concern]:
    if result.generation and result.generation["degraded"]:
        text = "With the patch, free text repeats more or stops elsewhere. Lower --max-kl, and compare."
        yield Concern(Harm.SEVERE, text)
    spoilt = [exchange for exchange in result.everyday if exchange["problem"]]
    for exchange in spoilt:
        text = f'Asked "{exchange["question"]}", the patched model {exchange["problem"]}.'
        yield Concern(Harm.SEVERE if len(spoilt) > 1 else Harm.MARKED, text)


def _of_earlier(result: Repair) -> Iterator[Concern]:
    for suite in result.earlier:
        # A few rows on the border flip under any change.
        if (lost := suite["before"] - suite["after"]) > 0.03:
            text = f"The earlier task {suite['task']} loses {lost:.0%} of the rows that were right."
            yield Concern(Harm.SEVERE if lost > 0.2 else Harm.MARKED, text)


def _of_kept(result: Repair) -> Iterator[Concern]:
    kept = result.kept
    if kept and (kept.get("broken") or kept.get("after", 1) < kept.get("before", 0)):
        yield Concern(Harm.MARKED, "The patch breaks some of the rows given with --keep.")
    if kept and kept["kl"] > result.options["max_kl"]:
        text = f"On the kept text alone, the KL is {kept['kl']:.2g}, which is over the budget."
        yield Concern(max(Harm.MARKED, harm_of_kl(kept["kl"])), text)
