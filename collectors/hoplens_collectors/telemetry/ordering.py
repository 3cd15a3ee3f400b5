"""From the rows of all text files to one source: in time order, and with one row for each key."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.telemetry import spool
from hoplens_collectors.telemetry.spool import Spool, by_time, times_of
from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records.engines import JOBS


def in_order(rows: Spool[Record]) -> Iterator[Report]:
    end_ns = 0
    for window, end_ns in rows.windows():
        tables = {
            record: by_time(_merged(record, pa.concat_tables(map(record.conform, parts)).combine_chunks()))
            for record, parts in window.items()
        }
        times = {record: times_of(table) for record, table in tables.items()}
        every = np.sort(np.concatenate([np.zeros(0, np.int64), *times.values()]))
        cuts = np.unique(every[:: 6 * spool.ROWS_AT_ONCE])
        for start, stop in itertools.pairwise([*cuts.tolist(), end_ns]):
            spans = {record: np.searchsorted(times[record], (start, stop)) for record in tables}
            yield Report([Batch(r, tables[r].slice(a, b - a)) for r, (a, b) in spans.items() if b > a], stop)
    if end_ns != END:
        yield Report((), END)


def _merged(record: Record, table: pa.Table) -> pa.Table:
    """Of the rows that several files give for one device and time, the first to know a value gives it."""
    if record is JOBS:
        table = table.sort_by([("end", "descending"), ("last_seen", "descending")])
    order = pc.sort_indices(table, [(name, "ascending") for name in record.key]).to_numpy().astype(np.int64)
    starts = np.zeros(len(order), bool)
    starts[0] = True
    for keys in table.select(record.key).take(order).columns:
        starts[1:] |= pc.not_equal(keys[1:], keys[:-1]).fill_null(True).to_numpy()
    if starts.all():
        return table
    firsts = np.flatnonzero(starts)
    as_given = np.argsort(order[firsts])
    columns = []
    for column in table.columns:
        known = (
            pc.list_value_length(column).cast(pa.bool_())
            if pa.types.is_list(column.type)
            else column.is_valid()
        )
        best = np.minimum.reduceat(np.where(known.to_numpy()[order], order, len(order)), firsts)
        columns.append(column.take(np.where(best < len(order), best, order[firsts])[as_given]))
    return pa.Table.from_arrays(columns, schema=table.schema)
