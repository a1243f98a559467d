"""Whether to ship a patch: `yes`, `review` or `no`, decided once, from all that was measured. No torch.

`yes` needs evidence of gain and of little harm. Each function in `EVIDENCE` yields what stands in its way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rasteer.config.selection import SELECTION
from rasteer.config.traffic import TrafficOptions
from rasteer.measure.records import (
    Content,
    Coverage,
    Evidence,
    Exchange,
    Facts,
    FollowUps,
    FreeGeneration,
    Harm,
    Kept,
    OverProduction,
    Reason,
    Ship,
    SuiteScore,
)
from rasteer.measure.traffic.records import WRITTEN, GroupStanding, Standing, TrafficChanges
from rasteer.selection.bounds import lower_bound, outnumbers, rows_to_show, upper_bound

USUAL_LIMIT = TrafficOptions().max_changed
_JUDGE = "Judge them with `rasteer review` on this repair's folder."
_ANOTHER_ROUND = "Add the rows of judged.jsonl to the task, and repair again with a newer log."


def is_severe_loss(broken: int, right: int) -> bool:
    return broken >= SELECTION.fewest_rows_lost and lower_bound(broken, right) > SELECTION.largest_group_loss


class RowCounts(NamedTuple):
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


@dataclass(frozen=True)
class Measurements:
    """Whatever was not measured is None or empty, and gives no reason.

    `given` are reasons found elsewhere: why the search found no repair, and caveats about the inputs.
    `fallen_groups` holds the shares of a group's test rows that are right, before and after.
    Without `coverage`, as in `check`, nothing is to be proved, and only harm counts.
    """

    given: Sequence[Reason] = ()
    verdict: Evidence | None = None
    test: RowCounts | None = None
    fallen_groups: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    coverage: Coverage | None = None
    standing: Standing | None = None
    max_changed: float = USUAL_LIMIT
    alpha: float = 0.05
    earlier: Sequence[SuiteScore] = ()
    kept: Kept | None = None
    kl: float | None = None
    max_kl: float | None = None
    over_production: OverProduction | None = None
    generation: FreeGeneration | None = None
    everyday: Sequence[Exchange] = ()
    facts: Facts | None = None
    traffic: TrafficChanges | None = None
    follow_ups: FollowUps | None = None
    content: Content | None = None

    @property
    def labelled(self) -> list[RowCounts]:
        """The verdict's rows and the test rows, which never overlap. Train rows count only with no log."""
        counted = [self.test] if self.test else []
        verdict = self.verdict
        if verdict and verdict["basis"] != "test" and not (verdict["basis"] == "train" and self.standing):
            counts = verdict["rows"], verdict["errors"], verdict["fixed"], verdict["broken"]
            counted.insert(
                0, RowCounts("train rows" if verdict["basis"] == "train" else "held-out rows", *counts)
            )
        return counted

    @property
    def tried_again(self) -> tuple[int, int]:
        """How many held-out rows of the task were right and are now broken, and how many were right.

        A patch that always gives a task's one answer keeps all of its rows right, so those do not count.
        """
        if self.coverage and self.coverage["one_answer"]:
            return 0, 0
        counted = [counts for counts in self.labelled if counts.name != "train rows"]
        return sum(counts.broken for counts in counted), sum(counts.right for counts in counted)

    @property
    def rows_bound_harm(self) -> bool:
        broken, right = self.tried_again
        is_whole = not (self.coverage and "untried" in self.coverage)
        return is_whole and right > 0 and upper_bound(broken, right) <= self.max_changed

    @property
    def shows_gain(self) -> bool:
        """On labelled rows that were held out, or on changed replies that were judged."""
        if self.verdict and self.verdict["basis"] != "train":
            return True
        return bool(self.standing and outnumbers(self.standing["fixed"], self.standing["broken"], self.alpha))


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


def has_unjudged(standing: Standing | None) -> bool:
    return bool(standing and standing["judged"] + standing["skipped"] < standing["changed"])


def _gain(measured: Measurements) -> Iterator[Reason]:
    verdict, standing = measured.verdict, measured.standing
    if standing and outnumbers(standing["broken"], standing["fixed"], measured.alpha):
        finding = (
            f"Of the judged replies, the patch breaks {standing['broken']} and fixes {standing['fixed']}."
        )
        yield veto("traffic", finding, _ANOTHER_ROUND, "severe")
    if verdict is None or measured.shows_gain:
        return
    finding = (
        f"The patch fixes {verdict['fixed']} of {verdict['errors']} failures, but was trained on them. "
        "That it carries over to new prompts is unproved"
    )
    remedy = 'Add failures marked "split": "test", or pass a log that holds more of them as --traffic.'
    if standing and standing["judged"]:
        finding += f": of those judged, it fixes {standing['fixed']} and breaks {standing['broken']}"
    if has_unjudged(standing):
        remedy = "Judge the replies that changed, with `rasteer review` on this repair's folder."
    yield review("unproved", f"{finding}.", remedy)


def _own_job(measured: Measurements) -> Iterator[Reason]:
    """Prompts that worked must have been tried again: those of a log, or else rows of the task."""
    coverage, standing, traffic = measured.coverage, measured.standing, measured.traffic
    if coverage is None or measured.rows_bound_harm:
        return
    remedy = "Pass a log of the model's usual prompts with --traffic, or add rows that it gets right."
    if traffic and traffic["source"] != WRITTEN:
        counts = [system["rows"] for system in traffic["systems"] if system["in_task"]]
        rarest = min(counts, default=0) if len(counts) >= traffic["task_systems"] else 0
        is_new_job = coverage["new_task"] and not counts
        if is_new_job or rarest >= SELECTION.fewest_job_rows or (counts and traffic["task_systems"] == 1):
            return
        cause = f"Only {rarest} held-out traffic prompts have the task's system prompt."
        remedy = "Pass a log of that job. If the model does not do it yet, say so with --new-task."
    elif standing:
        return
    elif coverage["one_answer"]:
        cause = "Every row has the same answer, so a patch that always gives it would pass too."
    elif "untried" in coverage and measured.tried_again[1]:
        cause = f'No right row has the reply "{coverage["untried"]}…", which the patch teaches against.'
    else:
        broken, right = measured.tried_again
        cause = f"The model got {f'only {right}' if right else 'none'} of the held-out rows right before"
        cause += f", and {broken} of them break." if broken else "."
        cause += _needed(measured.max_changed, broken)
    yield review(
        "own_job", f"What the patch does to prompts that worked is unknown. {cause}", remedy, "unknown"
    )


def _minor_jobs(measured: Measurements) -> Iterator[Reason]:
    """A patch acts wherever it has learnt a failure, however few of the rows have that system prompt."""
    rows = measured.coverage.get("minor_job_rows") if measured.coverage else None
    if rows is not None and rows < SELECTION.fewest_job_rows:
        finding = f"A failing row has a system prompt under which only {rows} traffic prompts are held out."
        yield review("own_job", finding, "Add a log of that job, or leave its rows out.", "unknown")


def _needed(limit: float, broken: int) -> str:
    if not limit:
        return " No sample can show a limit of 0%."
    return f" To show that at most {100 * limit:g}% break takes {rows_to_show(limit, broken):,}."


def _sample(measured: Measurements) -> Iterator[Reason]:
    """The bound on the share of replies that are broken, or that changed and may be."""
    standing, limit = measured.standing, measured.max_changed
    if standing is None or standing["bound"] <= limit:
        return
    if not standing["rows"] and any(_own_job(measured)):  # That says it better.
        return
    rows, broken, unknown = standing["rows"], standing["sample_broken"], standing["sample_unknown"]
    is_within = standing["most_broken"] <= limit * rows
    if is_within and (
        measured.coverage is None or (measured.rows_bound_harm and not standing["most_broken"])
    ):
        return
    counts = {
        "are broken": broken,
        "changed and are not judged": unknown,
        "were not read to their end": standing["unread"],
        "were trained on": standing["used"],
    }
    said = [f"{count} {what}" for what, count in counts.items() if count] or ["none is broken"]
    finding = (
        f"Of {rows} held-out replies, {'; '.join(said)}. So up to {standing['bound']:.1%} of such replies "
        f"may be broken, where --max-changed allows {100 * limit:g}%."
    )
    if broken >= SELECTION.fewest_rows_lost and lower_bound(broken, rows) > limit:
        yield veto("traffic", finding, _ANOTHER_ROUND, "severe")
    else:
        harm: Harm = "marked" if broken > limit * rows else "unknown"
        yield review(
            "traffic" if standing["most_broken"] else "own_job", finding, _remedy(standing, limit), harm
        )


def _remedy(standing: Standing, limit: float) -> str:
    """For the first obstacle that no judging can remove."""
    rows, broken = standing["rows"], standing["sample_broken"]
    longer = "Pass more distinct prompts, of which about three in ten are held out."
    obstacles = (
        (0, f"{_needed(limit, 0)} {longer}"),
        (broken, _ANOTHER_ROUND if broken > limit * rows / 2 else f"{_needed(limit, broken)} {longer}"),
        (
            broken + standing["used"],
            "The log is used up: its held-out prompts are now rows. Pass a newer one.",
        ),
        (broken + standing["used"] + standing["unread"], "Raise --max-new-tokens, so that the replies end."),
    )
    for count, remedy in obstacles:
        if upper_bound(count, rows) > limit:
            judge = " Judge the changes with `rasteer review` on this repair's folder."
            return remedy.strip() + (judge if standing["sample_unknown"] else "")
    if has_unjudged(standing):
        return _JUDGE
    return "Skipped replies count as broken. Delete their lines in judgements.jsonl, and judge them."


def _groups(measured: Measurements) -> Iterator[Reason]:
    """A job, or a kind of reply, can be lost whole within the bound on all replies."""
    if (standing := measured.standing) is None:
        return
    # While the whole sample waits to be judged, a reason for each of its groups would only repeat that.
    is_waiting = standing["sample_unknown"] > 0 and any(_sample(measured))
    for group in standing["open_groups"]:
        name, broken, unknown = group["name"], group["broken"], group["unknown"]
        if not (broken or unknown):
            finding = f"The {group['rows']} {name} are too few to bound the harm in that job."
            yield review("own_job", finding, "Pass a log of fewer jobs.", "unknown")
        elif is_severe_loss(broken, group["right"]) or not unknown:
            finding = f"The patch breaks {broken} of the {group['right']} {name} that may have been right."
            is_severe = (
                is_severe_loss(broken, group["right"]) and broken > measured.max_changed * group["right"]
            )
            yield _harmful(is_severe, "traffic", finding, _ANOTHER_ROUND)
        elif _is_overrun(measured, group):
            finding = f"The patch changes {unknown} of the {group['rows']} {name}."
            remedy = "Add rows that the model gets right; `rasteer review MODEL LOG` finds them."
            yield veto("traffic", finding, remedy, "severe")
        elif not is_waiting:
            finding = f"Among the {name}, {unknown} of {group['rows']} changed and must be judged."
            yield review("traffic", finding, _JUDGE, "unknown")
    if standing["repeated"] > measured.max_changed >= standing["most_broken"] / max(standing["rows"], 1):
        finding = (
            f"Broken or unjudged changes are to prompts that recur as {standing['repeated']:.0%} of the log."
        )
        yield review("traffic", finding, _JUDGE, "unknown")


def _is_overrun(measured: Measurements, group: GroupStanding) -> bool:
    """Most of a job changes, and neither a rule nor a right row has shown the patch where the bug ends."""
    verdict = measured.verdict
    if not group["is_job"] or measured.content or (verdict and verdict["rows"] > verdict["errors"]):
        return False
    is_judging = bool(measured.standing and measured.standing["judges"])
    return not is_judging and lower_bound(group["unknown"], group["rows"]) > max(0.5, measured.max_changed)


def _follow_ups(measured: Measurements) -> Iterator[Reason]:
    turns = measured.follow_ups
    if turns and turns["broken"] > max(1, SELECTION.largest_kind_loss * turns["rows"]):
        finding = (
            "Where the patched model asks a question and gets its answer, it no longer makes the call in "
            f"{turns['broken']} of {turns['rows']} turns."
        )
        remedy = "Add a few such chats to the task, each ending with the right call, and repair again."
        yield review("follow_ups", finding, remedy, "marked")


def _written_prompts(measured: Measurements) -> Iterator[Reason]:
    """They are not users' prompts, so they never earn `yes` or force `no`."""
    traffic = measured.traffic
    if (
        traffic
        and traffic["source"] == WRITTEN
        and traffic["changed"] > measured.max_changed * traffic["rows"]
    ):
        changed, rows = traffic["changed"], traffic["rows"]
        finding = (
            f"Under the task's system prompt, the patch changes the replies to {changed} of {rows} {WRITTEN}."
        )
        remedy = "Read them, and pass a log of real prompts with --traffic, which guards their replies."
        yield review(
            "written_traffic", finding, remedy, "severe" if is_severe_loss(changed, rows) else "marked"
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


def _fixes_far_fewer(test: RowCounts, verdict: Evidence) -> bool:
    if not (test.errors and verdict["errors"]):
        return False
    expected = verdict["fixed"] / verdict["errors"]
    most = upper_bound(test.fixed, test.errors)
    is_large = expected - test.fixed / test.errors > SELECTION.largest_group_loss
    return (is_large and most < lower_bound(verdict["fixed"], verdict["errors"])) or most < expected / 2


def _broken_rows(measured: Measurements) -> Iterator[Reason]:
    """However the rows are grouped, and however many others are fixed."""
    remedy = "See the broken rows in the report. Add train rows like them, or pass them with --keep."
    if harmed := [
        counts for counts in measured.labelled if counts.broken > measured.max_changed * counts.right
    ]:
        worst = max(harmed, key=lambda counts: (is_severe_loss(counts.broken, counts.right), counts.broken))
        finding = f"The patch breaks {worst.broken} of the {worst.right} {worst.name} that were right."
        yield _harmful(is_severe_loss(worst.broken, worst.right), "breaks_rows", finding, remedy)
    for name, (before, after) in measured.fallen_groups.items():
        finding = f"The {name} got worse: from {before:.0%} to {after:.0%}."
        yield review("breaks_rows", finding, remedy, "marked")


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


def _earlier_repairs(measured: Measurements) -> Iterator[Reason]:
    for suite in measured.earlier:
        lost, rows, name = suite["lost"], suite["promised"], suite["task"]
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
        yield _harmful(is_severe_loss(broken, right), "breaks_rows", finding, remedy)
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
    yield _harmful(is_severe_loss(len(lost), facts["known"]), "facts", finding, remedy)


EVIDENCE: list[Callable[[Measurements], Iterator[Reason]]] = [
    _gain,
    _test_rows,
    _earlier_repairs,
    _broken_rows,
    _own_job,
    _minor_jobs,
    _sample,
    _groups,
    _follow_ups,
    _written_prompts,
    _content,
    _kept,
    _kl,
    _over_production,
    _free_text,
    _facts,
]
