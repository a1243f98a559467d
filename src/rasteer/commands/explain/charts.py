"""An explanation as a figure."""

from rasteer.commands.diagnose.waterfall import extent
from rasteer.commands.diagnose.waterfall_chart import draw_steps, height_of, record_of
from rasteer.commands.explain import display
from rasteer.commands.explain.result import Explanation
from rasteer.report import chart
from rasteer.report.chart import FONT_SIZE, INK, Chart
from rasteer.report.safety import figure_label, visible


def charts(result: Explanation) -> dict[str, Chart]:
    sides = {side.title: side.steps for side in display.sides(result, 20)}
    right, wrong = (figure_label(visible(token), 16) for token in (result.right_token, result.wrong_token))
    scale = extent(step for steps in sides.values() for step in steps)
    figure = chart.blank_figure(4.6 * len(sides), max(map(height_of, sides.values())) + 0.3)
    for index, (title, steps) in enumerate(sides.items()):
        axes = figure.add_subplot(1, len(sides), index + 1)
        chart.styled(axes, f"Logit of  {right}  less logit of  {wrong}", grid="x")
        axes.set_title(title, loc="left", size=FONT_SIZE + 1, color=INK, weight="bold")
        draw_steps(axes, steps, scale)
    rows = [{"model": title, **record_of(step)} for title, steps in sides.items() for step in steps]
    return {"waterfall": Chart(figure, rows, "The pushes for the right token and for the wrong one")}
