"""Displaying a repair."""

from typing import Any

from rich.console import RenderableType

from rasteer.report.safety import literal


def terminal(result: Any) -> RenderableType:
    return literal(result.message)
