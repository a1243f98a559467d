"""Draw the README's picture from a saved repair. No model runs.

python benchmarks/readme_picture.py RESULT_FOLDER [-o docs/images/repair.png]
"""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

import rasteer
from rasteer.report import findings, waterfall
from rasteer.report.chart import BLUE, GRID, INK, MUTED, ORANGE, PAPER, styled
from rasteer.report.plots.accuracy import draw_bars
from rasteer.report.plots.waterfall import draw_steps
from rasteer.report.safety import figure_label
from rasteer.report.words import count, file_size, percent, small
from rasteer.results.repair import Repair

WIDTH, HEIGHT = 10.0, 5.3
LEFT, RIGHT = 0.035, 0.54


def picture(result: Repair) -> Figure:
    figure = Figure(figsize=(WIDTH, HEIGHT))
    # The picture brings its own paper, so that it reads the same on a light page and a dark one.
    paper = FancyBboxPatch((0.17, 0.17), WIDTH - 0.34, HEIGHT - 0.34, "round,pad=0.15", zorder=-1)
    paper.set(transform=figure.dpi_scale_trans, facecolor=PAPER, edgecolor=GRID)
    figure.add_artist(paper)
    headline(figure, result)
    tug_of_war(figure, result)
    accuracy(figure, result)
    example(figure, result)
    return figure


def write(figure: Figure, x: float, y: float, *runs: tuple[str, str], **style: object) -> None:
    """One line, from runs of text that each have a colour."""
    last = figure.text(x, y, figure_label(runs[0][0], 120), color=runs[0][1], va="bottom", **style)
    for text, colour in runs[1:]:
        last = figure.axes[0].annotate(
            figure_label(text, 120), (1, 0), xycoords=last, color=colour, va="bottom", **style
        )


def headline(figure: Figure, result: Repair) -> None:
    figure.add_axes((0, 0, 1, 1)).set_axis_off()
    model, task = Path(result.diagnosis.model["name"]).name, Path(result.diagnosis.task["name"]).stem
    start = f"{model} on {task}: from {percent(result.before.accuracy)} to "
    write(figure, LEFT, 0.89, (start, INK), (percent(result.after.accuracy), BLUE), size=19, weight="bold")
    patch = f"A patch of {count(len(result.patch.gains), 'gain')} ({file_size(result.size['bytes'])})"
    said = f"{patch} fixes {count(result.fixed, 'row')} and breaks {result.broken}"
    write(figure, LEFT, 0.835, (f"{said}, at a KL of {small(result.kl)} on other text.", MUTED), size=12)


def panel(figure: Figure, box: tuple[float, float, float, float], label: str) -> Axes:
    return styled(figure.add_axes(box), label, grid="x")


def tug_of_war(figure: Figure, result: Repair) -> None:
    runs = ("Why it fails: votes for ", INK), ("right", BLUE), (" and ", INK), ("wrong", ORANGE)
    write(figure, LEFT, 0.735, *runs, size=12, weight="bold")
    steps = waterfall.of_diagnosis(result.diagnosis, 4)
    axes = panel(figure, (LEFT + 0.085, 0.125, 0.37, 0.59), "Push by each head and neuron, in logits")
    draw_steps(axes, steps, waterfall.extent(steps))


def accuracy(figure: Figure, result: Repair) -> None:
    write(figure, RIGHT, 0.735, ("What the patch does", INK), size=12, weight="bold")
    label = f"Accuracy on {result.split} rows, by {result.before.match}"
    axes = panel(figure, (RIGHT + 0.065, 0.33, 0.35, 0.335), label)
    draw_bars(axes, {"before": result.before, "after": result.after}, findings.shown_groups(result.before, 6))


def example(figure: Figure, result: Repair) -> None:
    """The end of a row that was truly wrong, and is now right."""
    rows = [row for row in result.examples["fixed"] if not row.get("respelled")]
    # A line that the model ended is the clearest failure: nothing later can mend it.
    for row in sorted(rows, key=lambda row: not row["before"].endswith("\n"))[:1]:
        line = row["prompt"].splitlines()[-1][-28:]
        for y, side, colour in ((0.125, "before", ORANGE), (0.065, "after", BLUE)):
            write(figure, RIGHT, y, (side, MUTED), size=11)
            runs = (line, INK), (row[side].rstrip("\n")[:10], colour)
            write(figure, RIGHT + 0.065, y, *runs, size=12, family="monospace", weight="bold")


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the README's picture from a saved repair.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/images/repair.png"))
    parser.add_argument("--task", help="what the title calls the task")
    arguments = parser.parse_args()
    result = rasteer.load(arguments.folder)
    if arguments.task:
        result.diagnosis.task["name"] = arguments.task
    if not isinstance(result, Repair) or not result.repaired:
        parser.error(f"{arguments.folder} holds no repair.")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    picture(result).savefig(arguments.output, dpi=170, transparent=True)


if __name__ == "__main__":
    main()
