"""A recording as a source."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from hoplens_collectors.publish.recording import read_recording
from hoplens_collectors.telemetry.nodes import NodeNames
from hoplens_collectors.telemetry.spool import ROWS_AT_ONCE
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.records.host import TELEMETRY_SOURCES
from hoplens_schemas.records.ports import SWITCH_SAMPLES

_BYTES_AT_ONCE = 64 << 20
_COLUMN_OVERHEAD_BYTES = 512


def with_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    field = table.schema.field(name)
    return table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))


def replay(path: Path, node: str | None, nodes: NodeNames) -> Iterator[Report]:
    """A recording holds a few rows a message. They are handed over in larger batches."""
    waiting: dict[Record, list[pa.Table]] = defaultdict(list)
    rows = size = 0
    promised_ns = BEGINNING

    def report(watermark_ns: int) -> Report:
        batches = []
        for record in list(waiting):
            table = pa.concat_tables(waiting.pop(record)).combine_chunks()
            if node and record is not SWITCH_SAMPLES and "node" in table.column_names:
                table = with_column(table, "node", pa.repeat(node, len(table)))
            if record is TELEMETRY_SOURCES and len(table):
                nodes.note(path, table["node"][0].as_py())
            batches.append(Batch(record, table))
        return Report(batches, watermark_ns)

    for message in read_recording(path):
        if message.batch is not None:
            waiting[message.batch.record].append(message.batch.table)
            rows += len(message.batch.table)
            size += message.batch.table.get_total_buffer_size()
            size += message.batch.table.num_columns * _COLUMN_OVERHEAD_BYTES
        if promised_ns < message.watermark_ns < END:
            promised_ns = message.watermark_ns
        if rows >= ROWS_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield report(promised_ns)
            rows = size = 0
    yield report(END)
