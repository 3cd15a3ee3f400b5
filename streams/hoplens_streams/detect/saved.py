"""Plain dataclasses and NumPy rows as tables of a checkpoint."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import TypeAdapter

T = TypeVar("T")


codec: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def json_table(value: object) -> pa.Table:
    return pa.table({"json": pa.array([codec(type(value)).dump_json(value)], pa.large_binary())})


def from_json_table(kind: type[T], table: pa.Table) -> T:
    value: T = codec(kind).validate_json(table["json"][0].as_py())
    return value


def rows_table(rows: NDArray[Any]) -> pa.Table:
    return pa.table({name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()})


def from_rows_table(dtype: np.dtype[Any], table: pa.Table) -> NDArray[Any]:
    rows = np.zeros(len(table), dtype)
    for name in dtype.names or ():
        rows[name] = table[name].to_numpy()
    return rows
