"""Reads CSV, TSV and their like, one row at a time."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.fields import Columns, Records
from rasteer.tasks.files import read_lines
from rasteer.tasks.limits import MAX_ROW_CHARACTERS, TOO_LONG
from rasteer.tasks.readers import grid

# The first never occurs, so a table of one column keeps the commas in its cells.
_DELIMITERS = "\x1f,\t;|"
_LONGEST_HEADER = 50_000
_RULE = re.compile(r"\s*:?-+:?\s*")
_HOW_TO_QUOTE = 'Put the cell in "quotes", and double any quote inside it.'


# The header's line and delimiter, and then its names.
Header = tuple[tuple[int, str], list[str]]


def find_header(path: Path, columns: Columns) -> Header | None:
    """The delimiter is the one that splits a line into known names, so it need not be guessed."""
    lines = enumerate((line[:_LONGEST_HEADER] for line in islice(read_lines(path), grid.HEADER_ROWS)), 1)
    splits = (
        ((number, mark), next(csv.reader([line], delimiter=mark, skipinitialspace=True)))
        for number, line in lines
        for mark in _DELIMITERS
    )
    return grid.find_header(splits, columns)


def is_unmistakable(header: Header, columns: Columns) -> bool:
    """Whether this cannot be a line of prose, such as "Be kind, prompt, and brief"."""
    (line, _), names = header
    return columns.is_wide_header(names) or (line == 1 and not any(" " in name for name in names))


def read_delimited(path: Path, header: Header) -> Records:
    (first_line, delimiter), names = header
    short_rows, where, width = 0, "", len(names)
    for cells, line in _rows(path, first_line, delimiter):
        if grid.is_filler(cells, names) or (cells == ["```"] and len(names) > 1):
            continue
        if not where:
            _refuse_drawn_table(cells, f"{path}, line {line}")
        where, width = f"{path}, line {line}", len(cells)
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{where}: the row has {width} cells, but the header has {len(names)}. "
                f"Does a cell hold {delimiter!r}? {_HOW_TO_QUOTE}"
            )
        short_rows += any(names[width:])
        yield grid.as_record(names, cells, where), where
    # Some programs leave out empty cells at the ends of rows, but not in the last row alone.
    if short_rows == 1 and any(names[width:]):
        raise InputError(
            f"{where}: the last row is cut off; it has {width} of {len(names)} cells. "
            f"If the rest are meant to be empty, end the row with a {delimiter!r} for each."
        )


def _refuse_drawn_table(cells: list[str], where: str) -> None:
    filled = [cell for cell in cells if cell.strip()]
    if all(map(_RULE.fullmatch, filled)) and (len(filled) > 1 or "---" in filled[0]):
        raise InputError(
            f"{where}: a line of dashes follows the header, as in a Markdown table, where spaces that pad "
            "a cell cannot be told from spaces that belong to it. Save the rows as CSV or JSONL."
        )


def _is_padded(path: Path, header_line: int, delimiter: str) -> bool:
    """Whether a space follows each delimiter of the header and the first row, so that it is no data."""
    top = "".join(islice(read_lines(path), header_line - 1, header_line + 1))
    return f"{delimiter} " in top and not re.search(rf"\{delimiter}\S", re.sub('"[^"]*"', "x", top))


def _rows(path: Path, header_line: int, delimiter: str) -> Iterator[tuple[list[str], int]]:
    """The rows below the header, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    start, size = header_line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(read_lines(path), header_line, None):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise InputError(f"{path}, line {start}: {TOO_LONG} Is a closing quote missing?")
            yield line

    reader = csv.reader(
        lines(), delimiter=delimiter, skipinitialspace=_is_padded(path, header_line, delimiter), strict=True
    )
    try:
        for cells in reader:
            yield cells, start
            start, size = header_line + reader.line_num + 1, 0
    except csv.Error as error:
        cause = "text follows a cell's closing quote"
        if "end of data" in str(error):
            cause = "the last row is cut off, or a cell opens a quote that never closes"
        raise InputError(f"{path}, line {start}: {cause}. {_HOW_TO_QUOTE}") from error
