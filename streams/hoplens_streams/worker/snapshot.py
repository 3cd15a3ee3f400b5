"""A checkpoint's bytes: a line of JSON, then one Arrow IPC stream for each table that it lists."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

FORMAT = 1


def pack(values: Mapping[str, Any], tables: Mapping[str, pa.Table] = {}) -> bytes:
    streams = {}
    for name, table in tables.items():
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        streams[name] = sink.getvalue()
    sizes = {name: stream.size for name, stream in streams.items()}
    head = json.dumps({"format": FORMAT, "values": values, "tables": sizes}).encode()
    return b"".join([head, b"\n", *streams.values()])


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    at = data.index(b"\n") + 1
    head = json.loads(data[:at])
    if head["format"] != FORMAT:
        raise ValueError(f"checkpoint format {head['format']} is unknown; this release reads {FORMAT}")
    tables = {}
    for name, size in head["tables"].items():
        # The slice is a copy, so its buffers are aligned whatever the length of the first line.
        tables[name] = pa.ipc.open_stream(data[at : at + size]).read_all()
        at += size
    return head["values"], tables
