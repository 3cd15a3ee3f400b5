"""Hashes that never change, since ids and partitions depend on them."""

from hashlib import blake2b

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

KEY_HASH = "blake2b-splitmix-1"
"""Names these functions. It is stored with checkpoints."""

_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
MAX_DIGESTS = 65_536
"""So many short texts are kept with their hashes, in about 10 MB."""
_LONGEST_KEPT = 64
_TEXT, _BYTES = pa.string(), pa.binary()
_dictionary_encode, _NULLS_TOO = (
    pc.get_function("dictionary_encode").call,
    pc.DictionaryEncodeOptions("encode"),
)


class _Digests(dict[bytes | None, bytes]):
    """Stages hash the same names and addresses again and again, and a look-up takes a quarter of the time."""

    def __missing__(self, text: bytes | None) -> bytes:
        digest = blake2b(text or b"", digest_size=8).digest()
        if len(text or b"") <= _LONGEST_KEPT:
            if len(self) >= MAX_DIGESTS:
                self.clear()
            self[text] = digest
        return digest


_digest = _Digests().__getitem__


def hash_text(column: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """A 64-bit hash of each value as text. NULL counts as empty."""
    if column.null_count == len(column):
        return np.frombuffer(_digest(None), "<u8").repeat(len(column))
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    texts = column if column.type == _TEXT else column.cast(_TEXT)
    coded = _dictionary_encode([texts.view(_BYTES)], _NULLS_TOO)
    digests = b"".join(map(_digest, coded.dictionary.to_numpy(zero_copy_only=False)))
    hashes: NDArray[np.uint64] = np.frombuffer(digests, "<u8").take(coded.indices.to_numpy())
    return hashes


def mix(*columns: NDArray[np.integer | np.bool_]) -> NDArray[np.uint64]:
    """One hash per row of several integer columns, in order, by SplitMix64's finaliser."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state ^= column.astype(np.uint64, copy=False)
        state += _GOLDEN
        state ^= state >> 30
        state *= _FIRST
        state ^= state >> 27
        state *= _SECOND
        state ^= state >> 31
    return state
