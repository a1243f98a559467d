"""Results as HTML, figures and terminal tables. It measures nothing, and never imports torch.

A result is shown by modules in its own folder. `display` has `view(result)`, which the terminal and the page
both draw, and may have `title(result)`. `charts` may give its figures, and `html` a longer page.
Printing a result imports neither matplotlib nor Jinja, and so stays quick.
"""

import io
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType

from rasteer.report.printing import Portable

if TYPE_CHECKING:
    from rasteer.report.chart import Chart


def _beside(result: Any, module: str) -> Any:
    """The module of that name in the folder of the result's class, or None."""
    name = f"{type(result).__module__.rpartition('.')[0]}.{module}"
    return import_module(name) if find_spec(name) else None


def terminal(result: Any) -> RenderableType:
    return Portable(_beside(result, "display").view(result))


def text(result: Any) -> str:
    """What the terminal shows, at 80 columns and without colour."""
    console = Console(file=io.StringIO(), width=80, record=True, force_jupyter=False, legacy_windows=False)
    console.print(terminal(result))
    return "\n".join(line.rstrip() for line in console.export_text().splitlines())


def summary(result: Any) -> str:
    """Plain lines, for a result whose commands must be copied unwrapped."""
    return _beside(result, "display").summary(result)


def charts(result: Any) -> "dict[str, Chart]":
    return module.charts(result) if (module := _beside(result, "charts")) else {}


def notebook(result: Any) -> str:
    """An HTML fragment, to put inside someone else's page. Its styles apply only inside it."""
    return _framed(result, "embedded.html")


def page(result: Any) -> str:
    """A whole HTML file that needs no network."""
    return _framed(result, "base.html")


def _framed(result: Any, frame: str) -> str:
    from markupsafe import Markup

    from rasteer.report.pages import render

    display = _beside(result, "display")
    title = display.title(result) if hasattr(display, "title") else ""
    if html := _beside(result, "html"):
        fragment = html.fragment(result)
    else:
        fragment = render("result.html", title=title, view=display.view(result), charts=charts(result))
    return render(frame, fragment=Markup(fragment), title=title)
