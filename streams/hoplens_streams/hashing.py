"""Hashes that never change, since ids and partitions depend on them."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams import blake2b

KEY_HASH = "blake2b-splitmix-1"
"""Names these functions. It is stored with checkpoints."""

_TEXT = pa.string()
_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def hash_text(column: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """A 64-bit hash of each value as text. NULL counts as empty."""
    if not len(column):
        return np.zeros(0, np.uint64)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    texts = column if column.type == _TEXT else column.cast(_TEXT)
    texts = texts.fill_null("") if texts.null_count else texts
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    return blake2b.digest_each(ends, np.frombuffer(data or b"", np.uint8))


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
