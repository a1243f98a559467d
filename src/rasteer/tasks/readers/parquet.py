"""Reads Parquet files, a batch of rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rasteer.errors import InputError, require
from rasteer.tasks.limits import check_file_size
from rasteer.tasks.records import FIELDS, field_name
from rasteer.tasks.values import brief, without_nulls

_BATCH_ROWS = 128


def read_parquet(path: Path) -> Iterator[tuple[object, str]]:
    arrow = require("pyarrow", "tables", "Reading a Parquet file")
    parquet = require("pyarrow.parquet", "tables", "Reading a Parquet file")
    try:
        with path.expanduser().open("rb") as stream, parquet.ParquetFile(stream) as file:
            sizes = (file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            check_file_size(f"{path}, unpacked,", sum(sizes))
            records = (record for batch in file.iter_batches(_BATCH_ROWS) for record in _records(batch))
            for number, record in enumerate(records, 1):
                yield record, f"{path}, row {number}"
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        cause = brief(str(error).strip())
        raise InputError(f"{path} is not a Parquet file, or it is damaged or cut off ({cause}).") from error


def _records(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    columns = [_cells(name, column) for name, column in zip(names, batch.columns, strict=True)]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _cells(name: str, column: Any) -> list[Any]:
    # Other columns matter only as names in messages, and may hold images or types that Python lacks.
    if field_name(name) not in (*FIELDS, "text"):
        return [valid or None for valid in column.is_valid().to_pylist()]
    if str(column.type) == "float":
        # Widened directly, a 32-bit 0.1 would read 0.10000000149011612.
        column = column.cast("string").cast("double")
    return [without_nulls(cell) for cell in column.to_pylist()]
