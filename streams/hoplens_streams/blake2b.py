"""BLAKE2b (RFC 7693) with an 8-byte digest, of many texts. A call to hashlib costs several hashes."""

import threading
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.jit import entry, inlined, kernel

_BLOCK_BYTES: Final = 128
_MEMO_BITS: Final = 16
_MEMO_WORDS: Final = 6
"""A text of so many words is remembered. With its size and its digest it fills a line of the cache."""
_SCATTER: Final = np.uint64(0x9E3779B97F4A7C15)
_memos = threading.local()

_IV: Final = np.array(
    [
        *(0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1),
        *(0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179),
    ],
    np.uint64,
)
_PARAMETERS: Final = 0x01010008
"""A depth and a fan-out of 1, no key, and 8 bytes of output."""
_ORDERS = (
    "0123456789abcdef ea489fd61c02b753 b8c052fdae367194 7931dcbe265a40f8 905724afe1bc683d "
    "2c6a0b834d75fe19 c51fed4a0763928b db7ec13950f4862a 6fe9b308c2d714a5 a2847615fb9e3cd0"
)
_SIGMA: Final = np.array(
    [[int(digit, 16) for digit in order] for order in (_ORDERS.split() * 2)[:12]], np.uint8
)


@inlined
def _turned(word: Any, bits: Any) -> Any:
    return (word >> np.uint64(bits)) | (word << np.uint64(64 - bits))


@inlined
def _mixed(a: Any, b: Any, c: Any, d: Any, block: Any, turn: Any, at: Any) -> Any:
    a += b + block[_SIGMA[turn, at]]
    d = _turned(d ^ a, 32)
    c += d
    b = _turned(b ^ c, 24)
    a += b + block[_SIGMA[turn, at + 1]]
    d = _turned(d ^ a, 16)
    c += d
    return a, _turned(b ^ c, 63), c, d


@kernel
def _compress(h: Any, block: Any, bytes_so_far: int, is_last: bool) -> None:
    a0, a1, a2, a3, b0, b1, b2, b3 = h[0], h[1], h[2], h[3], h[4], h[5], h[6], h[7]
    c0, c1, c2, c3 = _IV[0], _IV[1], _IV[2], _IV[3]
    d0, d1, d2, d3 = _IV[4] ^ np.uint64(bytes_so_far), _IV[5], ~_IV[6] if is_last else _IV[6], _IV[7]
    for turn in range(12):
        a0, b0, c0, d0 = _mixed(a0, b0, c0, d0, block, turn, 0)
        a1, b1, c1, d1 = _mixed(a1, b1, c1, d1, block, turn, 2)
        a2, b2, c2, d2 = _mixed(a2, b2, c2, d2, block, turn, 4)
        a3, b3, c3, d3 = _mixed(a3, b3, c3, d3, block, turn, 6)
        a0, b1, c2, d3 = _mixed(a0, b1, c2, d3, block, turn, 8)
        a1, b2, c3, d0 = _mixed(a1, b2, c3, d0, block, turn, 10)
        a2, b3, c0, d1 = _mixed(a2, b3, c0, d1, block, turn, 12)
        a3, b0, c1, d2 = _mixed(a3, b0, c1, d2, block, turn, 14)
    h[0], h[1], h[2], h[3] = h[0] ^ a0 ^ c0, h[1] ^ a1 ^ c1, h[2] ^ a2 ^ c2, h[3] ^ a3 ^ c3
    h[4], h[5], h[6], h[7] = h[4] ^ b0 ^ d0, h[5] ^ b1 ^ d1, h[6] ^ b2 ^ d2, h[7] ^ b3 ^ d3


@inlined
def _word(data: Any, start: Any, end: Any) -> Any:
    """The eight bytes from `start` on, with zeros from `end` on."""
    word = np.uint64(0)
    for at in range(np.uint64(max(min(end - start, 8), 0))):
        word |= np.uint64(data[np.uint64(start) + at]) << (np.uint64(8) * at)
    return word


@kernel
def _digest(data: Any, start: Any, end: Any, h: Any, block: Any) -> Any:
    for at in range(len(h)):
        h[at] = _IV[at]
    h[0] ^= np.uint64(_PARAMETERS)
    for first in range(start, max(end, start + 1), _BLOCK_BYTES):
        for at in range(len(block)):
            block[at] = _word(data, first + 8 * at, end)
        _compress(h, block, min(first + _BLOCK_BYTES, end) - start, first + _BLOCK_BYTES >= end)
    return h[0]


@entry
def _digest_each(offsets: Any, data: Any, memo: Any, h: Any, block: Any, digests: Any) -> int:
    """A slot of `memo` holds a text's words, its size plus one, and its digest. The latest text wins it."""
    for row in range(len(digests)):
        start, end = np.int64(offsets[row]), np.int64(offsets[row + 1])
        words, size = (end - start + 7) >> 3, np.uint64(end - start + 1)
        if words > _MEMO_WORDS:
            digests[row] = _digest(data, start, end, h, block)
            continue
        scattered = size
        for at in range(words):
            block[at] = _word(data, start + 8 * at, end)
            scattered = (_turned(scattered, 29) ^ block[at]) * _SCATTER
        slot = scattered >> np.uint64(64 - _MEMO_BITS)
        known = memo[slot, _MEMO_WORDS] == size
        for at in range(words):
            known &= memo[slot, at] == block[at]
            memo[slot, at] = block[at]
        if not known:
            memo[slot, _MEMO_WORDS], memo[slot, _MEMO_WORDS + 1] = size, _digest(data, start, end, h, block)
        digests[row] = memo[slot, _MEMO_WORDS + 1]
    return 0


def digest_each(offsets: NDArray[np.int32], data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """The digest of the bytes between each two offsets."""
    if not hasattr(_memos, "arrays"):
        shapes = (1 << _MEMO_BITS, _MEMO_WORDS + 2), len(_IV), _BLOCK_BYTES // 8
        _memos.arrays = [np.zeros(shape, np.uint64) for shape in shapes]
    # Each kind of array would be compiled for apart.
    offsets.flags.writeable = data.flags.writeable = False
    digests = np.empty(len(offsets) - 1, np.uint64)
    _digest_each(offsets, data, *_memos.arrays, digests)
    return digests
