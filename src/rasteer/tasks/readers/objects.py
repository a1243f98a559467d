"""Reads rows that are already in Python: lists, DataFrames and `datasets` objects.

They are told apart by what they can do, so that neither pandas nor `datasets` has to be imported.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.fields import Records, field_name
from rasteer.tasks.limits import MAX_NESTING
from rasteer.tasks.readers import grid
from rasteer.tasks.records import SPLIT_NAMES, in_split
from rasteer.tasks.values import brief, without_nulls


def read_object(source: Any, name: str = "row") -> Records:
    if isinstance(source, Mapping):
        yield from read_splits({key: read_object(rows, f"{key} row") for key, rows in source.items()})
    elif hasattr(source, "itertuples"):
        yield from _read_frame(source, name)
    elif hasattr(source, "with_format"):
        yield from _read_dataset(source, name)
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
        for number, item in enumerate(source, 1):
            item = _without_padding(_plain(item)) if _holds_array(item) else item
            yield _plain(item), f"{name} {number}"
    else:
        raise InputError(f"Rows must be a path, a list, a DataFrame or a Dataset, not {brief(source)}.")


def read_splits(splits: Mapping[Any, Records], owner: str = "A dict") -> Records:
    if not all(field_name(split) in SPLIT_NAMES for split in splits):
        raise InputError(
            f"{owner} must map train, dev and test to their rows, but its keys are {brief(list(splits))}. "
            "Pass one of its parts, or a list of rows."
        )
    for split, records in splits.items():
        for record, where in records:
            # `datasets` calls everything train when it loads a file that has no splits.
            unsplit = len(splits) == 1 and field_name(split) == "train"
            yield record if unsplit else in_split(record, str(split)), where


def _read_frame(frame: Any, name: str) -> Records:
    names = grid.column_names(frame.columns)
    columns = [_frame_column(column) for _, column in frame.items()]
    for number, cells in enumerate(zip(*columns, strict=True), 1):
        where = f"{name} {number}"
        yield grid.as_record(names, cells, where), where


def _frame_column(column: Any) -> Iterator[object]:
    # One blank cell makes pandas turn a column of whole numbers into floats.
    if column.dtype.kind == "f" and column.hasnans:
        column = column.convert_dtypes()
    pairs = zip(column.array, column.isna(), strict=True)
    cells = [None if missing else _plain(cell) for cell, missing in pairs]
    if hasattr(column.dtype, "pyarrow_dtype"):
        return map(without_nulls, cells)
    return iter(_without_padding(cells) if any(map(_holds_array, column.array)) else cells)


def _holds_array(cell: Any) -> bool:
    """Lists become NumPy arrays when pandas takes a column from Arrow."""
    items = cell.values() if isinstance(cell, Mapping) else [cell]
    return any(_is_numpy(item) and item.ndim for item in items)


def _without_padding(value: Any) -> Any:
    """Undo what Arrow and pandas do to a key that only some objects have: nulls, and floats for integers."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_padding, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_dataset(dataset: Any, name: str) -> Records:
    classes = {key: kind.names for key, kind in (dataset.features or {}).items() if hasattr(kind, "int2str")}
    for number, row in enumerate(dataset.with_format(None), 1):
        record = {key: without_nulls(value) for key, value in row.items()}
        for key, names in classes.items():
            record[key] = None if row[key] in (None, -1) else names[row[key]]
        yield record, f"{name} {number}"


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers as Python's. Lists of Python's own are left alone: they may be cyclic."""
    if isinstance(value, Mapping):
        return {key: _from_numpy(item) if _is_numpy(item) else item for key, item in value.items()}
    return _from_numpy(value) if _is_numpy(value) else value


def _is_numpy(value: object) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tolist")


def _from_numpy(value: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        return value
    if _is_numpy(value):
        # Widened directly, a 32-bit 0.1 would read 0.10000000149011612.
        value = float(str(value)) if value.ndim == 0 and value.dtype.kind == "f" else value.tolist()
    if isinstance(value, Mapping):
        return {key: _from_numpy(item, depth + 1) for key, item in value.items()}
    return [_from_numpy(item, depth + 1) for item in value] if isinstance(value, list) else value
