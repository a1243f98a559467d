"""Reads CSV, TSV and their like, one row at a time."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.fields import ANSWER_FIELDS, FIELDS, Columns, Records
from rasteer.tasks.files import read_lines
from rasteer.tasks.limits import MAX_ROW_CHARACTERS, TOO_LONG
from rasteer.tasks.readers import grid

# The first never occurs, so a table of one column keeps the commas in its cells.
_DELIMITERS = "\x1f,\t;|"
_LONGEST_HEADER = 50_000
_RULE = re.compile(r"\s*:?-+:?\s*")
_NEVER_PADDED = FIELDS - {*ANSWER_FIELDS, "distractors", "rejected"}
_HOW_TO_QUOTE = 'Put the cell in "quotes", and double any quote inside it.'


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]
    columns: Columns

    @property
    def names(self) -> list[str]:
        return grid.column_names(cell.strip().strip('"') for cell in self.cells)

    @property
    def is_wide(self) -> bool:
        return self.columns.is_wide_header(self.names)

    @property
    def is_unmistakable(self) -> bool:
        """Whether this cannot be a line of prose, such as "Be kind, prompt, and brief"."""
        return self.is_wide or (self.line == 1 and not any(" " in name for name in self.names))


def find_header(path: Path, columns: Columns) -> Header | None:
    """The first line that names two known columns, or else the first that names the prompt's."""
    narrow = None
    for number, line in enumerate(islice(read_lines(path), grid.HEADER_ROWS), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter))
            header = Header(number, delimiter, cells, columns)
            if columns.is_header(header.names):
                if header.is_wide:
                    return header
                narrow = narrow or header
    return narrow


def read_delimited(path: Path, header: Header) -> Records:
    names = header.names
    short_rows, where, width = 0, "", len(names)
    for cells, line in _rows(path, header):
        if grid.is_filler(cells, names) or (cells == ["```"] and len(names) > 1):
            continue
        if not where:
            _refuse_drawn_table(cells, f"{path}, line {line}")
        where, width = f"{path}, line {line}", len(cells)
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{where}: the row has {width} cells, but the header has {len(names)}. "
                f"Does a cell hold {header.delimiter!r}? {_HOW_TO_QUOTE}"
            )
        _refuse_padding(header, names, cells, where)
        short_rows += any(names[width:])
        yield grid.as_record(names, cells, where), where
    # Some programs leave out empty cells at the ends of rows, but not in the last row alone.
    if short_rows == 1 and any(names[width:]):
        raise InputError(
            f"{where}: the last row is cut off; it has {width} of {len(names)} cells. "
            f"If the rest are meant to be empty, end the row with a {header.delimiter!r} for each."
        )


def _refuse_drawn_table(cells: list[str], where: str) -> None:
    filled = [cell for cell in cells if cell.strip()]
    if all(map(_RULE.fullmatch, filled)) and (len(filled) > 1 or "---" in filled[0]):
        raise InputError(
            f"{where}: a line of dashes follows the header, as in a Markdown table, where spaces that pad "
            "a cell cannot be told from spaces that belong to it. Save the rows as CSV or JSONL."
        )


def _refuse_padding(header: Header, names: list[str], cells: list[str], where: str) -> None:
    """A space after each delimiter would become part of each cell. Only an answer's may be meant so."""
    if len(cells) < 2 or not all(cell.startswith(" ") for cell in header.cells[1:] + cells[1:] if cell):
        return
    for name, cell in zip(names[1:], cells[1:], strict=False):
        if cell and (name in _NEVER_PADDED or cell.startswith(' "')):
            raise InputError(
                f"{where}: a space follows each {header.delimiter!r}, and would be read as part of the cell. "
                "Remove the spaces that only line up the columns."
            )


def _rows(path: Path, header: Header) -> Iterator[tuple[list[str], int]]:
    """The rows below the header, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    start, size = header.line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(read_lines(path), header.line, None):
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise InputError(f"{path}, line {start}: {TOO_LONG} Is a closing quote missing?")
            yield line

    reader = csv.reader(lines(), delimiter=header.delimiter, strict=True)
    try:
        for cells in reader:
            yield cells, start
            start, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        cause = "text follows a cell's closing quote"
        if "end of data" in str(error):
            cause = "the last row is cut off, or a cell opens a quote that never closes"
        raise InputError(f"{path}, line {start}: {cause}. {_HOW_TO_QUOTE}") from error
