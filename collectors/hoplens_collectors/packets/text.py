"""Turns the engine's addresses, codes and captured bytes into columns of text."""

import socket
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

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


class Coded(NamedTuple):
    """A column with few distinct texts. They are spelt out only if its record has the field."""

    codes: NDArray[np.integer]
    texts: Sequence[str | None]

    def among(self, wanted: Sequence[str]) -> NDArray[np.bool_]:
        return np.take([text in wanted for text in self.texts], self.codes)

    def spelt(self) -> pa.Array:
        return pa.array(self.texts, pa.string()).take(np.ascontiguousarray(self.codes))


def packed(raw: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy. NumPy copies a row faster as one value than item by item."""
    return raw.view(f"V{raw.shape[1] * raw.itemsize}").copy().view(raw.dtype)


def distinct(raw: NDArray[Any]) -> tuple[list[bytes], NDArray[np.intp]]:
    """The distinct texts, which zeros pad, and each row's place among them. An empty row's is past them."""
    filled = raw[:, 0] != 0
    encoded = _binary(raw.view(f"V{raw.shape[1]}")[:, 0][filled][:, None]).dictionary_encode()
    values = [value.rstrip(b"\0") for value in encoded.dictionary.to_pylist()]
    places = np.full(len(raw), len(values))
    places[filled] = encoded.indices
    return values, places


def coded(raw: NDArray[Any], convert: Callable[[bytes], str | None]) -> Coded:
    """`convert` of each row's text, called once for each distinct one. An empty row gives NULL."""
    values, places = distinct(raw)
    return Coded(places, [*map(convert, values), None])


def _binary(raw: NDArray[Any]) -> pa.Array:
    kind, content = pa.binary(raw.shape[1] * raw.itemsize), pa.py_buffer(np.ascontiguousarray(raw))
    return pa.Array.from_buffers(kind, len(raw), [None, content])


def spread(values: pa.Array, where: NDArray[np.bool_]) -> pa.Array:
    """These values at the places that are true, and NULL at the others."""
    return values.take(pa.array(where.cumsum() - 1, mask=~where))


def hex_digits(raw: NDArray[np.int8]) -> pa.Array:
    """Of each row's sixteen bytes, or NULL if all are 0."""
    octets = packed(raw).view(np.uint8)
    filled = np.bitwise_or(*octets.view(np.int64).T) != 0
    return spread(_binary(_HEX_PAIRS.take(octets.compress(filled, axis=0))).cast(pa.string()), filled)


def addresses(raw: NDArray[np.void]) -> pa.Array:
    offsets, letters = np.zeros(len(raw) + 1, np.int32), np.empty(len(raw) * _IPV4_BYTES, np.uint8)
    halves = packed(raw[:, None].view(np.int64))
    size = _write_ipv4(halves, offsets, view(letters))
    written = pa.StringArray.from_buffers(len(raw), pa.py_buffer(offsets), pa.py_buffer(letters[:size]))
    is_ipv6 = (halves[:, 0] != 0) | (halves[:, 1] >> 32 != IPV4_MAPPED >> 32)
    if is_ipv6.any():
        encoded = _binary(halves[is_ipv6].astype(">i8")).dictionary_encode()
        ipv6 = pa.array(map(_ipv6, encoded.dictionary.to_pylist())).take(encoded.indices)
        written = pc.replace_with_mask(written, pa.array(is_ipv6), ipv6)
    return written


@entry
def _write_ipv4(halves: NDArray[np.int64], offsets: NDArray[np.int32], letters: Bytes) -> int:
    """The low 32 bits of each as a dotted quad, in Arrow's layout. Returns the number of letters."""
    at = 0
    for row in range(len(halves)):
        low = halves[row, 1]
        for shift in (24, 16, 8, 0):
            number = low >> shift & 0xFF
            put_le32(letters, at, _OCTETS[number])
            at += 2 + (number >= 10) + (number >= 100)
        # The next address takes the place of the last dot.
        at -= 1
        offsets[row + 1] = at
    return at


@lru_cache(maxsize=65_536)
def _ipv6(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET6, packed)
