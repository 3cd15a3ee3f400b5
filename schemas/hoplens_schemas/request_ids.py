"""The hash under which an X-Request-Id is stored. A client chooses the id, so its text is never kept."""

_WORD = (1 << 64) - 1
SEEDS = (0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3)
MAX_ID_BYTES = 112
"""Of a longer id, so many bytes count."""


def request_id_hash(text: str) -> int:
    """What the packet collector gives for this value of the header."""
    raw, hashed = text.strip().encode()[:MAX_ID_BYTES], 0
    for at in range(0, len(raw), 8):
        product = (hashed ^ SEEDS[0]) * (int.from_bytes(raw[at : at + 8]) ^ SEEDS[1])
        hashed = (product ^ product >> 64) & _WORD
    return hashed
