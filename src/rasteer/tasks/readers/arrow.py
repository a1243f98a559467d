"""Reads Parquet and Arrow files a batch of rows at a time, and the folders that `datasets` saves."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rasteer.errors import InputError, require
from rasteer.storage import expanded
from rasteer.tasks.fields import Columns, Records, field_name
from rasteer.tasks.files import damaged, first_bytes, read_text
from rasteer.tasks.limits import check_file_size
from rasteer.tasks.readers.objects import read_splits
from rasteer.tasks.values import Unreadable, brief, without_nulls

ARROW_FILE, ARROW_STREAM = b"ARRO", b"\xff\xff\xff\xff"
_BATCH_ROWS = 128


def read_parquet(path: Path, columns: Columns) -> Records:
    arrow = require("pyarrow", "tables", "Reading a Parquet file")
    parquet = require("pyarrow.parquet", "tables", "Reading a Parquet file")
    try:
        with expanded(path).open("rb") as stream, parquet.ParquetFile(stream) as file:
            _check_unpacked_size(path, stream, file.metadata, parquet)
            yield from _read_batches(path, file.schema_arrow, file.iter_batches(_BATCH_ROWS), columns)
    except (arrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise damaged(path, "a Parquet file", brief(str(error).strip())) from error


def _check_unpacked_size(path: Path, stream: Any, metadata: Any, parquet: Any) -> None:
    """Parquet stores a repeated value once, so its own sizes can be thousands of times too small."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
    check_file_size(f"{path}, unpacked,", max(4 * values, sum(group.total_byte_size for group in groups)))
    texts = [column.path for column in metadata.schema if column.physical_type == "BYTE_ARRAY"]
    packed = parquet.ParquetFile(stream, read_dictionary=texts)
    tables = (packed.read_row_group(index) for index in range(len(groups)))
    check_file_size(f"{path}, unpacked,", sum(map(_table_bytes, tables)))


def _table_bytes(table: Any) -> int:
    return sum(_unpacked_bytes(chunk) for column in table.columns for chunk in column.chunks)


def _unpacked_bytes(array: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray) and re.search("string|binary", str(array.type.value_type)):
        return pc.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_unpacked_bytes, array.flatten()))
    is_list = isinstance(array, pa.ListArray | pa.LargeListArray)
    return _unpacked_bytes(array.values) if is_list else array.nbytes


def read_arrow(path: Path, columns: Columns) -> Records:
    arrow = require("pyarrow", "tables", "Reading an Arrow file")
    reader = arrow.ipc.open_file if first_bytes(path) == ARROW_FILE else arrow.ipc.open_stream
    try:
        with arrow.memory_map(str(expanded(path))) as stream:
            table = reader(stream).read_all()
            check_file_size(f"{path}, unpacked,", _table_bytes(table))
            yield from _read_batches(path, table.schema, table.to_batches(_BATCH_ROWS), columns)
    except (arrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise damaged(path, "an Arrow file", brief(str(error).strip())) from error


def read_saved_dataset(folder: Path, columns: Columns) -> Records:
    """What `save_to_disk` wrote, for a Dataset or a DatasetDict."""
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        yield from read_splits({name: _read_shards(folder / name, columns) for name in splits}, str(folder))
    elif (folder / "state.json").is_file():
        yield from _read_shards(folder, columns)
    else:
        raise InputError(f"{folder} is a folder that `save_to_disk` did not write. Name a file of rows.")


def _read_shards(folder: Path, columns: Columns) -> Records:
    for name in _listed(folder / "state.json", "_data_files"):
        yield from read_arrow(folder / name, columns)


def _listed(index: Path, key: str) -> list[str]:
    try:
        items = json.loads(read_text(index))[key]
        return [item if isinstance(item, str) else item["filename"] for item in items]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{index} is damaged, or `save_to_disk` did not write it.") from error


def _read_batches(path: Path, schema: Any, batches: Iterable[Any], columns: Columns) -> Records:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    number = 0
    for batch in batches:
        pairs = zip(schema.names, batch.columns, strict=True)
        cells = [_cells(column, features.get(name), field_name(name), columns) for name, column in pairs]
        for row in zip(*cells, strict=True):
            number += 1
            yield dict(zip(schema.names, row, strict=True)), f"{path}, row {number}"


def _cells(column: Any, feature: Any, name: str, columns: Columns) -> list[Any]:
    # Images, and times that Python cannot hold, must not stop a run that does not read them.
    is_opaque = re.search(r"binary|time\w*\[|duration|date\d|extension", str(column.type))
    if is_opaque and name not in columns.known:
        return [None] * len(column)
    if str(column.type) == "float":
        # Widened directly, a 32-bit 0.1 would read 0.10000000149011612.
        column = column.cast("string").cast("double")
    return [_decoded(without_nulls(cell), feature) for cell in column.to_pylist()]


def _decoded(value: Any, feature: Any) -> Any:
    """A stored value as `datasets` shows it: a class by its name, and JSON parsed."""
    if isinstance(value, list) and feature:
        inner = feature[0] if isinstance(feature, list) else feature.get("feature")
        return [_decoded(item, inner) for item in value]
    if value is None or not isinstance(feature, dict):
        return value
    if isinstance(value, dict):
        return {key: _decoded(item, feature.get(key)) for key, item in value.items()}
    if feature.get("_type") == "ClassLabel" and isinstance(value, int):
        names = feature.get("names") or []
        if value >= len(names):
            return Unreadable(f"is class {value}, but the file names only {len(names)} classes.")
        return names[value] if value >= 0 else None
    return json.loads(value) if feature.get("_type") == "Json" and isinstance(value, str) else value
