"""Accuracy: by group, along a sweep, and against the harm and the size of candidate patches."""

from itertools import cycle
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from rasteer.report.comparison import OURS
from rasteer.report.plots import chart
from rasteer.report.plots.chart import BLUE, FONT_SIZE, GREEN, GREY, INK, MUTED, ORANGE, PURPLE, Chart
from rasteer.report.sections import findings
from rasteer.report.style.safety import figure_label
from rasteer.results.comparison import Comparison, ComparisonRow
from rasteer.results.evaluation import Evaluation, Sweep
from rasteer.results.repair import Repair

_MOST_GROUPS = 40
# A KL of 0 has no place on a logarithmic axis.
_LEAST_KL = 1e-6
_LABELS = {"kl": "KL, in nats per token (log scale)", "size": "Numbers in the patch (log scale)"}


def accuracy(before: Evaluation, after: Evaluation | None = None) -> Chart:
    sides = {"before": before, "after": after} if after else {"model": before}
    title = f"Accuracy on {before.split} rows, by {before.match}"
    height = 1.0 + 0.4 * min(len(before.groups), _MOST_GROUPS)
    figure, axes = chart.new_figure(title, width=5.6, height=height, grid="x")
    _draw_bars(axes, sides, findings.shown_groups(before, _MOST_GROUPS))
    rows = [
        {"model": name, "group": group, "rows": side.group_rows[group], "accuracy": share}
        | dict(zip(("low", "high"), side.group_intervals[group], strict=True))
        for name, side in sides.items()
        for group, share in side.groups.items()
    ]
    return Chart(figure, rows, f"{title}, with 95% intervals")


def _draw_bars(axes: Axes, sides: dict[str, Evaluation], groups: list[str]) -> None:
    thickness = 0.76 / len(sides)
    for index, (name, side) in enumerate(sides.items()):
        places = np.arange(len(groups)) + (index - (len(sides) - 1) / 2) * thickness
        low, high = np.array([side.group_intervals[group] for group in groups]).T
        colour = GREY if name == "before" else BLUE
        axes.barh(places, [side.groups[group] for group in groups], 0.9 * thickness, color=colour, label=name)
        axes.hlines(places, low, high, color=INK, linewidth=1)
    axes.set_yticks(range(len(groups)), [figure_label(group, 30) for group in groups])
    axes.set(xlim=(0, 1.01), ylim=(len(groups) - 0.5, -0.5))
    chart.as_percent(axes.xaxis)
    if len(sides) > 1:
        chart.legend(axes)


def sweep_lines(result: Sweep, key: Literal["k", "kl"]) -> Chart:
    label = "k, the number of components scaled" if key == "k" else _LABELS["kl"]
    figure, axes = chart.new_figure(label, f"Accuracy on {result.base.split} rows", height=3.3)
    gains = sorted({point["gain"] for point in result.points})
    for gain, colour, marker in zip(gains, cycle((BLUE, ORANGE, GREEN, PURPLE, INK)), cycle("osD^vP")):
        series = sorted((point for point in result.points if point["gain"] == gain), key=itemgetter("k"))
        x, y = [max(point[key], _LEAST_KL) for point in series], [point["accuracy"] for point in series]
        axes.plot(x, y, color=colour, marker=marker, markersize=4.5, label=f"× {gain:g}")
    axes.axhline(result.base.accuracy, color=MUTED, linewidth=1, linestyle=":", label="base")
    if key == "kl":
        values = [max(point["kl"], _LEAST_KL) for point in result.points]
        axes.set(xscale="log", xlim=(min(values) / 1.7, max(values) * 1.7))
        chart.as_logarithmic(axes.xaxis, *axes.get_xlim())
    else:
        chart.as_whole(axes.xaxis)
    chart.as_percent(axes.yaxis)
    chart.legend(axes, 4)
    rows = [
        {"k": point["k"], "gain": point["gain"], "kl": point["kl"], "accuracy": point["accuracy"]}
        | {f"accuracy[{group}]": share for group, share in point["groups"].items()}
        for point in result.points
    ]
    return Chart(figure, rows, "Accuracy against " + ("k" if key == "k" else "KL") + ", for each gain")


def trades(result: Repair) -> dict[str, Chart]:
    rows = findings.annotated_candidates(result)
    scored = [row for row in rows if row["accuracy"] is not None and row["kl"] is not None and row["size"]]
    return {f"trade_{key}": _trade(result, scored, key) for key in _LABELS if scored}


def _trade(result: Repair, rows: list[dict[str, Any]], key: str) -> Chart:
    y_label = f"Accuracy on {findings.candidate_rows(result)}"
    figure, axes = chart.new_figure(_LABELS[key], y_label, height=3.2)
    axes.set_xscale("log")
    _points(axes, rows, key)
    values = [max(row[key], _LEAST_KL) for row in rows]
    if key == "kl" and (budget := result.options["max_kl"]) > 0:
        values.append(budget)
        axes.axvline(budget, color=ORANGE, linewidth=1.2, linestyle="--")
        style: Any = {"rotation": 90, "ha": "right", "va": "center", "size": FONT_SIZE - 1, "color": ORANGE}
        axes.annotate("budget", (budget, 0.3), (-2, 0), ("data", "axes fraction"), "offset points", **style)
    if result.verdict and not findings.is_cross_validated(result):
        base = 1 - result.verdict["errors"] / result.verdict["rows"]
        axes.axhline(base, color=MUTED, linewidth=1, linestyle=":")
        style = {"size": FONT_SIZE - 1, "color": MUTED}
        axes.annotate("base model", (0, base), (2, 3), ("axes fraction", "data"), "offset points", **style)
    low, high = min(values) / 1.7, max(values) * 1.7
    axes.set_xlim(low, high)
    axes.margins(y=0.1)
    chart.as_logarithmic(axes.xaxis, low, high)
    chart.as_percent(axes.yaxis)
    chart.legend(axes, 2)
    return Chart(figure, rows, "Accuracy against " + ("KL" if key == "kl" else "patch size"))


def _points(axes: Axes, rows: list[dict[str, Any]], key: str) -> None:
    """A hollow mark was scored on a subset of the rows, and a square one has an estimated KL."""
    families: dict[tuple[bool, bool], list[dict[str, Any]]] = {}
    for row in rows:
        families.setdefault((row["subset"], key == "kl" and not row["kl_measured"]), []).append(row)
    for (subset, estimated), family in sorted(families.items()):
        label = ("a subset" if subset else "all rows") + (", KL estimated" if estimated else "")
        style: Any = {"markerfacecolor": "none" if subset else BLUE, "markersize": 5.5, "label": label}
        axes.plot(*_places(family, key), "s" if estimated else "o", color=BLUE, **style)
    if chosen := [row for row in rows if row["chosen"]]:
        style = {"markerfacecolor": "none", "markersize": 12, "markeredgewidth": 1.5, "label": "chosen"}
        axes.plot(*_places(chosen, key), "o", color=INK, **style)


def _places(rows: list[dict[str, Any]], key: str) -> tuple[list[float], list[float]]:
    return [max(row[key], _LEAST_KL) for row in rows], [row["accuracy"] for row in rows]


def comparison(result: Comparison) -> Chart:
    """A line for each row: accuracy at the left, and KL at the right."""
    rows = [row for row in result.rows if row.test]
    figure, single = chart.new_figure(width=1.4 * chart.WIDTH, height=0.9 + 0.27 * len(rows))
    single.remove()
    left, right = figure.subplots(1, 2, sharey=True)
    colours = [BLUE if row.name in OURS else GREY if row.name == "base" else INK for row in rows]
    _draw_accuracy(chart.styled(left, "Test accuracy, %", grid="both"), rows, colours)
    chart.styled(right, "KL (dashed: the budget)", grid="both")
    _draw_kl(right, rows, colours, result.options["max_kl"])
    left.set_yticks(range(len(rows)), [figure_label(row.name) for row in rows])
    left.set_ylim(len(rows) - 0.5, -0.5)
    caption = "Test accuracy with its 95% interval, and KL on held-out guard text."
    return Chart(figure, result.records(), caption)


def _draw_accuracy(axes: Axes, rows: list[ComparisonRow], colours: list[str]) -> None:
    for line, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        assert row.test
        axes.plot([100 * end for end in row.test.interval], [line, line], color=colour, linewidth=1)
        axes.plot(100 * row.test.accuracy, line, "o", color=colour, markersize=5, clip_on=False)
    axes.set_xlim(0, 100)


def _draw_kl(axes: Axes, rows: list[ComparisonRow], colours: list[str], budget: float) -> None:
    shown = [value for value in (budget, *(row.kl for row in rows)) if value] or [1.0]
    axes.set_xscale("log")
    axes.set_xlim(min(shown) / 4, max(shown) * 4)
    chart.as_logarithmic(axes.xaxis, *axes.get_xlim())
    axes.xaxis.set_major_locator(LogLocator(numticks=4))
    if budget:
        axes.axvline(budget, color=ORANGE, linestyle="--", linewidth=1)
    for line, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        if row.kl:
            axes.plot(row.kl, line, "o", color=colour, markersize=5)
