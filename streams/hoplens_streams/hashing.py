"""Hashes that never change, since ids and partitions depend on them."""

import hashlib
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams import blake2b

KEY_HASH = "blake2b-splitmix-1"
"""Names these functions. It is stored with checkpoints."""

_FEW = 200
"""Up to this many distinct texts are hashed one by one."""
_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@lru_cache(maxsize=8192)
def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def hash_text(column: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """A 64-bit hash of each string. Each distinct string is hashed once; NULL counts as empty."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    encoded = (column.fill_null("") if column.null_count else column).dictionary_encode()
    hashes: NDArray[np.uint64] = _digests(encoded.dictionary).take(encoded.indices.to_numpy())
    return hashes


def _digests(texts: pa.Array) -> NDArray[np.uint64]:
    if len(texts) > _FEW and texts.type == pa.string():
        _, offsets, data = texts.buffers()
        ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
        if np.diff(ends).max() <= blake2b.BLOCK_BYTES:
            return blake2b.digest_each(ends, np.frombuffer(data, np.uint8))
    return np.frombuffer(b"".join(map(_digest, texts.to_pylist())), "<u8")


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
