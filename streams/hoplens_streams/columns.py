"""Moving between Arrow columns and NumPy arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_streams.hashing import hash_text, mix

NO_TIME = -1
"""Stands for a NULL time among nanoseconds."""


def integers(table: pa.Table, name: str) -> NDArray[np.int64]:
    """An integer or time column. NULL becomes -1."""
    values: NDArray[np.int64] = table[name].cast(pa.int64(), safe=False).fill_null(NO_TIME).to_numpy()
    return values


def floats(table: pa.Table, name: str) -> NDArray[np.float64]:
    """A numeric column. NULL becomes NaN."""
    values: NDArray[np.float64] = table[name].cast(pa.float64(), safe=False).to_numpy()
    return values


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
            table = table.set_column(index, table.schema.field(index), values.cast(kind))
    return table


def map_endpoints(table: pa.Table, side: str, describe: Callable[[str, int], str | None]) -> pa.Array:
    """`describe(address, port)` for each row's client or server, called once per distinct endpoint."""
    addresses, ports = table[f"{side}_ip"], integers(table, f"{side}_port")
    _, first, inverse = np.unique(mix(hash_text(addresses), ports), return_index=True, return_inverse=True)
    names = map(describe, addresses.take(first).to_pylist(), ports[first].tolist())
    return pa.array(names, pa.string()).take(inverse)


def flags(table: pa.Table, name: str) -> NDArray[np.bool_]:
    """A Boolean column. NULL becomes False."""
    values: NDArray[np.bool_] = table[name].fill_null(False).to_numpy()
    return values


def equals(table: pa.Table, name: str, *texts: str) -> NDArray[np.bool_]:
    """Which rows have one of these texts in a column."""
    values: NDArray[np.bool_] = pc.is_in(table[name], pa.array(texts, pa.string())).to_numpy()
    return values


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
