"""Columns whose value mostly follows from the rest of the row.

Such a value would take as much disk as any other. The table holds a mark in its place, which compresses to
next to nothing, and the view works the value out again. Only a value that comes back exactly is replaced.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas import fields
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.fields import Field
from hoplens_schemas.record import Batch, Record


class _Formula(NamedTuple):
    """One computation, in ClickHouse and in Arrow."""

    sql: str
    compute: Callable[[pa.Table], Any]


def _same_as(name: str) -> _Formula:
    return _Formula(f"`{name}`", lambda table: table[name])


def _sum(first: str, second: str) -> _Formula:
    return _Formula(f"`{first}` + `{second}`", lambda table: pc.add(table[first], table[second]))


def _mean(total: str) -> _Formula:
    return _Formula(
        f"`{total}` / `requests`",
        lambda table: pc.divide(_doubles(table[total]), _doubles(table["requests"])),
    )


def _span(unit_ns: int) -> _Formula:
    def compute(table: pa.Table) -> Any:
        start, end = (table[name].cast(pa.int64()) for name in ("start", "end"))
        return pc.divide(_doubles(pc.subtract(end, start)), pa.scalar(unit_ns, pa.float64()))

    return _Formula(f"(toUnixTimestamp64Nano(`end`) - toUnixTimestamp64Nano(`start`)) / {unit_ns}", compute)


def _doubles(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.float64(), safe=False)


# Stored rows depend on these for as long as they are kept, so none may be changed or taken out.
FORMULAS = {
    "requests": {
        "client_id": _same_as("client_ip"),
        "ttft_ms": _same_as("wait_ms"),
        "duration_ms": _span(MILLISECOND),
    },
    "connections": {
        "payload_bytes": _sum("client_bytes", "server_bytes"),
        "rtt_ms": _sum("client_rtt_ms", "server_rtt_ms"),
    },
    "storage_ops": {"time": _same_as("end"), "latency_ms": _span(MILLISECOND)},
    "sessions": {
        "client_id": _same_as("client_ip"),
        "duration_s": _span(SECOND),
        "mean_request_bytes": _mean("ingress_bytes"),
        "mean_response_bytes": _mean("egress_bytes"),
    },
}
_MARKS: dict[fields.Type, tuple[object, str]] = {
    fields.FLOAT32: (-math.inf, "-inf"),
    fields.FLOAT64: (-math.inf, "-inf"),
    fields.UINT64: (2**64 - 1, str(2**64 - 1)),
    fields.TEXT: ("", "''"),
    fields.TIME: (0, "toDateTime64(0, 9, 'UTC')"),
}
"""No measurement has these values."""


def with_marks(batch: Batch) -> pa.Table:
    """The rows as their table holds them."""
    table, formulas = batch.table, FORMULAS.get(batch.record.name, {})
    for at, field in enumerate(batch.record.fields):
        if formula := formulas.get(field.name):
            kind, given = field.type.arrow, table.column(at)
            follows = pc.equal(given, formula.compute(batch.table).cast(kind, safe=False)).fill_null(False)
            marked = pc.if_else(follows, pa.scalar(_MARKS[field.type][0], kind), given)
            table = table.set_column(at, field.arrow, marked)
    return table


def selected(record: Record, field: Field) -> str:
    """How the record's view reads a column of its table."""
    name = f"`{field.name}`"
    if (formula := FORMULAS.get(record.name, {}).get(field.name)) is None:
        return name
    value = f"CAST({formula.sql} AS {field.sql_type})"
    return f"if({name} = {_MARKS[field.type][1]}, {value}, {name}) AS {name}"
