"""All heads and neurons at a glance. Each figure counts or bins them, so that a million draw quickly."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rasteer.commands.diagnose.interference_chart import votes_chart
from rasteer.commands.diagnose.result import Diagnosis
from rasteer.commands.diagnose.waterfall_chart import tug_of_war
from rasteer.report import chart
from rasteer.report.chart import BLUE, FONT_SIZE, GREY, INK, ORANGE, PAPER, Chart
from rasteer.report.safety import figure_label

_COLOURS = {"heads": BLUE, "neurons": GREY}
_BINS = 10
_GRID = 40
_MOST_MAPS = 24


def charts(result: Diagnosis) -> dict[str, Chart]:
    drawn = {"interference": result.interference and votes_chart(result.interference)}
    if result.has_components:
        drawn |= {
            "head_accuracy": head_accuracy(result),
            "tug_of_war": tug_of_war(result),
            "accuracy_distribution": distribution(result),
            "generality": generality(result),
            "precision_recall": precision_recall(result)
            if np.isfinite(result.scores.precision).any()
            else None,
        }
    return {name: figure for name, figure in drawn.items() if figure}


def _kinds(diagnosis: Diagnosis) -> dict[str, np.ndarray]:
    return {kind: indices for kind in _COLOURS if len(indices := diagnosis.scores.of_kind(kind))}


def _offset(index: int, kinds: int, width: float) -> float:
    return (index - (kinds - 1) / 2) * width


def distribution(diagnosis: Diagnosis) -> Chart:
    scores, kinds = diagnosis.scores, _kinds(diagnosis)
    figure, axes = chart.new_figure("Accuracy in a group", "Share of components")
    rows, width = [], 0.84 / _BINS / len(kinds)
    for index, (kind, indices) in enumerate(kinds.items()):
        counts = np.zeros(_BINS)
        for group, right, size in zip(scores.groups, scores.right.T, scores.rows, strict=True):
            bins = np.minimum(right[indices].astype(int) * _BINS // int(size), _BINS - 1)
            in_bins = np.bincount(bins, minlength=_BINS)
            counts += in_bins
            for at, number in enumerate(in_bins.tolist()):
                bounds = {"from": at / _BINS, "to": (at + 1) / _BINS}
                rows.append({"kind": kind, "group": group, **bounds, "components": number})
        places = (np.arange(_BINS) + 0.5) / _BINS + _offset(index, len(kinds), width)
        axes.bar(places, counts / counts.sum(), width, color=_COLOURS[kind], label=kind)
    threshold = diagnosis.ranking.accuracy_threshold
    axes.axvline(threshold, color=INK, linewidth=1, linestyle=":", label="threshold")
    axes.set_xlim(0, 1)
    chart.as_percent(axes.xaxis)
    chart.as_percent(axes.yaxis)
    chart.legend(axes)
    return Chart(figure, rows, "The distribution of component accuracies")


def generality(diagnosis: Diagnosis) -> Chart:
    counts = {kind: by_level for kind, by_level in diagnosis.generality_counts.items() if sum(by_level)}
    reach = int(diagnosis.scores.generality(diagnosis.ranking).max())
    figure, axes = chart.new_figure("Groups in which it is accurate", "Components (log scale)")
    axes.set_yscale("log")
    levels, width = min(len(diagnosis.scores.groups), max(reach, 4)) + 1, 0.86 / len(counts)
    for index, (kind, by_level) in enumerate(counts.items()):
        places = np.arange(levels) + _offset(index, len(counts), width)
        axes.bar(places, by_level[:levels], width, color=_COLOURS[kind], label=kind)
        for place, number in zip(places, by_level, strict=False) if levels <= 6 else ():
            height = max(number, 0.5) * 1.15
            axes.text(place, height, f"{number:,}", ha="center", color=INK, size=FONT_SIZE - 1.5)
    top = 3 * max(map(max, counts.values()))
    axes.set_ylim(0.5, top)
    chart.as_logarithmic(axes.yaxis, 0.5, max(top, 100))
    chart.as_whole(axes.xaxis)
    chart.legend(axes)
    rows = [
        {"kind": kind, "groups": level, "components": number}
        for kind, by_level in counts.items()
        for level, number in enumerate(by_level)
    ]
    return Chart(figure, rows, "How many components are accurate in one, two or more groups")


def precision_recall(diagnosis: Diagnosis) -> Chart:
    scores = diagnosis.scores
    figure, axes = chart.new_figure("Recall", "Precision", grid="both")
    points = np.stack([scores.recall, scores.precision], 1)
    for kind, indices in reversed(_kinds(diagnosis).items()):
        finite = points[indices][np.isfinite(points[indices]).all(1)]
        # Components that would be drawn on top of one another become one dot.
        cells = np.unique(np.rint(finite * _GRID).astype(int) @ [_GRID + 1, 1])
        x, y = finite.T if len(finite) <= 500 else np.array(divmod(cells, _GRID + 1)) / _GRID
        style: Any = {"markersize": 5.5, "markeredgecolor": PAPER} if kind == "heads" else {"markersize": 2.5}
        axes.plot(x, y, "o", color=_COLOURS[kind], label=kind, **style)
    _name_leaders(axes, diagnosis)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.04, 1.06))
    chart.legend(axes)

    def rows() -> Iterator[dict[str, Any]]:
        for index in np.flatnonzero(np.isfinite(points).all(1)).tolist():
            yield {"name": scores.name(index), "recall": points[index, 0], "precision": points[index, 1]}

    return Chart(figure, rows, "Precision against recall")


def _name_leaders(axes: Axes, diagnosis: Diagnosis) -> None:
    """The best-ranked components, where they stand clear of the crowd and of each other."""
    scores = diagnosis.scores
    taken: list[tuple[float, float]] = []
    for index in scores.ranked(next(iter(_kinds(diagnosis))), diagnosis.ranking)[:5].tolist():
        x, y = float(scores.recall[index]), float(scores.precision[index])
        if np.isfinite(y) and x >= 0.5 and all(abs(x - u) > 0.3 or abs(y - v) > 0.08 for u, v in taken):
            taken.append((x, y))
            side, shift = ("right", -5) if x > 0.8 else ("left", 5)
            style: Any = {"ha": side, "color": INK, "size": FONT_SIZE - 1, "weight": "bold"}
            axes.annotate(scores.name(index), (x, y), (shift, 3), textcoords="offset points", **style)


def grids(diagnosis: Diagnosis) -> dict[str, np.ndarray]:
    """By group, [layers, heads], with NaN where a layer has no such head. Empty if no head was scored."""
    scores = diagnosis.scores
    heads, counts = scores.of_kind("heads"), np.array(scores.shape.heads)
    if not len(heads):
        return {}
    cells = np.full((len(counts), counts.max(), len(scores.groups)), np.nan)
    cells[np.arange(counts.max()) < counts[:, None]] = scores.right[heads] / scores.rows
    return {group: cells[..., index] for index, group in enumerate(scores.groups)}


def head_accuracy(diagnosis: Diagnosis) -> Chart | None:
    by_group = grids(diagnosis)
    if not by_group:
        return None
    shown, threshold = dict(list(by_group.items())[:_MOST_MAPS]), diagnosis.ranking.accuracy_threshold
    general = np.sum([grid >= threshold for grid in by_group.values()], 0) >= 2
    columns = min(4, len(shown))
    lines = math.ceil(len(shown) / columns)
    figure = chart.blank_figure(2.1 * columns + 1.2, 2.1 * lines + 0.4)
    for index, (group, grid) in enumerate(shown.items()):
        labels = "Head" if index >= len(shown) - columns else "", "" if index % columns else "Layer"
        axes = chart.styled(figure.add_subplot(lines, columns, index + 1), *labels, grid="")
        image = axes.imshow(grid, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        layers, heads = np.nonzero(general & (grid >= threshold))
        # Thousands of dots would take megabytes in a page.
        style: Any = {
            "markersize": 45 / max(8, *grid.shape),
            "markeredgewidth": 0,
            "rasterized": len(heads) > 99,
        }
        axes.plot(heads, layers, "o", color=PAPER, **style)
        axes.set_title(figure_label(group, 24), size=FONT_SIZE, color=INK)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    bar = figure.colorbar(image, ax=figure.axes, label="Accuracy", aspect=18 * lines)
    bar.ax.axhline(threshold, color=ORANGE)
    chart.as_percent(bar.ax.yaxis)

    def rows() -> Iterator[dict[str, Any]]:
        for group, grid in by_group.items():
            for layer, head in np.argwhere(~np.isnan(grid)).tolist():
                yield {"group": group, "layer": layer, "head": head, "accuracy": grid[layer, head]}

    return Chart(figure, rows, "Each head's accuracy, by group; a dot marks those accurate in two or more")
