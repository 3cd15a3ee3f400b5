"""The file that `--out` writes: a signature, then the messages that Kafka would have got.

Each frame is three little-endian 32-bit numbers (stored size, plain size, CRC-32 of the stored bytes)
and a message compressed with zstd.
"""

import logging
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from hoplens_schemas import wire
from hoplens_schemas.errors import InputError
from hoplens_schemas.wire import Message

_NAME = b"\x89hoplens"
SIGNATURE = _NAME + b"\x01\r\n\x1a"
_FRAME = struct.Struct("<III")
MAX_FRAME_BYTES = 2 << 20
"""Twice a message, which the spool puts its topic and source before."""

log = logging.getLogger(__name__)


def is_recording(path: Path | str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_NAME)) == _NAME
    except OSError:
        return False


def holds_nothing(path: Path) -> bool:
    """A collector that failed to start leaves only the signature."""
    with path.open("rb") as file:
        return file.read(len(SIGNATURE) + 1) in (b"", SIGNATURE)


def read_recording(path: Path | str) -> Iterator[Message]:
    """Its messages in order. A file cut short gives its whole ones, with a warning, and no watermark END."""
    for number, data in enumerate(read_frames(path), 1):
        try:
            yield wire.decode(data)
        except wire.WireError as error:
            raise InputError(f"{path}: message {number}: {error}") from error


def frame(data: bytes) -> bytes:
    stored: bytes = pa.compress(data, "zstd", asbytes=True)
    return _FRAME.pack(len(stored), len(data), zlib.crc32(stored)) + stored


def read_frames(path: Path | str) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            signature = file.read(len(SIGNATURE))
            if signature != SIGNATURE:
                known = signature.startswith(_NAME)
                cause = "damaged, or written by a newer hoplens" if known else "not a file that --out wrote"
                raise InputError(f"{path}: {cause}")
            while head := file.read(_FRAME.size):
                place = file.tell() - len(head)
                size, plain_size, checksum = _FRAME.unpack(head.ljust(_FRAME.size, b"\0"))
                if max(size, plain_size) > MAX_FRAME_BYTES:
                    raise InputError(f"{path}: damaged at byte {place}")
                stored = file.read(size)
                # After a power cut, a file can end in zeros.
                if not size or len(stored) < size:
                    log.warning("%s: cut short at byte %d; the messages before that are kept", path, place)
                    return
                yield _unpack(stored, plain_size, checksum, f"{path}: damaged at byte {place}")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _unpack(stored: bytes, plain_size: int, checksum: int, complaint: str) -> bytes:
    if zlib.crc32(stored) != checksum:
        raise InputError(complaint)
    try:
        data: bytes = pa.decompress(stored, plain_size, "zstd", asbytes=True)
    except (OSError, pa.ArrowException) as error:
        raise InputError(complaint) from error
    return data
