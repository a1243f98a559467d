"""Displaying which parts of a patch carry its repair."""

from rich.console import RenderableType

from rasteer.diagnosis.records import PatchParts
from rasteer.report.printing import section
from rasteer.report.words import count

TITLE = "What carries the repair"


def finding(found: PatchParts) -> str:
    rows = count(found.rows, "sampled row")
    if not found.undoings:
        return f"Not measured: by tokens, the patch gains nothing on the {rows}."
    undone = next((own for own in found.undoings if own.parts == found.carrying), found.undoings[-1])
    figures = (
        f"leaves {undone.right} of {rows} right, against {found.right_after} with the whole patch and "
        f"{found.right_before} with none."
    )
    share = f"{undone.parts} of {count(found.total, 'part')}"
    if found.carrying is None:
        return f"The repair is spread out: undoing the strongest {share} {figures}"
    return f"Undoing {share} ({', '.join(found.parts[: undone.parts])}) {figures}"


def terminal(found: PatchParts) -> RenderableType:
    return section(TITLE, finding(found))
