"""Turns the engine's addresses, codes and captured bytes into columns of text."""

import socket
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_collectors.packets.jit.octets import Bytes, put_le32, view
from hoplens_collectors.packets.state.packet import IPV4_MAPPED
from hoplens_schemas.jit import entry

_IPV4_BYTES = len("255.255.255.255.")
_OCTETS = np.array([int.from_bytes(b"%d." % number, "little") for number in range(256)])
_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


def distinct(raw: NDArray[Any]) -> tuple[list[bytes], NDArray[np.intp]]:
    """The distinct texts, which zeros pad, and each row's place among them. An empty row's is past them."""
    filled = raw[:, 0] != 0
    # NumPy copies a row faster as one value than byte by byte.
    encoded = _binary(raw.view(f"V{raw.shape[1]}")[:, 0][filled][:, None]).dictionary_encode()
    values = [value.rstrip(b"\0") for value in encoded.dictionary.to_pylist()]
    places = np.full(len(raw), len(values))
    places[filled] = encoded.indices
    return values, places


def texts(raw: NDArray[Any], convert: Callable[[bytes], str | None]) -> pa.Array:
    """`convert` of each row's text, called once for each distinct one. An empty row gives NULL."""
    values, places = distinct(raw)
    return names(places, [*map(convert, values), None])


def _binary(raw: NDArray[Any]) -> pa.Array:
    kind, content = pa.binary(raw.shape[1] * raw.itemsize), pa.py_buffer(np.ascontiguousarray(raw))
    return pa.Array.from_buffers(kind, len(raw), [None, content])


def spread(values: pa.Array, where: NDArray[np.bool_]) -> pa.Array:
    """These values at the places that are true, and NULL at the others."""
    return values.take(pa.array(where.cumsum() - 1, mask=~where))


def hex_digits(raw: NDArray[np.int8]) -> pa.Array:
    """Of each row's sixteen bytes, or NULL if all are 0."""
    octets = np.ascontiguousarray(raw).view(np.uint8)
    filled = np.bitwise_or(*octets.view(np.int64).T) != 0
    return spread(_binary(_HEX_PAIRS[octets[filled]]).cast(pa.string()), filled)


def addresses(raw: NDArray[np.void]) -> pa.Array:
    offsets, letters = np.zeros(len(raw) + 1, np.int32), np.empty(len(raw) * _IPV4_BYTES, np.uint8)
    size = _write_ipv4(raw["low"].copy(), offsets, view(letters))
    written = pa.StringArray.from_buffers(len(raw), pa.py_buffer(offsets), pa.py_buffer(letters[:size]))
    is_ipv6 = (raw["high"] != 0) | (raw["low"] >> 32 != IPV4_MAPPED >> 32)
    if is_ipv6.any():
        packed = np.column_stack([raw["high"], raw["low"]])[is_ipv6].astype(">i8")
        encoded = _binary(packed).dictionary_encode()
        ipv6 = pa.array(map(_ipv6, encoded.dictionary.to_pylist())).take(encoded.indices)
        written = pc.replace_with_mask(written, pa.array(is_ipv6), ipv6)
    return written


@entry
def _write_ipv4(values: NDArray[np.int64], offsets: NDArray[np.int32], letters: Bytes) -> int:
    """The low 32 bits of each as a dotted quad, in Arrow's layout. Returns the number of letters."""
    at = 0
    for row in range(len(values)):
        for shift in (24, 16, 8, 0):
            number = values[row] >> shift & 0xFF
            put_le32(letters, at, _OCTETS[number])
            at += 2 + (number >= 10) + (number >= 100)
        # The next address takes the place of the last dot.
        at -= 1
        offsets[row + 1] = at
    return at


@lru_cache(maxsize=65_536)
def _ipv6(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET6, packed)


def names(codes: NDArray[np.integer], choices: Sequence[str | None]) -> pa.Array:
    return pa.array(choices, pa.string()).take(np.ascontiguousarray(codes))
