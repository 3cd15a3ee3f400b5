"""Telemetry rows, from a source's dicts to Arrow."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import pyarrow as pa

from hoplens_schemas.record import Record

Row = dict[str, Any]
Rows = list[tuple[Record, Row]]
Source = Callable[[], Rows]
"""Takes one sample. Its rows lack `time` and `node`, which the caller adds."""

BASELINE = "baseline"
"""Set in a row whose counters have no earlier reading. It is kept only if no second sample follows."""

ROUNDING = 1.02
"""A ratio up to this is taken for 1."""
_log = logging.getLogger(__name__)


class AbsentError(Exception):
    """There is no such hardware here, which is no failure."""


def share(value: float | None) -> float | None:
    """A ratio from 0 to 1. What is far outside is a sentinel or a wrong reading."""
    return min(float(value), 1.0) if value is not None and 0 <= value <= ROUNDING else None


def whole(value: float | None, scale: float = 1) -> int | None:
    return round(value * scale) if value is not None and 0 <= value < math.inf else None


def total(values: Iterable[float | None]) -> float | None:
    """The sum, unless there are no parts or one is unknown."""
    parts: list[Any] = list(values)
    return sum(parts) if parts and None not in parts else None


def merge(record: Record, rows: Iterable[Row]) -> list[Row]:
    """Make one row of those with the same key. The first to know a value gives it."""
    merged: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        first = merged.setdefault(tuple(map(row.get, record.key)), row)
        if first is not row:
            first.update({name: value for name, value in row.items() if first.get(name) in (None, [])})
    return list(merged.values())


def to_table(record: Record, rows: list[Row]) -> pa.Table:
    """Like `Record.from_rows`, in one conversion. A value that its column cannot hold becomes NULL."""
    struct, lists = _layout(record)
    for name in lists:
        for row in rows:
            row.setdefault(name, [])
    try:
        array = pa.array(rows, struct)
    except (pa.ArrowException, OverflowError, UnicodeError):
        array = pa.array(_fitting(record, rows), struct)
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(array)])


@cache
def _layout(record: Record) -> tuple[pa.DataType, list[str]]:
    return pa.struct(record.arrow), [field.name for field in record.arrow if pa.types.is_list(field.type)]


def _fitting(record: Record, rows: list[Row]) -> list[Row]:
    fitting = [dict(row) for row in rows]
    lost = set()
    for field in record.arrow:
        for row in fitting:
            try:
                pa.scalar(row.get(field.name), field.type)
            except (pa.ArrowException, OverflowError, UnicodeError):
                row[field.name] = None
                lost.add(field.name)
    kept = [
        row for row in fitting if all(row.get(f.name) is not None for f in record.fields if not f.nullable)
    ]
    _log.warning(
        "%s: impossible values in %s were left out, and %d rows with them",
        record.name,
        ", ".join(sorted(lost)),
        len(rows) - len(kept),
    )
    return kept
