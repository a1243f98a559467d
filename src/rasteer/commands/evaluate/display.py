"""Displaying accuracy: one evaluation, or one before and one after a patch."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from rasteer.commands.evaluate.groups import measures_differ, other_measure, shown_groups, spelling_notes
from rasteer.commands.evaluate.result import Evaluation, FailingReply
from rasteer.report.printing import QUIET, RIGHT, WRONG, facts, section, stacked, table
from rasteer.report.safety import literal, printable, shortened
from rasteer.report.words import count, percent

_MOST_GROUPS = 100
_MOST_CAUSES = 5


def view(result: Evaluation) -> RenderableType:
    if result.match == "none":
        replies = count(result.rows, "reply", "replies")
        wrote = f"Wrote {replies} to {result.output}. Without answers, none is judged."
        return stacked(literal(wrote), *(literal(note, keep="\n") for note in result.warnings))
    rows = count(result.rows, "row" if result.split == "all" else f"{result.split} row")
    measure = f"the rule {printable(result.rule)}" if result.rule else result.match
    said = f" on {rows}, by {measure} (95% interval {interval(result)})."
    notes = _server_notes(result) if result.server else spelling_notes(result, "The model")
    if result.cut_off:
        advice = "If replies may be that long, raise --max-new-tokens."
        notes.append(f"{count(result.cut_off, 'row')} failed because the reply did not end. {advice}")
    if result.output:
        notes.append(f"Every row and its reply is in {result.output}.")
    return stacked(
        Text.assemble((f"Accuracy {percent(result.accuracy)}", "bold"), said),
        accuracy_table(result),
        _failing_replies(result),
        *(literal(note, keep="\n") for note in (*notes, *result.warnings)),
    )


def _failing_replies(result: Evaluation) -> RenderableType | None:
    if not (failing := result.examples):
        return None
    wrong = round((1 - result.accuracy) * result.rows)
    is_partial = wrong > len(failing)
    title = f"{len(failing)} of the {wrong:,} rows that fail" if is_partial else "Rows that fail"
    hint = literal("To write every row with its reply, pass -o FILE.", QUIET)
    shown = stacked(*map(_failing_reply, failing), hint if is_partial and not result.output else None)
    return section(title, shown)


def _failing_reply(row: FailingReply) -> RenderableType:
    lines = [("Row", row["where"]), ("Prompt", row.get("prompt")), ("Answer", row.get("answer"))]
    reply = literal(shortened(row["reply"], 300), WRONG).append("" if row["ended"] else " …", QUIET)
    return facts([*((name, shortened(text, 200)) for name, text in lines if text), ("Reply", reply)], QUIET)


def _server_notes(result: Evaluation) -> list[str]:
    model = f", as {printable(result.served_model)}" if result.served_model else ""
    notes = [f"Served at {result.server}{model}."]
    if result.failed:
        right, asked = round(result.accuracy * result.rows), result.rows + result.failed
        lines = [
            f"Requests failed for {count(result.failed, 'more row')}, counted as neither right nor wrong. "
            f"Over all {asked:,}, accuracy lies between {percent(right / asked)} and "
            f"{percent((right + result.failed) / asked)}.",
            *(f"  {rows:,} × {cause}." for cause, rows in list(result.failures.items())[:_MOST_CAUSES]),
        ]
        if hidden := max(len(result.failures) - _MOST_CAUSES, 0):
            lines.append(f"  {count(hidden, 'rarer cause')} left out; --json has all.")
        notes.append("\n".join(lines))
    return notes


def interval(result: Evaluation) -> str:
    return " to ".join(map(percent, result.interval))


def accuracy_table(before: Evaluation, after: Evaluation | None = None) -> RenderableType:
    """Where the measures differ, the other one stands beside the one that was asked for."""
    sides = [before, after] if after else [before]
    measures = [before.match]
    if not before.server and measures_differ(*sides):
        measures.append(other_measure(before))
    names = ("before", "after") if after else ("accuracy",)
    has_other = len(measures) > 1
    headers = [f"{name}\nby {measure}" if has_other else name for measure in measures for name in names]
    rows = f"{before.split} rows".replace(" ", "\n" if has_other else " ")
    headers = ["Group", rows, *headers, *(["respelled"] if has_other else [])]
    groups = shown_groups(before, _MOST_GROUPS)
    keys: list[str | None] = [*groups, None] if len(before.groups) > 1 else [*groups]
    grid = table(headers, (_row(group, sides, has_other) for group in keys))
    if hidden := len(before.groups) - len(groups):
        return stacked(grid, literal(f"{count(hidden, 'stronger group')} left out; --json has all.", QUIET))
    return grid


def _row(group: str | None, sides: list[Evaluation], has_other: bool) -> list[RenderableType]:
    """The group None is all rows."""
    style = "bold" if group is None else ""

    def of_group(overall: Any, by_group: dict[str, Any]) -> Any:
        return overall if group is None else by_group[group]

    cells: list[RenderableType] = [
        Text("overall" if group is None else shortened(printable(group), 40), style),
        Text(f"{of_group(sides[0].rows, sides[0].group_rows):,}", style),
        *_compared([of_group(side.accuracy, side.groups) for side in sides], style),
    ]
    if has_other:
        others = [side.by_text if other_measure(side) == "text" else side.by_tokens for side in sides]
        counts = [of_group(side.respelled, side.group_respelled) for side in sides]
        cells += _compared([of_group(other["accuracy"], other["groups"]) for other in others], style)
        cells.append(Text(" → ".join(f"{number:,}" for number in counts), style if any(counts) else QUIET))
    return cells


def _compared(shares: list[float], style: str) -> Iterator[Text]:
    for share in shares:
        colour = RIGHT if share > shares[0] else WRONG if share < shares[0] else ""
        yield Text(percent(share), f"{style} {colour}".strip())
