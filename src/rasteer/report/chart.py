"""A figure with its data, and the look that all figures share. No pyplot, so no global state."""

import csv
import hashlib
import io
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from rasteer.report.safety import csv_cell
from rasteer.report.words import small
from rasteer.storage.files import staged, write_text

# The hues are Okabe and Ito's, which colour-blind readers can tell apart.
# Blue is always "right, sound, after"; orange is "wrong, faulty"; grey is "before, the rest".
BLUE, ORANGE, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
INK, MUTED, GREY, GRID, PAPER = "#1b222c", "#59636f", "#98a1ac", "#e3e6ea", "#ffffff"
# In a page these colours become the variables of report.css, and so follow dark mode.
_VARIABLES = {BLUE: "blue", ORANGE: "orange", INK: "ink", MUTED: "muted", GREY: "grey", GRID: "line"}
_VARIABLES[PAPER] = "card"

# In inches. One figure of this width stays legible on a phone, and two fit side by side on a desk.
WIDTH = 4.4
# A KL of 0 has no place on a logarithmic axis.
LEAST_KL = 1e-6
KL_AXIS = "KL, in nats per token (log scale)"
FONT_SIZE = 9.5


@dataclass(frozen=True)
class Chart:
    """`rows` is the data that `figure` shows or, if that is large, a function that gives it."""

    figure: Figure
    rows: Iterable[dict[str, Any]] | Callable[[], Iterable[dict[str, Any]]]
    title: str = ""

    def csv(self) -> str:
        rows = list(self.rows() if callable(self.rows) else self.rows)
        columns = list(dict.fromkeys(column for row in rows for column in row))
        out = io.StringIO()
        writer = csv.writer(out)
        writer.writerow(map(csv_cell, columns))
        writer.writerows([csv_cell(row.get(column)) for column in columns] for row in rows)
        return out.getvalue()

    def svg(self) -> str:
        """An <svg> element to put inside a page. Its text stays text."""
        out = io.StringIO()
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rasteer"}), warnings.catch_warnings():
            # The browser draws the text, with fonts that matplotlib may lack.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            self.figure.savefig(out, format="svg", transparent=True, dpi=144)
        return _inline(out.getvalue(), self.title)

    def save(self, folder: Path, name: str, format: str) -> list[Path]:
        picture, table = folder / f"{name}.{format}", folder / f"{name}.csv"
        # Journals refuse the Type 3 fonts that matplotlib embeds by default.
        with staged(picture) as draft, rc_context({"pdf.fonttype": 42}):
            self.figure.savefig(draft, format=format, dpi=200)
        write_text(table, self.csv())
        return [picture, table]


def blank_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained", facecolor=PAPER)


def new_figure(
    x_label: str = "", y_label: str = "", *, width: float = WIDTH, height: float = 3.0, grid: str = "y"
) -> tuple[Figure, Axes]:
    """A figure with one axes. `grid` is "x", "y", "both" or ""."""
    figure = blank_figure(width, height)
    return figure, styled(figure.add_subplot(), x_label, y_label, grid)


def styled(axes: Axes, x_label: str = "", y_label: str = "", grid: str = "y") -> Axes:
    axes.set_facecolor("none")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(GREY)
    axes.tick_params(which="both", length=0, pad=5, labelsize=FONT_SIZE, labelcolor=MUTED)
    axes.set_xlabel(x_label, color=MUTED, fontsize=FONT_SIZE)
    axes.set_ylabel(y_label, color=MUTED, fontsize=FONT_SIZE)
    axes.set_axisbelow(True)
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        if grid in (name, "both"):
            axis.grid(color=GRID, linewidth=0.8)
    return axes


def legend(axes: Axes, columns: int = 3) -> None:
    """Above the plot, where it hides nothing."""
    spacing: Any = {"borderaxespad": 0.2, "borderpad": 0.1, "handletextpad": 0.4, "columnspacing": 1.1}
    look: Any = {"frameon": False, "fontsize": FONT_SIZE, "labelcolor": INK, "handlelength": 1.1}
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1.02), ncols=columns, **look, **spacing)


def _inline(document: str, title: str) -> str:
    """Drop what belongs to a file, keep ids apart from other figures', and let the page set the colours."""
    box = re.findall(r'viewBox="[^"]*"', document)[0]
    body = document[document.index("</metadata>") + len("</metadata>") :]
    body = re.sub(r"<style.*?</style>", "", body, count=1, flags=re.DOTALL)
    prefix = "f" + hashlib.sha256(body.encode()).hexdigest()[:6]

    def rewritten(tag: re.Match[str]) -> str:
        markup = re.sub(r'^<g id="[^"]*"', "<g", tag[0])
        markup = re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}", markup)
        markup = re.sub(r"font-family: [^;\"]*;?", "", markup)
        return re.sub(r"(?<=: )#[0-9a-f]{6}", lambda colour: _themed(colour[0]), markup)

    body = re.sub(r"<[^>]+>", rewritten, body)
    return f'<svg class="chart" {box} role="img" aria-label="{escape(title)}">{body}'


def _themed(colour: str) -> str:
    return f"var(--{_VARIABLES[colour]})" if colour in _VARIABLES else colour


def as_percent(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.3g}%" if share < 1.0001 else ""))


def as_whole(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def as_logarithmic(axis: Axis, low: float, high: float) -> None:
    """For an axis whose scale is already logarithmic, and runs from `low` to `high`.

    matplotlib's own labels for it are mathematics, and slow to set.
    """
    multiples = (1,) if high > 150 * low else (1, 3) if high > 15 * low else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: small(value)))
