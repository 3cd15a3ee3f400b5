"""BLAKE2b (RFC 7693) with an 8-byte digest, of many short texts. A call to hashlib costs several hashes."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from hoplens_schemas.jit import entry, inlined

BLOCK_BYTES: Final = 128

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


@entry
def _digest_each(offsets: Any, data: Any, block: Any, digests: Any) -> int:
    for row in range(len(digests)):
        size = offsets[row + 1] - offsets[row]
        for at in range(len(block)):
            block[at] = 0
        for at in range(min(size, BLOCK_BYTES)):
            block[at >> 3] |= np.uint64(data[offsets[row] + at]) << np.uint64(8 * (at & 7))
        first = _IV[0] ^ np.uint64(_PARAMETERS)
        a0, a1, a2, a3, b0, b1, b2, b3 = first, _IV[1], _IV[2], _IV[3], _IV[4], _IV[5], _IV[6], _IV[7]
        c0, c1, c2, c3 = _IV[0], _IV[1], _IV[2], _IV[3]
        d0, d1, d2, d3 = _IV[4] ^ np.uint64(size), _IV[5], ~_IV[6], _IV[7]
        for turn in range(12):
            a0, b0, c0, d0 = _mixed(a0, b0, c0, d0, block, turn, 0)
            a1, b1, c1, d1 = _mixed(a1, b1, c1, d1, block, turn, 2)
            a2, b2, c2, d2 = _mixed(a2, b2, c2, d2, block, turn, 4)
            a3, b3, c3, d3 = _mixed(a3, b3, c3, d3, block, turn, 6)
            a0, b1, c2, d3 = _mixed(a0, b1, c2, d3, block, turn, 8)
            a1, b2, c3, d0 = _mixed(a1, b2, c3, d0, block, turn, 10)
            a2, b3, c0, d1 = _mixed(a2, b3, c0, d1, block, turn, 12)
            a3, b0, c1, d2 = _mixed(a3, b0, c1, d2, block, turn, 14)
        digests[row] = first ^ a0 ^ c0
    return 0


def digest_each(offsets: NDArray[np.int32], data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """The digest of the bytes between each two offsets, which may be BLOCK_BYTES apart at most."""
    digests = np.empty(len(offsets) - 1, np.uint64)
    _digest_each(offsets.copy(), data.copy(), np.empty(BLOCK_BYTES // 8, np.uint64), digests)
    return digests
