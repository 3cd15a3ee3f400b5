"""What the makers of all records' columns share."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_collectors.packets import text
from hoplens_schemas.clock import MILLISECOND

Columns = dict[str, Any]

_BOOL = pa.bool_()


class Partial(NamedTuple):
    """A column that is NULL where it is not known."""

    values: NDArray[Any]
    known: NDArray[np.bool_]


def to_arrow(column: Partial | text.Coded | NDArray[Any], kind: pa.DataType) -> pa.Array:
    """A copy, since the engine writes over its tables. NaN becomes NULL."""
    if isinstance(column, text.Coded):
        return column.spelt()
    values, known = column if isinstance(column, Partial) else (column, None)
    if values.dtype.kind == "f":
        known = values == values
        values = np.where(known, values, 0)
    data = _bits(values) if kind == _BOOL else pa.py_buffer(values.astype(_dtype_of(kind)))
    return pa.Array.from_buffers(kind, len(values), [None if known is None else _bits(known), data])


@cache
def _dtype_of(kind: pa.DataType) -> Any:
    return np.int64 if pa.types.is_timestamp(kind) else kind.to_pandas_dtype()


def _bits(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(np.ascontiguousarray(flags), bitorder="little"))


def milliseconds(nanoseconds: NDArray[Any]) -> NDArray[np.float64]:
    return np.where(nanoseconds > 0, nanoseconds / MILLISECOND, np.nan)


def ends(rows: NDArray[Any]) -> Columns:
    return {
        "client_ip": text.addresses(rows["client"]),
        "client_port": rows["client_port"],
        "server_ip": text.addresses(rows["server"]),
        "server_port": rows["server_port"],
    }
