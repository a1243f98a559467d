"""Displaying a harvest."""

from typing import TYPE_CHECKING

from rich.console import RenderableType

from rasteer.report.printing import section, stacked, table
from rasteer.report.safety import literal, shell_word
from rasteer.report.words import count, percent

if TYPE_CHECKING:
    from rasteer.results.harvest import Harvest


def terminal(result: "Harvest") -> RenderableType:
    counts = [
        ("pass", result.passing),
        ("fail", result.failing),
        ("  mended by the rule", result.mended),
        ("  solved by a sample", result.sampled),
        ("  unsolved", result.unsolved),
        *([("    cut off by the token limit", result.cut_off)] if result.cut_off else []),
    ]
    rows = [(label, f"{number:,}", percent(number / result.prompts)) for label, number in counts]
    title = f"{count(result.prompts, 'prompt')}, judged by the rule {result.rule}"
    return stacked(section(title, table(("outputs", "prompts", "share"), rows)), _outcome(result))


def _outcome(result: "Harvest") -> RenderableType:
    rows = count(len(result.rows), "row")
    if result.output is None:
        return literal(f"Made {rows}.")
    lines = [f"Wrote {rows} to {result.output}."]
    if result.mended + result.sampled:
        lines.append(f"Next: rasteer repair {shell_word(result.model)} {shell_word(str(result.output))}")
    return literal("\n", keep="\n").join(map(literal, lines))
