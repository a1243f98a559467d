"""Displaying an export."""

from typing import TYPE_CHECKING

from rich.console import RenderableType

from rasteer.report.card import template_advice
from rasteer.report.safety import literal, printable
from rasteer.report.words import file_size

if TYPE_CHECKING:
    from rasteer.results.export import ExportResult


def terminal(result: "ExportResult") -> RenderableType:
    return literal(summary(result), keep="\n")


def summary(result: "ExportResult") -> str:
    size = f"{result.size / 1e9:.1f} GB" if result.size >= 1e9 else file_size(result.size)
    lines = [
        *(f"Warning from the repair: {warning}" for warning in result.warnings),
        f"Wrote {result.path} ({size}, {result.dtype}): {result.description}.",
        *(f"Wrote {file} beside it." for file in result.beside),
        f"{'Verified' if result.verified else 'Not verified'}: {result.verification}",
        "To use it:",
        *(f"    {line}" for line in result.usage.split("\n")),
    ]
    for sentence, code in template_advice(result.template):
        lines += [sentence, *(f"    {line}" for line in code)]
    return "\n".join(map(printable, lines))
