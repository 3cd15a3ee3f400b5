"""An event that comes whole may be matched against the one before. One that is split is always read."""

import random

import pytest

from hoplens_collectors.packets.jit.structs import offset_of
from hoplens_collectors.packets.state.exchange import Exchange
from hoplens_collectors.packets.state.flow import Flow, Side
from hoplens_schemas.structs import LINE_BYTES
from tests.support.packets import LAST_CHUNK, SERVER, SSE_HEAD, Connection, chunk, exchanges, pick, post

EVENT = b'data: {"id":"chatcmpl-1","choices":[{"delta":{"content":"%s"},"finish_reason":%s}],"usage":%s}\n\n'
ERROR = b'data: {"error":{"message":"out of memory","code":503}}\n\n'
TOKENS = (b"", b" ", b":", b"\n", b'\\"', b"\\", b'","error":"x', b'x"', b'":', b"long" * 20, b"[DONE]")


def token(text=b"word", reason=b"null", usage=b"null"):
    return EVENT % (text, reason, usage)


def odd_event(rng):
    text = bytearray(token())
    text[rng.randrange(len(text))] = rng.choice(b'":\nx ')
    counts = b'{"completion_tokens":%d}' % rng.randrange(1, 4)
    odd = [token(rng.choice(TOKENS)), token(usage=counts), token(reason=b'"ab"'), token() * 2, bytes(text)]
    return rng.choice([*odd, ERROR, b"data: [DONE]\n\n", token()[:40]])


def answer(payloads, *, whole):
    connection = Connection().open().ask(0, post()).say(2, SSE_HEAD)
    for number, payload in enumerate(payloads):
        for piece in [chunk(payload)] if whole else [chunk(payload[:30]), chunk(payload[30:] or b" ")]:
            connection.packet(100 + 20 * number, SERVER, piece)
    (row,) = exchanges(connection.say(100 + 20 * len(payloads), LAST_CHUNK))
    return row


def test_repeated_events_are_counted_and_an_error_after_them_is_seen():
    row = answer([*(token(b"x" * size) for size in range(1, 11)), token(b""), token(), ERROR], whole=True)
    assert pick(row, "chunks", "last_content", "error_in_body", "error_status") == (11, 320, True, 503)


@pytest.mark.parametrize("seed", range(40))
def test_whole_events_give_what_split_ones_do(seed):
    rng, payloads = random.Random(seed), []
    for _ in range(6):
        payloads += [token(rng.choice((b"a", b"word", b" of"))) for _ in range(rng.randrange(5))]
        payloads += [odd_event(rng).ljust(31)] * rng.randrange(1, 5)
    names = ("chunks", "first_content", "last_content", "inter_chunk_max_ms", "output_tokens", "ending")
    names += ("error_in_body", "error_status", "end_marked")
    assert pick(answer(payloads, whole=True), *names) == pick(answer(payloads, whole=False), *names)


def test_what_each_packet_needs_begins_on_the_cache_lines_that_are_prefetched():
    assert offset_of(Flow, "tls") + 8 == offset_of(Side, "held") == offset_of(Exchange, "start") == LINE_BYTES
    starts = [(Flow, "sides"), (Side, "reader"), (Exchange, "ending"), (Exchange, "log"), (Exchange, "scan")]
    assert [name for struct, name in starts if offset_of(struct, name) % LINE_BYTES] == []
