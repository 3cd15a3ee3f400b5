"""Skips the reading of an event that differs from the one before only in its token.

That is most of a stream. Reading looks only at colons, line feeds and the bytes next to them. So if an event
was one chunk and left the scan as it found it, the same holds for any with that text around another token.
"""

from hoplens_collectors.packets.app.events import marks_from, scan_text
from hoplens_collectors.packets.app.pattern import note_chunk
from hoplens_collectors.packets.app.reading import COLON, QUOTE
from hoplens_collectors.packets.jit.octets import (
    RUN_BYTES,
    Bytes,
    be64,
    bytes_of,
    exactly,
    find,
    fold,
    part,
    u8,
)
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_schemas.jit import inlined, kernel

_BLOCK_BYTES = 16
# Some formats put a number or a time into each event.
_MOST_MISSES = 8


@kernel
def read_events(engine: Engine, exchange: Exchange, data: Bytes) -> None:
    template, chunks = exchange.template, exchange.chunks
    if chunks == 0 or template.misses >= _MOST_MISSES or not _is_streaming(exchange):
        template.suffix = 0
        scan_text(engine, exchange, data)
    elif _fits(exchange, data) and template.hash == _hash_around_token(engine, exchange, data):
        template.misses = 0
        note_chunk(exchange, engine.stamp, exchange.response_bytes)
    else:
        before = _hash(engine, bytes_of(exchange.scan), 0)
        template.misses, template.prefix, template.suffix = template.misses + 1, 0, 0
        scan_text(engine, exchange, data)
        if exchange.chunks == chunks + 1 and _hash(engine, bytes_of(exchange.scan), 0) == before:
            _learn(engine, exchange, data)


@kernel
def _is_streaming(exchange: Exchange) -> bool:
    return not (exchange.error_in_body or exchange.terminated)


@kernel
def _learn(engine: Engine, exchange: Exchange, data: Bytes) -> None:
    """The scan has left the place of the event's last token in `prefix`."""
    template = exchange.template
    token_end = template.prefix + find(part(data, template.prefix, data.size), QUOTE)
    template.suffix = data.size - token_end
    if _is_streaming(exchange) and _fits(exchange, data) and u8(data, token_end + 1) != COLON:
        template.hash = _hash_around_token(engine, exchange, data)
    else:
        template.suffix = 0


@inlined
def _fits(exchange: Exchange, data: Bytes) -> bool:
    """Whether what stands between prefix and suffix is a short token with no colon or line feed."""
    template = exchange.template
    size = data.size - template.prefix - template.suffix
    if min(template.prefix, template.suffix) < _BLOCK_BYTES or not 0 < size <= RUN_BYTES:
        return False
    return u8(data, template.prefix) != QUOTE and marks_from(data, template.prefix) & (1 << size) - 1 == 0


@inlined
def _hash_around_token(engine: Engine, exchange: Exchange, data: Bytes) -> int:
    template = exchange.template
    hash = _hash(engine, bytes_of(exchange.scan), exchange.framing)
    hash = _hash(engine, part(data, 0, template.prefix), hash)
    return _hash(engine, part(data, data.size - template.suffix, data.size), hash)


@inlined
def _hash(engine: Engine, text: Bytes, hash: int) -> int:
    """Of at least one block. It is keyed, so that no sender can make two texts collide."""
    for at in range(0, text.size, _BLOCK_BYTES):
        block = exactly(text, min(at, text.size - _BLOCK_BYTES), _BLOCK_BYTES)
        hash = fold(be64(block, 0) ^ engine.key[0], be64(block, 8) ^ engine.key[1] ^ hash)
    return hash
