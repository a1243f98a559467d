"""Reads Excel workbooks. A cell's text is what Excel shows."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import Any

from rasteer.errors import InputError, require
from rasteer.storage import expanded
from rasteer.tasks.fields import Columns, Records, field_name
from rasteer.tasks.files import damaged
from rasteer.tasks.limits import check_file_size
from rasteer.tasks.readers import grid
from rasteer.tasks.records import SPLIT_NAMES, in_split
from rasteer.tasks.values import Unreadable

# What openpyxl and the modules under it raise for a damaged file. XML errors are SyntaxErrors.
_DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_DAMAGED_XML = (LookupError, SyntaxError, TypeError, ValueError)
# The part of Excel's number formats that Unicode's patterns share.
_PLAIN_FORMAT = re.compile(r"[$€£]?[#,]*0+(\.0+)?%?")
_RETYPE = "Format the column as Text, and type it again."


def read_workbook(path: Path, columns: Columns) -> Records:
    openpyxl = require("openpyxl", "tables", "Reading an .xlsx file")
    try:
        with expanded(path).open("rb") as file:
            check_file_size(f"{path}, unpacked,", sum(m.file_size for m in zipfile.ZipFile(file).infolist()))
            # openpyxl warns of styles and extensions that it drops, which do not touch the cells.
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                formulas = openpyxl.load_workbook(file, read_only=True)
            yield from _read_book(path, book, formulas, columns)
    except InputError:
        raise
    except (*_DAMAGED_ZIP, *_DAMAGED_XML) as error:
        raise damaged(path, "an .xlsx workbook", str(error)) from error


def _read_book(path: Path, book: Any, formulas: Any, columns: Columns) -> Records:
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tops = ((sheet, islice(_rows(sheet, formulas), grid.HEADER_ROWS)) for sheet in visible)
    tables = [(sheet, header) for sheet, rows in tops if (header := grid.find_header(rows, columns))]
    tables = [(sheet, header) for sheet, header in tables if columns.is_wide_header(header[1])] or tables
    if not tables:
        raise InputError(f"{path}: {grid.no_header(columns, ', in any sheet.')}")
    titles = [sheet.title for sheet, _ in tables]
    if len(tables) > 1 and not all(field_name(title) in SPLIT_NAMES for title in titles):
        raise InputError(
            f"{path}: several sheets hold rows ({', '.join(titles)}). "
            "Keep one, or name them train, dev and test."
        )
    for sheet, (header_row, names) in tables:
        for number, cells in islice(_rows(sheet, formulas), header_row, None):
            if not grid.is_filler(cells, names):
                where = f"{path}, sheet {sheet.title}, row {number}"
                record = grid.as_record(names, cells, where)
                yield in_split(record, sheet.title) if len(tables) > 1 else record, where


def _rows(sheet: Any, formulas: Any) -> Iterator[tuple[int, list[object]]]:
    """openpyxl reads either a book's values or its formulas, so the sheet is read from both."""
    typed = formulas[sheet.title]
    # Some programs record a wrong size for the sheet, and openpyxl would stop there.
    sheet.reset_dimensions()
    typed.reset_dimensions()
    rows = zip(sheet.iter_rows(), typed.iter_rows(), strict=True)
    return enumerate((list(map(_shown, *row)) for row in rows), 1)


def _shown(cell: Any, typed: Any) -> object:
    value = cell.value
    # A formula that was worked out, and gave empty text, has the type "str".
    if typed.data_type == "f" and value is None and cell.data_type != "str":
        return Unreadable(
            f"is a formula with no saved value, in cell {typed.coordinate}. "
            "Open the workbook in a spreadsheet program, and save it again."
        )
    if cell.data_type == "e":
        return Unreadable(f"is the spreadsheet error {value}. {_RETYPE}")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _date(value, cell.number_format)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    return value


def _date(value: object, number_format: str) -> str | Unreadable:
    if isinstance(value, datetime.date) and number_format.replace("\\", "").lower() == "yyyy-mm-dd":
        return f"{value:%Y-%m-%d}"
    return Unreadable(f"is stored as a date or time ({value}), so its text is unknown. {_RETYPE}")


def _number(value: float, number_format: str) -> str | Unreadable:
    # Excel works to 15 digits; those after them are rounding noise.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if number_format in ("General", "@"):
        return f"{number:f}"
    if not _PLAIN_FORMAT.fullmatch(pattern := number_format.replace('"', "")):
        return Unreadable(f"is the number {value} in the format {number_format}, which is unclear. {_RETYPE}")
    numbers = require("babel.numbers", "tables", "Reading formatted numbers in an .xlsx file")
    with localcontext(prec=1000, rounding=ROUND_HALF_UP):
        return numbers.format_decimal(number, pattern, locale="en_US")
