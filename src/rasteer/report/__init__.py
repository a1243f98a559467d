"""Results as HTML, figures and terminal tables. It measures nothing, and never imports torch.

The module `rasteer.report.<result.kind>` displays a result. It has `terminal(result)`, and may have
`title(result)`. Its figures come from `plots`, and its HTML from `pages`, or else shows the terminal's text.
Printing a result imports neither matplotlib nor Jinja, and so stays quick.
"""

import io
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType

from rasteer.errors import InputError
from rasteer.report.style.printing import Portable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rasteer.report.plots.chart import Chart

_FIGURE_FORMATS = ("pdf", "svg", "png")


def _display(result: Any) -> ModuleType:
    return import_module(f"rasteer.report.{result.kind}")


def terminal(result: Any) -> RenderableType:
    return Portable(_display(result).terminal(result))


def text(result: Any) -> str:
    """What the terminal shows, at 80 columns and without colour."""
    console = Console(file=io.StringIO(), width=80, record=True, force_jupyter=False, legacy_windows=False)
    console.print(terminal(result))
    return "\n".join(line.rstrip() for line in console.export_text().splitlines())


def summary(result: Any) -> str:
    """Plain lines, for a result whose commands must be copied unwrapped."""
    return _display(result).summary(result)


def charts(result: Any) -> "dict[str, Chart]":
    from rasteer.report.plots import CHARTS

    return CHARTS[result.kind](result) if result.kind in CHARTS else {}


def figures(result: Any) -> "dict[str, Figure]":
    return {name: chart.figure for name, chart in charts(result).items()}


def save_figures(result: Any, folder: str | Path, format: str = "pdf") -> list[Path]:
    """Write each figure as NAME.FORMAT, and its data as NAME.csv."""
    if format not in _FIGURE_FORMATS:
        raise InputError(f"format must be one of {', '.join(_FIGURE_FORMATS)}, not {format!r}.")
    return [path for name, chart in charts(result).items() for path in chart.save(Path(folder), name, format)]


def notebook(result: Any) -> str:
    """An HTML fragment, to put inside someone else's page. Its styles apply only inside it."""
    return _framed(result, "embedded.html")


def page(result: Any) -> str:
    """A whole HTML file that needs no network."""
    display = _display(result)
    title = display.title(result) if hasattr(display, "title") else f"rasteer {result.kind}"
    return _framed(result, "base.html", title=title)


def _framed(result: Any, frame: str, **values: str) -> str:
    from markupsafe import Markup

    from rasteer.report.pages import FRAGMENTS, render

    if result.kind in FRAGMENTS:
        fragment = FRAGMENTS[result.kind](result)
    else:
        fragment = render("printed.html", printed=text(result), charts=charts(result))
    return render(frame, fragment=Markup(fragment), **values)
