"""What text tables and spreadsheets share: a header, and rows of cells under it."""

import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rasteer.errors import InputError
from rasteer.tasks.fields import HOW_TO_MAP, Columns, Fields, TableRow, field_name, merge_fields
from rasteer.tasks.values import brief, is_blank

T = TypeVar("T")

# How far down a title and notes may push the header.
HEADER_ROWS = 50


def no_header(columns: Columns, details: str) -> str:
    names = [name for field, name in columns.pairs if field in ("prompt", "messages")]
    return (
        f"none of the first {HEADER_ROWS} rows is a header with a column named "
        f"{' or '.join(names or ['prompt', 'messages'])}{details} {HOW_TO_MAP}"
    )


def find_header(rows: Iterable[tuple[T, Sequence[object]]], columns: Columns) -> tuple[T, list[str]] | None:
    """The place and names of the first row that names two known columns, or else of one with the prompt's."""
    headers = ((place, column_names(cells)) for place, cells in rows if columns.is_header(cells))
    return max(headers, key=lambda header: columns.is_wide_header(header[1]), default=None)


def column_names(cells: Iterable[object]) -> list[str]:
    """Blank for a column without a name, which pandas calls "Unnamed: 3"."""
    return ["" if cell is None else re.sub(r"^unnamed: \d+$", "", field_name(cell)) for cell in cells]


def _is_empty(cell: object) -> bool:
    return is_blank(cell.strip() if isinstance(cell, str) else cell)


def is_filler(cells: Sequence[object], names: list[str]) -> bool:
    """A blank row, or the header again, as where two files were joined."""
    return all(map(_is_empty, cells)) or (len(cells) == len(names) and column_names(cells) == names)


def as_record(names: list[str], cells: Sequence[object], where: str) -> Fields:
    """Cells under their columns' names. Unnamed columns at the left, such as pandas' index, are left out."""
    first = next((at for at, name in enumerate(names) if name), 0)
    for at, cell in enumerate(cells[first:], first):
        if not any(names[at : at + 1]) and not _is_empty(cell):
            raise InputError(
                f"{where}: column {at + 1} holds {brief(cell)}, but has no name in the header. "
                "Name the column, or put a cell that was split by mistake in quotes. "
                'Several distractors go in one cell, as ["a", "b"].'
            )
    padded = [*cells, *[None] * (len(names) - len(cells))]
    try:
        return TableRow(merge_fields((name, cell) for name, cell in zip(names, padded, strict=False) if name))
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
