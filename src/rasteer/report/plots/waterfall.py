"""Pushes that add up to a logit difference."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rasteer.report.plots import chart
from rasteer.report.plots.chart import BLUE, FONT_SIZE, GREY, INK, MUTED, ORANGE, PAPER, Chart
from rasteer.report.sections.waterfall import Step, extent, of_diagnosis
from rasteer.report.style.safety import figure_label, visible
from rasteer.report.style.words import signed
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.explanation import Explanation

_COLOURS = {"right": BLUE, "wrong": ORANGE, "rest": GREY, "total": INK}
_BACKING = {"facecolor": PAPER, "edgecolor": "none", "pad": 0.5}


def tug_of_war(diagnosis: Diagnosis) -> Chart | None:
    steps = of_diagnosis(diagnosis)
    if not steps:
        return None
    label = "Right token less wrong token, in logits"
    figure, axes = chart.new_figure(label, height=_height(steps), grid="x")
    _draw_steps(axes, steps, extent(steps))
    return Chart(figure, list(map(_row, steps)), "The mean pushes on the failing rows")


def explanation(result: Explanation, sides: dict[str, list[Step]]) -> Chart:
    right, wrong = (figure_label(visible(token), 16) for token in (result.right_token, result.wrong_token))
    scale = extent(step for steps in sides.values() for step in steps)
    size = 4.6 * len(sides), max(map(_height, sides.values())) + 0.3
    figure = Figure(figsize=size, layout="constrained", facecolor=PAPER)
    for index, (title, steps) in enumerate(sides.items()):
        axes = figure.add_subplot(1, len(sides), index + 1)
        chart.styled(axes, f"Logit of  {right}  less logit of  {wrong}", grid="x")
        axes.set_title(title, loc="left", size=FONT_SIZE + 1, color=INK, weight="bold")
        _draw_steps(axes, steps, scale)
    rows = [{"model": title, **_row(step)} for title, steps in sides.items() for step in steps]
    return Chart(figure, rows, "The pushes for the right token and for the wrong one")


def _height(steps: list[Step]) -> float:
    return 0.7 + 0.22 * len(steps)


def _row(step: Step) -> dict[str, Any]:
    return {"part": step.name, "contribution": step.value, "gain": step.gain}


def _draw_steps(axes: Axes, steps: list[Step], scale: tuple[float, float]) -> None:
    places, span = range(len(steps)), scale[1] - scale[0]
    colours = [_COLOURS[step.role] for step in steps]
    axes.barh(places, [step.value for step in steps], 0.7, [step.start for step in steps], color=colours)
    joints = [step.end for step in steps[:-1]]
    axes.vlines(joints, places[:-1], places[1:], color=GREY, linewidth=0.6, zorder=0.9)
    axes.axvline(0, color=MUTED, linewidth=1)
    for place, step in enumerate(steps):
        edge = max(step.start, step.end) + 0.02 * span
        axes.text(edge, place, signed(step.value), va="center", size=FONT_SIZE - 1, color=INK, bbox=_BACKING)
    axes.set_yticks(places, [step.label for step in steps])
    axes.set(xlim=(scale[0] - 0.03 * span, scale[1] + 0.2 * span), ylim=(len(steps) - 0.4, -0.6))
