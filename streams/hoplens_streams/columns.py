"""Moving between Arrow columns and NumPy arrays."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.runs import distinct

NO_TIME = -1
"""Stands for a NULL time among nanoseconds."""
_INTEGER, _FLOAT = np.dtype(np.int64), np.dtype(np.float64)
_is_in = pc.get_function("is_in").call


def integers(table: pa.Table, name: str) -> NDArray[np.int64]:
    """An integer or time column. NULL becomes -1."""
    return _numbers(table.column(name), _INTEGER, NO_TIME)


def floats(table: pa.Table, name: str) -> NDArray[np.float64]:
    """A numeric column. NULL becomes NaN."""
    return _numbers(table.column(name), _FLOAT, np.nan)


def _numbers(column: pa.ChunkedArray, wanted: np.dtype[Any], null: float) -> NDArray[Any]:
    has_nulls = bool(column.null_count)
    if column.null_count == len(column):
        return np.full(len(column), null, wanted)
    if has_nulls and not (wanted.kind == "f" and pa.types.is_floating(column.type)):
        column = column.cast(pa.from_numpy_dtype(wanted), safe=False).fill_null(null)
    values: NDArray[Any] = column.to_numpy()
    # However the column is chunked, since kernels are compiled apart for arrays that can be written to.
    values.flags.writeable = False
    return (values.view(np.int64) if values.dtype.kind == "M" else values).astype(wanted, copy=has_nulls)


def ranges(starts: NDArray[np.integer], counts: NDArray[np.integer]) -> NDArray[np.int64]:
    """So many numbers from each start on, in one array."""
    ends = counts.cumsum(dtype=np.int64)
    numbers: NDArray[np.int64] = (starts - ends + counts).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def ranks_in(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    """Numbers the members of groups that follow each other, each group from 0."""
    return ranges(np.zeros_like(counts), counts)


def joined(*parts: NDArray[np.void]) -> NDArray[np.void]:
    """Concatenate structured arrays as plain bytes, since NumPy would copy field by field."""
    kind = parts[0].dtype
    return np.concatenate([part.view(f"V{kind.itemsize}") for part in parts]).view(kind)


def rows_at(table: pa.Table, rows: NDArray[np.integer]) -> pa.Table:
    return table.take(rows) if len(rows) else none_of(table)


def rows_where(table: pa.Table, chosen: NDArray[np.bool_]) -> pa.Table:
    return table if chosen.all() else table.filter(chosen) if chosen.any() else none_of(table)


def none_of(table: pa.Table) -> pa.Table:
    """A table without rows. A slice would keep the buffers alive."""
    return pa.Table.from_batches([], table.schema)


def has_column(table: pa.Table, name: str) -> bool:
    """`column_names` makes an object for each column, each time."""
    return bool(table.schema.get_field_index(name) >= 0)


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """Replace or add columns. A replaced column keeps its type, and NaN becomes NULL."""
    for name, values in columns.items():
        index = table.schema.get_field_index(name)
        kind = table.schema.field(index).type if index >= 0 else None
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.array(values, from_pandas=True)
        if kind is None:
            table = table.append_column(name, values)
        else:
            table = table.set_column(
                index, table.schema.field(index), values if values.type == kind else values.cast(kind)
            )
    return table


def map_endpoints(table: pa.Table, side: str, describe: Callable[[str, int], str | None]) -> pa.Array:
    """`describe(address, port)` for each row's client or server, called once per distinct endpoint."""
    addresses, ports = table[f"{side}_ip"], integers(table, f"{side}_port")
    examples, numbers = distinct(mix(hash_text(addresses), ports))
    names = map(describe, addresses.take(examples).to_pylist(), ports[examples].tolist())
    return pa.array(names, pa.string()).take(numbers)


def flags(table: pa.Table, name: str) -> NDArray[np.bool_]:
    """A Boolean column. NULL becomes False."""
    column = table.column(name)
    if column.null_count == len(column):
        return np.zeros(len(column), bool)
    values: NDArray[np.bool_] = (column.fill_null(False) if column.null_count else column).to_numpy()
    return values


def equals(table: pa.Table, name: str, *texts: str) -> NDArray[np.bool_]:
    """Which rows have one of these texts in a column."""
    values: NDArray[np.bool_] = _is_in([table.column(name)], _among(texts)).to_numpy()
    return values


@lru_cache(maxsize=256)
def _among(texts: tuple[str, ...]) -> pc.SetLookupOptions:
    return pc.SetLookupOptions(pa.array(texts, pa.string()))


def span_ms(table: pa.Table, start: str, end: str) -> NDArray[np.float64]:
    """Milliseconds between two time columns. NaN where either is NULL."""
    first, last = integers(table, start), integers(table, end)
    return np.where((first == NO_TIME) | (last == NO_TIME), np.nan, (last - first) / MILLISECOND)


def label_lists(labels: Mapping[str, NDArray[np.bool_]]) -> pa.Array:
    """For each row, the list of the labels that are set for it."""
    chosen = np.column_stack(list(labels.values()))
    offsets = np.concatenate([[0], chosen.sum(axis=1).cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(list(labels)).take(np.nonzero(chosen)[1]))


def with_label(lists: pa.ChunkedArray, label: str, where: NDArray[np.bool_]) -> pa.Array:
    """Append a label to the chosen rows of a list column."""
    flat = lists.combine_chunks()
    ends = pc.list_value_length(flat).to_numpy().cumsum()
    values = pa.concat_arrays([flat.flatten(), pa.array([label])])
    order = np.insert(np.arange(len(values) - 1), ends[where], len(values) - 1)
    offsets = np.concatenate([[0], ends + where.cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values.take(order))
