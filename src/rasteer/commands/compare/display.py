"""Displaying a comparison."""

import shlex
from typing import Literal

from rich.console import RenderableType

from rasteer.commands.compare.result import Comparison, Seconds
from rasteer.measure.records import OverProduction
from rasteer.report.printing import QUIET, facts, folded, section, stacked, table
from rasteer.report.safety import literal, shortened
from rasteer.report.shell import Command
from rasteer.report.words import UNKNOWN, percent, small

OURS = ("fit", "adapt")
_PROMPTING = ("instruction", "prefill", "few-shot")
_GROUPS_ACROSS = 5
_LEGEND = (
    "KL is in nats per token, on guard text that played no part in any choice. Over-production is the factor "
    "by which the answers grow likelier where none is due. Size counts the numbers to ship. Time runs from "
    "an empty cache to the chosen setting, with shared stages charged in full to each row that uses them."
)


def view(result: Comparison) -> RenderableType:
    notes = [(row.name, row.note) for row in result.rows if row.note]
    return stacked(
        section(_heading(result), _effects(result)),
        _prompt_wins(result),
        section("What it costs", _figures(result), literal(_LEGEND, QUIET)),
        _by_group(result),
        _settings(result),
        _control(result),
        facts(notes) if notes else None,
        folded("Where the time goes", _times(result)),
        folded("The command", Command("Run it again", shlex.split(result.command))),
        f"Saved in {result.folder}" if result.folder else None,
    )


def title(result: Comparison) -> str:
    return f"Methods and baselines for {result.model['name']} and {result.task['name']}"


def _heading(result: Comparison) -> str:
    options, rows = result.options, result.task["rows"]["test"]
    match = next(row.test.match for row in result.rows if row.test)
    return f"{rows:,} test rows, by {match}, within a KL of {options['max_kl']:g}"


def _prompt_wins(result: Comparison) -> str | None:
    """A user should not ship a patch where another prompt does as well."""
    shares = {row.name: row.test.accuracy for row in result.rows if row.test}
    ours = [shares.get(row.name, 0.0) for row in result.rows if row.name in OURS]
    best = max((name for name in _PROMPTING if name in shares), key=shares.__getitem__, default=None)
    if not (ours and best and shares[best] >= max(ours) and shares[best] > shares["base"]):
        return None
    return f"The row {best} needs no training, and gets at least as many test rows right as rasteer's patch."


def _effects(result: Comparison) -> RenderableType:
    rows = [row for row in result.rows if row.test]
    columns = {
        "": [row.name for row in rows],
        "accuracy": [percent(row.test.accuracy) for row in rows if row.test],
        "fixed": [_count(row.fixed) for row in rows],
        "broken": [_count(row.broken) for row in rows],
        "held-out replies\nchanged": [percent(row.changed_share) for row in rows],
        "words\nkept": [percent(row.content["kept"] if row.content else None) for row in rows],
    }
    return _grid(columns)


def _count(count: int | None) -> str:
    return UNKNOWN if count is None else f"{count:,}"


def _figures(result: Comparison) -> RenderableType:
    rows = [row for row in result.rows if row.test]
    columns = {
        "": [row.name for row in rows],
        "KL": [small(row.kl) for row in rows],
        "KL on\ntext": [small(row.text_kl) for row in rows],
        "over-\nprod.": [_growth(row.over_production) for row in rows],
        "size": [_count(row.size) for row in rows],
        "time": [_seconds(row.time) for row in rows],
    }
    return _grid(columns)


def _grid(columns: dict[str, list[str]]) -> RenderableType:
    """Without the columns in which no row has a figure."""
    known = {header: cells for header, cells in columns.items() if set(cells) != {UNKNOWN}}
    return table(list(known), zip(*known.values(), strict=True))


def _growth(produced: OverProduction | None) -> str:
    return f"×{produced['after'] / produced['before']:.2f}" if produced and produced["before"] else UNKNOWN


def _seconds(time: Seconds | None, clock: Literal["seconds", "cpu_seconds"] = "seconds") -> str:
    return f"{time[clock]:,.0f} s" if time else UNKNOWN


def _by_group(result: Comparison) -> RenderableType | None:
    scored = {row.name: row.test.groups for row in result.rows if row.test}
    groups, tables = list(scored["base"]), []
    for at in range(0, len(groups), _GROUPS_ACROSS):
        across = groups[at : at + _GROUPS_ACROSS]
        cells = [[name, *(percent(shares[group]) for group in across)] for name, shares in scored.items()]
        tables.append(table(["", *(shortened(group, 10) for group in across)], cells))
    return section("Test accuracy by group", *tables) if len(groups) > 1 else None


def _settings(result: Comparison) -> RenderableType | None:
    cells = [
        [row.name, row.setting, percent(row.dev_accuracy), str(len(row.candidates))]
        for row in result.rows
        if row.setting
    ]
    heading = "Chosen on dev" if result.task["rows"]["dev"] else "Chosen without dev rows"
    grid = table(["", "setting", "dev accuracy", "settings tried"], cells, left=(0, 1))
    return section(heading, grid) if cells else None


def _times(result: Comparison) -> RenderableType | None:
    times = {row.name: row.time for row in result.rows if row.time}
    parts = list(dict.fromkeys(part for time in times.values() for part in time["parts"]))
    rows = []
    for name, time in times.items():
        spans = [*map(time["parts"].get, parts), time]
        rows.append([name, *map(_seconds, spans), _seconds(time, "cpu_seconds")])
    return table(["", *parts, "in all", "CPU time"], rows) if rows else None


def _control(result: Comparison) -> RenderableType | None:
    counts = next((row.generality for row in result.rows if row.generality), None)
    if counts is None:
        return None
    cells = [
        [f"{kind}, {weights} weights", *(f"{count:,}" for count in by_kind[kind])]
        for kind in ("heads", "neurons")
        for weights, by_kind in counts.items()
    ]
    grid = table(["", *map(str, range(len(cells[0]) - 1))], cells)
    return section("Components by the number of groups they are accurate in", grid)
