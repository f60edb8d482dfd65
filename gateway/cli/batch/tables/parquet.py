"""Parquet. From one such file to another, the input's columns keep their types."""

import datetime
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gateway.cli.batch.tables.table import (
    Cells,
    Column,
    NumberedRows,
    OutputRows,
    Source,
    Table,
    as_text,
    find_columns,
    to_json,
)
from shared.errors import StartError

ROWS_AT_A_TIME = 512
ROW_GROUP_BYTES = 16 * 2**20
READ_BUFFER_BYTES = 2**20

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_ADDED = {
    **_SCALARS,
    **{f"{name}[]": pa.list_(kind) for name, kind in _SCALARS.items()},
    "vector": pa.list_(pa.float32()),
    "json": pa.string(),
}
# By the types of a column's values. Any other mix is text.
_COPIED = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
    frozenset([datetime.date]): pa.date32(),
    frozenset([datetime.datetime]): pa.timestamp("us"),
    frozenset([datetime.date, datetime.datetime]): pa.timestamp("us"),  # a sheet's midnights
}

pa.set_memory_pool(pa.system_memory_pool())  # its own keeps what it has freed


def read(source: Source) -> Table:
    def rows() -> NumberedRows:
        columns = (map(_values, batch.columns) for batch in _batches(source.path))
        cells = (list(row) for batch in columns for row in zip(*batch, strict=True))
        return enumerate(cells, 1)

    first = next(_batches(source.path), None)
    names = first.schema.names if first else []
    return Table(source.path, names, find_columns(source, names), rows, "row")


def write(path: Path, suffix: str, table: Table, added: list[Column], rows: OutputRows) -> None:
    rows, batches = iter(rows), _as_batches(table)
    fields = [pa.field(column.name, _ADDED[column.type]) for column in added]
    first = next(batches)
    schema = pa.schema([*first.schema, *fields], first.schema.metadata)
    with pq.ParquetWriter(path, schema) as writer:
        group, size = [], 0
        for batch in itertools.chain([first], batches):
            if not (new := [cells for _, cells in itertools.islice(rows, len(batch))]):
                break
            arrays = map(_added_array, added, zip(*new, strict=True))
            group.append(pa.record_batch([*batch[: len(new)].columns, *arrays], schema=schema))
            if (size := size + group[-1].nbytes) >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
    next(rows, None)  # so that their source comes to its end


def _batches(path: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            yield from file.iter_batches(ROWS_AT_A_TIME, use_threads=False)
    except pa.ArrowException as error:
        raise StartError(f"{path} cannot be read as Parquet: {error}") from None


def _values(array: Any) -> Cells:
    if pa.types.is_float32(array.type):  # or 0.1 would become 0.10000000149011612
        array = array.cast(pa.string()).cast(pa.float64())
    if pa.types.is_temporal(array.type) and getattr(array.type, "unit", None) == "ns":
        try:
            return list(array.to_pylist())
        except ValueError:  # Python's times end at microseconds
            array = array.cast(pa.string())
    return list(array.to_pylist())


def _as_batches(table: Table) -> Iterator[Any]:
    if table.path.suffix.lower() == ".parquet":
        yield from _batches(table.path)
        return
    kinds, rows = _types_of(table), table.rows()
    while some := [cells for _, cells in itertools.islice(rows, ROWS_AT_A_TIME)]:
        yield pa.record_batch(list(map(_array, kinds, zip(*some, strict=True))), table.columns)


def _types_of(table: Table) -> list[Any]:
    seen: list[set[type]] = [set() for _ in table.columns]
    for _, cells in () if table.delimiter else table.rows():
        for types, cell in zip(seen, cells, strict=True):
            if cell is not None:
                types.add(_type_of(cell))
    return [_COPIED.get(frozenset(_widened(types)), pa.string()) for types in seen]


class _LongInteger:
    """One that a float cannot hold."""


def _type_of(cell: Any) -> type:
    if type(cell) is int and abs(cell) > 2**53:
        return _LongInteger if abs(cell) < 2**63 else str
    return type(cell)


def _widened(types: set[type]) -> set[type]:
    return {int} if types and types <= {int, _LongInteger} else types


def _array(kind: Any, cells: Sequence[Any]) -> Any:
    if kind == pa.string():
        cells = [None if cell is None else as_text(cell) for cell in cells]
    elif pa.types.is_timestamp(kind):
        cells = [cell and datetime.datetime.fromisoformat(cell.isoformat()) for cell in cells]
    return pa.array(cells, kind)


def _added_array(column: Column, cells: Sequence[Any]) -> Any:
    if column.type == "json":
        cells = [None if cell is None else to_json(cell).decode() for cell in cells]
    return pa.array(cells, _ADDED[column.type])
