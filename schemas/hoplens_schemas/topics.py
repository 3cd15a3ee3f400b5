"""The public Kafka topics, and how a batch is cut into messages for them."""

from collections.abc import Iterator

import pyarrow as pa

from hoplens_schemas.records import all_records

WATERMARKS = "hoplens.watermarks"
"""Takes a collector's messages that have no rows."""
DEAD_LETTERS = "hoplens.dead-letters"
INCIDENTS = "hoplens.incidents"
"""JSON, keyed by the incident's id. All of it is in partition 0, so that one consumer sees it in order."""
SLICE_REQUESTS = "hoplens.slice-requests"
"""JSON, in one partition. It asks the packet collectors for an incident's packets."""

MAX_MESSAGE_BYTES = 1_000_000
"""Before compression. A broker with default settings takes a message of this size."""
_ROWS_BYTES = 800_000

AGE_HEADER = "age_ms"
"""A Kafka header: how long the message waited at its collector. It tells a spool from a slow clock."""
COMMAND_LABEL = "command"
"""Marks a message that a person's command sent. It takes effect at once, and no watermark waits for it."""


def collector_topics() -> list[str]:
    return [*sorted({record.topic for record in all_records().values() if record.topic}), WATERMARKS]


def cut(table: pa.Table) -> Iterator[pa.Table]:
    """Pieces that each fit a message, unless one row alone is too large."""
    # The chunks' layout must not decide where the cuts fall, since a replay has to repeat them.
    table = table.combine_chunks()
    if len(table) > 1 and sum(map(pa.ipc.get_record_batch_size, table.to_batches())) > _ROWS_BYTES:
        half = len(table) // 2
        yield from cut(table.slice(0, half))
        yield from cut(table.slice(half))
    elif len(table):
        yield table
