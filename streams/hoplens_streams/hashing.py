"""Hashes that never change, since ids and partitions depend on them."""

from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

KEY_HASH = "blake2b-splitmix-1"
"""Names these functions. It is stored with checkpoints."""

_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def hash_text(column: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """A 64-bit hash of each value as text. NULL counts as empty."""
    texts = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    coded = texts.cast(pa.string()).dictionary_encode("encode")
    distinct = coded.dictionary.view(pa.binary()).to_numpy(zero_copy_only=False)
    digests = b"".join([blake2b(text or b"", digest_size=8).digest() for text in distinct])
    hashes: NDArray[np.uint64] = np.frombuffer(digests, "<u8")[coded.indices.to_numpy()]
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
