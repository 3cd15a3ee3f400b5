"""The wire format: one Arrow IPC stream a message, with its header in the schema's metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from hoplens_schemas.ipc import read_table, write_table
from hoplens_schemas.record import Batch, SchemaError
from hoplens_schemas.records import all_records

FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 16 << 20
MAX_ROWS = 125_000
"""As many times as fit a message uncompressed. Each row is filled up with the columns that it lacks."""
_HEADER_KEY = b"hoplens"
_OTHER_PLAIN_TYPES = (pa.null(), pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class WireError(ValueError):
    """A message cannot be read. The text says why."""


@dataclass(frozen=True)
class Message:
    """A batch, or a bare watermark, with the identity that lets a reader drop repeats."""

    source: str
    sequence: int
    watermark_ns: int
    batch: Batch | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


def encode(message: Message) -> bytes:
    header: dict[str, object] = {
        "format": FORMAT_VERSION,
        "source": message.source,
        "sequence": message.sequence,
        "watermark_ns": message.watermark_ns,
        "labels": dict(message.labels),
    }
    table = pa.table({})
    if message.batch is not None:
        header |= {"record": message.batch.record.name, "version": message.batch.record.version}
        table = message.batch.table
    return write_table(table.replace_schema_metadata({_HEADER_KEY: json.dumps(header)}))


def decode(data: bytes) -> Message:
    try:
        table = read_table(data, MAX_UNPACKED_BYTES)
        header = json.loads((table.schema.metadata or {})[_HEADER_KEY])
        if header["format"] != FORMAT_VERSION:
            raise WireError(f"wire format {header['format']!r} is unknown; this reads {FORMAT_VERSION}")
        batch = _batch(header["record"], header["version"], table) if "record" in header else None
        labels = {str(name): str(value) for name, value in header.get("labels", {}).items()}
        return Message(
            str(header["source"]), int(header["sequence"]), int(header["watermark_ns"]), batch, labels
        )
    except WireError:
        raise
    except SchemaError as error:
        raise WireError(str(error)) from error
    except (
        pa.ArrowException,
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise WireError(f"not a hoplens message: {type(error).__name__}: {error}") from error


def _batch(name: str, version: int, table: pa.Table) -> Batch:
    record = all_records().get(name)
    if record is None:
        raise WireError(f"record {name!r} is unknown")
    if version != record.version:
        raise WireError(f"{name} version {version!r} is unknown; this reads {record.version}")
    if len(table) > MAX_ROWS:
        raise WireError(f"oversized: {len(table):,} rows, and the limit is {MAX_ROWS:,}")
    if not table.schema.equals(record.arrow):
        size = sum(
            _spelled_out_size(table[name]) for name in record.arrow.names if name in table.schema.names
        )
        if size > MAX_UNPACKED_BYTES:
            raise WireError(f"oversized: its rows take {size:,} bytes when unpacked")
    return Batch(record, record.conform(table))


def _spelled_out_size(column: pa.ChunkedArray) -> int:
    """In some of Arrow's layouts rows share a value, and the cast to the record's type gives each a copy."""
    if _is_plain(column.type):
        return 0
    if pa.types.is_dictionary(column.type) and pa.types.is_string(column.type.value_type):
        # Only other producers send these, and the module takes memory.
        import pyarrow.compute as pc

        lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
        return sum(pc.sum(some).as_py() or 0 for some in lengths)
    raise WireError(f"a column of type {column.type!s:.80} is not one that hoplens reads")


def _is_plain(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _is_plain(kind.value_type)
    return bool(pa.types.is_primitive(kind) or kind in _OTHER_PLAIN_TYPES)
