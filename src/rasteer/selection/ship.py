"""Whether to ship a patch: `yes`, `review` or `no`, from all the evidence. No torch.

Each kind of evidence is one function in `EVIDENCE`, which yields its reasons against shipping.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rasteer.config.selection import SELECTION
from rasteer.config.traffic import TRAFFIC
from rasteer.measure.records import (
    Content,
    Coverage,
    Evidence,
    Exchange,
    Facts,
    FreeGeneration,
    Harm,
    Kept,
    OverProduction,
    Reason,
    Ship,
    SuiteScore,
)
from rasteer.measure.traffic.records import WRITTEN, TrafficChanges


def _interval(count: int, rows: int) -> list[float]:
    from rasteer.measure.statistics import interval  # It imports scipy, which --help can do without.

    return interval(count, rows)


def _is_ruinous(broken: int, right: int) -> bool:
    return broken >= SELECTION.fewest_rows_lost and _interval(broken, right)[0] > SELECTION.largest_group_loss


class Tally(NamedTuple):
    """What a patch did to some rows. `name` says which, as in "test rows"."""

    name: str
    rows: int
    errors: int
    fixed: int
    broken: int

    @property
    def right(self) -> int:
        """How many the model got right without the patch."""
        return self.rows - self.errors

    @property
    def is_ruinous(self) -> bool:
        return _is_ruinous(self.broken, self.right)


@dataclass(frozen=True)
class Measurements:
    """Whatever was not measured is None or empty, and gives no reason.

    `given` are reasons found elsewhere: why the search found no repair, and caveats about the inputs.
    `fallen_groups` holds the shares of a group's test rows that are right, before and after.
    """

    given: Sequence[Reason] = ()
    verdict: Evidence | None = None
    test: Tally | None = None
    fallen_groups: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    coverage: Coverage | None = None
    earlier: Sequence[SuiteScore] = ()
    kept: Kept | None = None
    kl: float | None = None
    max_kl: float | None = None
    over_production: OverProduction | None = None
    generation: FreeGeneration | None = None
    everyday: Sequence[Exchange] = ()
    facts: Facts | None = None
    traffic: TrafficChanges | None = None
    content: Content | None = None

    @property
    def tallies(self) -> list[Tally]:
        """Of the verdict's rows and of the test rows, which never overlap."""
        tallies = [self.test] if self.test else []
        if (verdict := self.verdict) and verdict["basis"] != "test":
            counts = verdict["rows"], verdict["errors"], verdict["fixed"], verdict["broken"]
            name = "train rows" if verdict["basis"] == "train" else "held-out rows"
            tallies.insert(0, Tally(name, *counts))
        return tallies

    @property
    def covers_own_job(self) -> bool:
        """Whether enough that worked was tried again. A patch that always gives a task's one answer keeps
        all of that task's rows right, so they do not count.
        """
        has_one_answer = bool(self.coverage and self.coverage["one_answer"])
        rows = 0 if has_one_answer else sum(tally.right for tally in self.tallies)
        kept = round(self.kept["rows"] * self.kept.get("before", 0)) if self.kept else 0
        return rows + kept + self.logged_rows >= SELECTION.fewest_right_rows

    @property
    def logged_rows(self) -> int:
        """How many held-out prompts of a log lie under the task's system prompt; of several, the rarest."""
        if not self.traffic or self.traffic["source"] == WRITTEN:
            return 0
        counts = [system["rows"] for system in self.traffic["systems"] if system["in_task"]]
        return min(counts, default=0) if len(counts) >= self.traffic["task_systems"] else 0


def decide(measurements: Measurements) -> tuple[Ship, list[Reason]]:
    """The reasons for `no` come first."""
    reasons = [*measurements.given, *(reason for evidence in EVIDENCE for reason in evidence(measurements))]
    # `check` may measure again what a patch has recorded.
    reasons = list({reason["finding"]: reason for reason in reasons}.values())
    reasons.sort(key=lambda reason: (reason["ship"] != "no", reason["harm"] != "severe"))
    return reasons[0]["ship"] if reasons else "yes", reasons


def review(kind: str, finding: str, remedy: str, harm: Harm | None = None) -> Reason:
    return {"kind": kind, "ship": "review", "finding": finding, "remedy": remedy, "harm": harm}


def veto(kind: str, finding: str, remedy: str, harm: Harm | None = None) -> Reason:
    return {"kind": kind, "ship": "no", "finding": finding, "remedy": remedy, "harm": harm}


def _harmful(is_severe: bool, kind: str, finding: str, remedy: str) -> Reason:
    """Severe harm stops a patch, and marked harm has it reviewed."""
    return veto(kind, finding, remedy, "severe") if is_severe else review(kind, finding, remedy, "marked")


def sentences(reason: Reason) -> str:
    return f"{reason['finding']} {reason['remedy']}".strip()


def _new_rows(measured: Measurements) -> Iterator[Reason]:
    verdict = measured.verdict
    if verdict and verdict["basis"] == "train":
        yield review(
            "unproved",
            f"The patch fixes {verdict['fixed']} of {verdict['errors']} failures, but was trained on them. "
            "That it carries over to new rows is unproved, since they are too few to test, with "
            "near-copies counted once.",
            "Try other failures of this kind with `rasteer evaluate --patch`, or add them and repair again.",
        )


def _test_rows(measured: Measurements) -> Iterator[Reason]:
    """They never shape a patch, but they can stop it."""
    test, verdict = measured.test, measured.verdict
    if test is None:
        return
    counts = f"it fixes {test.fixed} of {test.errors} errors there, and breaks {test.broken} right rows"
    remedy = "See in the report's examples how they differ from the train rows, and train on some like them."
    net_loss = test.broken - test.fixed
    if net_loss >= SELECTION.fewest_rows_lost or net_loss == test.right > 1:
        shares = f"from {test.right / test.rows:.0%} to {(test.right - net_loss) / test.rows:.0%}"
        yield veto("test_rows", f"With the patch the test rows fall {shares}: {counts}.", remedy, "severe")
    elif net_loss >= 0 and test.errors + test.broken:
        yield review("test_rows", f"The test rows do not bear the patch out: {counts}.", remedy)
    elif verdict and verdict["basis"] != "train" and _fixes_far_fewer(test, verdict):
        expected = f"{verdict['fixed']} of {verdict['errors']}"
        finding = f"The test rows differ from the others, where the patch fixed {expected} errors: {counts}."
        yield review("test_rows", finding, remedy)


def _fixes_far_fewer(test: Tally, verdict: Evidence) -> bool:
    if not (test.errors and verdict["errors"]):
        return False
    expected = verdict["fixed"] / verdict["errors"]
    is_clear = _interval(test.fixed, test.errors)[1] < _interval(verdict["fixed"], verdict["errors"])[0]
    is_large = expected - test.fixed / test.errors > SELECTION.largest_group_loss
    return (is_clear and is_large) or _interval(test.fixed, test.errors)[1] < expected / 2


def _broken_rows(measured: Measurements) -> Iterator[Reason]:
    """However the rows are grouped, and however many others are fixed."""
    remedy = "See the broken rows in the report. Add train rows like them, or pass them with --keep."
    tallies = [tally for tally in measured.tallies if tally.broken > SELECTION.tolerated_loss * tally.right]
    if tallies:
        worst = max(tallies, key=lambda tally: (tally.is_ruinous, tally.broken))
        finding = f"The patch breaks {worst.broken} of the {worst.right} {worst.name} that were right."
        yield _harmful(worst.is_ruinous, "breaks_rows", finding, remedy)
    for name, (before, after) in measured.fallen_groups.items():
        finding = f"The group {name} got worse: from {before:.0%} to {after:.0%}."
        yield review("breaks_rows", finding, remedy, "marked")


def _own_job(measured: Measurements) -> Iterator[Reason]:
    """A task that the model could not do at all has nothing to break, if its rows are many and varied."""
    coverage = measured.coverage
    if coverage is None or measured.covers_own_job:
        return
    held_out = sum(tally.rows for tally in measured.tallies)
    if coverage["new_task"] and measured.test and held_out >= SELECTION.fewest_new_task_rows:
        return
    if measured.traffic and measured.traffic["source"] != WRITTEN:
        cause = f"Only {measured.logged_rows} held-out traffic prompts have the task's system prompt."
    elif coverage["one_answer"]:
        cause = "Every row has the same answer, so a patch that always gives it would pass too."
    else:
        right = sum(tally.right for tally in measured.tallies)
        cause = f"The model got {f'only {right}' if right else 'none'} of the measured rows right before."
    finding = f"What the patch does to prompts that worked is unknown. {cause}"
    remedy = "Pass a log of the model's usual prompts with --traffic, or add rows that it gets right."
    yield review("own_job", finding, remedy, "unknown")


def _traffic(measured: Measurements) -> Iterator[Reason]:
    """Without labels a fix and a break look alike. Prompts that the model wrote never veto."""
    traffic = measured.traffic
    if traffic is None:
        return
    most, is_logged = traffic["max_changed"], traffic["source"] != WRITTEN
    if is_logged and traffic["rows"] < SELECTION.fewest_right_rows:
        finding = f"Only {traffic['rows']} traffic prompts are held out, too few to count changed replies."
        yield review("traffic", finding, "Pass a longer log, with a hundred distinct prompts or more.")
    for number, system in enumerate(traffic["systems"], 1):
        changed, rows = system["changed"], system["rows"]
        if changed <= most * rows and system["share_of_log"] <= most:
            continue
        under = "the task's system prompt" if system["in_task"] else f"system prompt {number} of the traffic"
        prompts = "held-out traffic prompts" if is_logged else WRITTEN
        finding = f"Under {under}, the patch changes the replies to {changed} of {rows} {prompts}"
        is_far = changed >= SELECTION.fewest_rows_lost and system["interval"][0] > TRAFFIC.far_past * most
        if not is_logged:
            remedy = "Read them, and pass a log of real prompts with --traffic, which guards their replies."
            yield review("written_traffic", f"{finding}.", remedy, "severe" if is_far else "marked")
            continue
        if system["share_of_log"] > changed / rows + 0.005:
            finding += f", or {system['share_of_log']:.0%} with their copies"
        finding += f", where --max-changed allows {100 * most:g}%."
        remedy = (
            "Read the changed replies. Correct the wrong ones in review.jsonl, add them to the failures and "
            "repair again. If they are all fixes, raise --max-changed."
        )
        yield _harmful(is_far, "traffic", finding, remedy)


def _content(measured: Measurements) -> Iterator[Reason]:
    """Saying one thing, or nothing, is the easiest way to pass a rule."""
    content = measured.content
    if content is None:
        return
    remedy = "Read the replies. Add a rule on what they must say, or mend them yourself with --mend."
    before, after = content["variety_before"], content["variety_after"]
    lost = (before - after) * content["rows"]
    if lost >= SELECTION.fewest_rows_lost and after < SELECTION.least_variety[0] * before:
        finding = f"The replies lose variety: {after:.0%} are distinct, where {before:.0%} were."
        yield _harmful(after < SELECTION.least_variety[1] * before, "collapse", finding, remedy)
    if content["kept"] < SELECTION.least_content[0] and content["rows"] > SELECTION.fewest_rows_lost:
        finding = f"Only {content['kept']:.0%} of a new reply's words were in the old one."
        yield _harmful(content["kept"] < SELECTION.least_content[1], "collapse", finding, remedy)


def _earlier_repairs(measured: Measurements) -> Iterator[Reason]:
    for suite in measured.earlier:
        # Results of earlier releases hold shares of the suite's test rows alone.
        lost = suite.get("lost", round((1 - suite["after"]) * suite["rows"]))
        rows, name = suite.get("promised", suite["rows"]), suite["task"]
        if not lost:
            continue
        finding = f"{lost} of the {rows} rows in the regression suite of {name} are wrong with this patch."
        remedy = (
            "Repair all the tasks from one file, or with a larger --max-kl. If those rows no longer apply, "
            f"repair with --drop-rows {name}, or with --drop-rows {name}:ROW,ROW for some of them."
        )
        is_many = lost >= min(SELECTION.fewest_rows_lost, rows)
        is_erased = is_many and lost > SELECTION.largest_group_loss * rows
        yield _harmful(is_erased, "erases_earlier", finding, remedy)


def _kept(measured: Measurements) -> Iterator[Reason]:
    kept = measured.kept
    if kept is None:
        return
    if broken := kept.get("broken", 0):
        right = round(kept["rows"] * kept["before"])
        finding = f"The patch breaks {broken} of the {right} right rows given with --keep."
        remedy = "Check that they do not contradict the task's rows, and add them to the task."
        yield _harmful(_is_ruinous(broken, right), "breaks_rows", finding, remedy)
    if measured.max_kl is not None and kept["kl"] > measured.max_kl:
        finding = f"On the kept text alone, the KL is {kept['kl']:.2g}, which is over the budget."
        yield review("kept", finding, "Lower --max-kl.", _harm_of_kl(kept["kl"]))


def _harm_of_kl(kl: float) -> Harm:
    return "marked" if kl <= SELECTION.marked_kl else "severe"


def _kl(measured: Measurements) -> Iterator[Reason]:
    if (kl := measured.kl) is not None and not kl <= SELECTION.slight_kl:
        degree = "noticeably" if _harm_of_kl(kl) == "marked" else "a lot"
        finding = f"At a KL of {kl:.2g}, the model changes {degree} on other text."
        remedy = "Lower --max-kl, or measure what matters to you with `rasteer check --benchmark`."
        yield review("kl", finding, remedy, _harm_of_kl(kl))


def _over_production(measured: Measurements) -> Iterator[Reason]:
    chance = measured.over_production
    if chance and chance["after"] > 1.5 * chance["before"] and chance["after"] - chance["before"] > 0.01:
        rise = f"from {chance['before']:.1%} to {chance['after']:.1%}"
        finding = f"The answers' tokens became likelier where they are not due, {rise}."
        remedy = "Add `distractors`, or rows where something else is due."
        yield review("over_production", finding, remedy, "marked")


def _free_text(measured: Measurements) -> Iterator[Reason]:
    remedy = "Compare replies with `rasteer generate`, and lower --max-kl."
    if measured.generation and measured.generation["degraded"]:
        finding = "With the patch, free text repeats more or stops elsewhere."
        yield review("generation", finding, remedy, "severe")
    spoilt = [exchange for exchange in measured.everyday if exchange["problem"]]
    for exchange in spoilt:
        finding = f'Asked "{exchange["question"]}", the patched model {exchange["problem"]}.'
        yield review("everyday", finding, remedy, "severe" if len(spoilt) > 1 else "marked")


def _facts(measured: Measurements) -> Iterator[Reason]:
    facts = measured.facts
    if not (facts and facts["lost"]):
        return
    lost = facts["lost"]
    finding = (
        f"The patch loses {len(lost)} of the {facts['known']} short facts that the model was sure of, "
        f'such as "{lost[0]["answer"]}" for "{lost[0]["question"]}".'
    )
    remedy = "Lower --max-kl, or pass questions that must stay right with --keep."
    yield _harmful(_is_ruinous(len(lost), facts["known"]), "facts", finding, remedy)


EVIDENCE: list[Callable[[Measurements], Iterator[Reason]]] = [
    _new_rows,
    _test_rows,
    _earlier_repairs,
    _broken_rows,
    _traffic,
    _content,
    _own_job,
    _kept,
    _kl,
    _over_production,
    _free_text,
    _facts,
]
