"""A comparison as a figure."""

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from rasteer.commands.compare.display import OURS
from rasteer.commands.compare.result import Comparison, ComparisonRow
from rasteer.report import chart
from rasteer.report.chart import BLUE, GREY, INK, ORANGE, Chart
from rasteer.report.safety import figure_label


def charts(result: Comparison) -> dict[str, Chart]:
    """A line for each row: accuracy at the left, and KL at the right."""
    rows = [row for row in result.rows if row.test]
    figure = chart.blank_figure(1.4 * chart.WIDTH, 0.9 + 0.27 * len(rows))
    left, right = figure.subplots(1, 2, sharey=True)
    colours = [BLUE if row.name in OURS else GREY if row.name == "base" else INK for row in rows]
    _draw_accuracy(chart.styled(left, "Test accuracy, %", grid="both"), rows, colours)
    chart.styled(right, "KL (dashed: the budget)", grid="both")
    _draw_kl(right, rows, colours, result.options["max_kl"])
    left.set_yticks(range(len(rows)), [figure_label(row.name) for row in rows])
    left.set_ylim(len(rows) - 0.5, -0.5)
    caption = "Test accuracy with its 95% interval, and KL on held-out guard text."
    return {"comparison": Chart(figure, result.records(), caption)}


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
