"""The bytes of a checkpoint, or of a message between stages.

They are a line of JSON, one Arrow IPC stream for each table that it lists, and a CRC-32.
"""

import itertools
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from hoplens_schemas.ipc import read_table, stream_parts

FORMAT = 1
MAX_BYTES = 1 << 30
"""The longest string that ClickHouse takes by default."""
_CRC_BYTES = 4


def pack(values: Mapping[str, Any], tables: Mapping[str, pa.Table] = {}) -> bytes:
    return pack_streams(values, {name: stream_parts(table) for name, table in tables.items()})


def pack_streams(values: Mapping[str, Any], streams: Mapping[str, Sequence[Any]]) -> bytes:
    """Each stream is given as the buffers that make it up."""
    sizes = {name: sum(map(len, stream)) for name, stream in streams.items()}
    head = json.dumps({"format": FORMAT, "values": values, "tables": sizes, "crc32": True}).encode()
    # Streams that begin at a multiple of 8 bytes can be read in place.
    parts, checksum = [head, b" " * (7 - len(head) % 8), b"\n", *itertools.chain(*streams.values())], 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, checksum.to_bytes(_CRC_BYTES, "little")])


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """Raises ValueError if the bytes are damaged."""
    (values, streams, _), tables, left = unpack_streams(data), {}, MAX_BYTES
    for name, stream in streams.items():
        # The copy's buffers are aligned whatever the length of the first line.
        tables[name] = read_table(bytes(stream), left)
        left -= tables[name].nbytes
    return values, tables


def unpack_streams(data: bytes) -> tuple[dict[str, Any], dict[str, memoryview], bool]:
    """The streams are left unread. Also returns whether a checksum has shown them to be as written."""
    at = data.index(b"\n") + 1
    values, sizes, checked = _head(data[:at])
    view, ends = memoryview(data), list(itertools.accumulate(sizes.values(), initial=at))
    if ends[-1] + _CRC_BYTES * checked != len(data):
        raise ValueError("the checkpoint is not as long as its first line says")
    if checked and zlib.crc32(view[: ends[-1]]) != int.from_bytes(data[ends[-1] :], "little"):
        raise ValueError("the checkpoint does not match its checksum")
    return values, {name: view[ends[at] : ends[at + 1]] for at, name in enumerate(sizes)}, checked


def _head(line: bytes) -> tuple[dict[str, Any], dict[str, int], bool]:
    """Its values, its tables' sizes, and whether it has a checksum. Older ones have none."""
    try:
        head = json.loads(line)
    except RecursionError:
        head = None
    match head:
        case {"format": int(number)} if number != FORMAT:
            raise ValueError(f"checkpoint format {number} is unknown; this release reads {FORMAT}")
        case {"format": int(), "values": dict(values), "tables": dict(sizes)} if all(
            isinstance(size, int) and size >= 0 for size in sizes.values()
        ):
            return values, sizes, "crc32" in head
    raise ValueError("the first line is not a checkpoint's")
