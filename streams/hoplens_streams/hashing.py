"""Hashes that never change, since ids and partitions depend on them."""

import hashlib
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

KEY_HASH = "blake2b-splitmix-1"
"""Names these functions. It is stored with checkpoints."""


@lru_cache(maxsize=8192)
def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def hash_text(column: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """A 64-bit hash of each string. Each distinct string is hashed once; NULL counts as empty."""
    flat = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    encoded = flat.fill_null("").dictionary_encode()
    digests = map(_digest, encoded.dictionary.to_pylist())
    hashes: NDArray[np.uint64] = np.frombuffer(b"".join(digests), "<u8")[encoded.indices.to_numpy()]
    return hashes


def mix(*columns: NDArray[np.integer | np.bool_]) -> NDArray[np.uint64]:
    """One hash per row of several integer columns, in order, by SplitMix64's finaliser."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state = (state ^ column.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state
