"""What text tables and spreadsheets share: a header, and rows of cells under it."""

from collections.abc import Iterable, Sequence

from rasteer.errors import InputError
from rasteer.tasks.records import PROMPT_FIELDS, Fields, field_name, merge_fields
from rasteer.tasks.values import is_blank

# How far down a title and notes may push the header.
HEADER_ROWS = 50
NO_HEADER = f"none of the first {HEADER_ROWS} rows is a header with a column named prompt or messages"


def column_names(cells: Iterable[object]) -> list[str]:
    return ["" if cell is None else field_name(cell) for cell in cells]


def is_header(cells: Iterable[object]) -> bool:
    return any(name in PROMPT_FIELDS for name in column_names(cells))


def is_filler(cells: Sequence[object], names: list[str]) -> bool:
    """A blank row, or the header again, as where two files were joined."""
    if all(is_blank(cell) or (isinstance(cell, str) and not cell.strip().strip("\x1a")) for cell in cells):
        return True
    return len(cells) == len(names) and all(
        not name or name == field_name(cell) for name, cell in zip(names, cells, strict=True)
    )


def as_record(names: list[str], cells: Sequence[object], where: str) -> Fields:
    """Cells under their columns' names. A column without a name, such as pandas' index, is left out."""
    padded = [*cells, *[None] * (len(names) - len(cells))]
    try:
        return merge_fields((name, cell) for name, cell in zip(names, padded, strict=False) if name)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
