"""Tables as Arrow IPC streams: the bytes of messages and checkpoints."""

import struct
from typing import Any

import pyarrow as pa

# Field numbers in the flatbuffers of Arrow's format/Message.fbs.
_MESSAGE_HEADER, _MESSAGE_BODY_LENGTH = 2, 3
_DICTIONARY_DATA = 1
_BATCH_LENGTH, _BATCH_NODES, _BATCH_BUFFERS, _BATCH_COMPRESSION = range(4)
END_OF_STREAM = b"\xff" * 4 + bytes(4)
_PREFIX_BYTES = 8
"""A marker and a length stand before each message of a stream."""


class IpcError(ValueError):
    """Bytes are not a sound table, or stand for too large a one. The text says why."""


def write_table(table: pa.Table) -> bytes:
    """An uncompressed stream with one batch, however the table is chunked. It may have no dictionaries."""
    return b"".join(stream_parts(table))


def stream_parts(table: pa.Table) -> list[Any]:
    """Buffers that make up the stream. Arrow's own writer copies them each time its buffer grows."""
    batches = (batch.serialize() for batch in table.combine_chunks().to_batches())
    return [table.schema.serialize(), *batches, END_OF_STREAM]


def read_table(data: bytes, max_bytes: int) -> pa.Table:
    """Read a stream from outside, with every offset and every text checked.

    A stream that stands for more than `max_bytes` is refused before any of it is unpacked.
    """
    try:
        size = sum(map(_unpacked_size, pa.ipc.MessageReader.open_stream(data)))
        if size > max_bytes:
            raise IpcError(f"the table unpacks to {size:,} bytes, and the limit is {max_bytes:,}")
        table = pa.ipc.open_stream(data).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError, EOFError, struct.error, UnicodeDecodeError) as error:
        raise IpcError(f"not an Arrow table: {error}") from error
    return table


def head_bytes(message: bytes | memoryview) -> int:
    """The length of a stream's first message, less its body. A schema has none."""
    return _PREFIX_BYTES + int.from_bytes(message[4:_PREFIX_BYTES], "little")


def places_of_numbers(head: bytes) -> tuple[int, int, int, int]:
    """Where the head of a sound batch has its rows, its body's length, its columns and its buffers."""
    root = _follow(head, _PREFIX_BYTES)
    batch = _follow(head, _field(head, root, _MESSAGE_HEADER))
    nodes, buffers = (
        _follow(head, _field(head, batch, field)) + 4 for field in (_BATCH_NODES, _BATCH_BUFFERS)
    )
    return _field(head, batch, _BATCH_LENGTH), _field(head, root, _MESSAGE_BODY_LENGTH), nodes, buffers


def _unpacked_size(message: pa.ipc.Message) -> int:
    """What a message declares. Arrow has no call for this, and allocates whatever is declared."""
    if message.type not in ("record batch", "dictionary"):
        return 0
    head = message.metadata.to_pybytes()
    batch = _follow(head, _field(head, _follow(head, 0), _MESSAGE_HEADER))
    if message.type == "dictionary":
        batch = _follow(head, _field(head, batch, _DICTIONARY_DATA))
    starts, lengths = _pairs(head, _field(head, batch, _BATCH_BUFFERS))
    if _field(head, batch, _BATCH_COMPRESSION):
        # A compressed buffer starts with its full length, or with -1 if it was left as it is.
        body, buffers = message.body or b"", zip(starts, lengths, strict=True)
        size = sum(max(length, struct.unpack_from("<q", body, at)[0]) for at, length in buffers if length)
    else:
        size = sum(lengths)
    # A column of NULLs has no buffers, and a batch needs no columns, so a value counts as a byte at least.
    values = sum(_pairs(head, _field(head, batch, _BATCH_NODES))[0])
    at = _field(head, batch, _BATCH_LENGTH)
    rows: int = struct.unpack_from("<Q", head, at)[0] if at else 0
    return max(size, values, rows)


def _follow(head: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", head, at)[0])


def _field(head: bytes, table: int, number: int) -> int:
    """Where a field of a flatbuffer's table is, or 0 if it is absent."""
    slots = table - struct.unpack_from("<i", head, table)[0]
    slot = 4 + 2 * number
    if slot >= struct.unpack_from("<H", head, slots)[0]:
        return 0
    offset: int = struct.unpack_from("<H", head, slots + slot)[0]
    return table + offset if offset else 0


def _pairs(head: bytes, at: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The firsts and seconds of a vector of pairs. They are read unsigned, so a negative one is too large."""
    if not at:
        return (), ()
    start = _follow(head, at) + 4
    count = struct.unpack_from("<I", head, start - 4)[0]
    numbers = struct.unpack_from(f"<{2 * count}Q", head, start)
    return numbers[::2], numbers[1::2]
