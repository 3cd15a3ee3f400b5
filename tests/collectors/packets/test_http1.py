import json
import random

import pytest

from tests.support.packets import (
    CLIENT,
    LAST_CHUNK,
    RST,
    SERVER,
    SSE_HEAD,
    Connection,
    chat,
    chunk,
    collect,
    delta,
    event,
    exchanges,
    pick,
    post,
    total,
    whole,
)

DONE = event(b"[DONE]")
NDJSON_HEAD = SSE_HEAD.replace(b"text/event-stream", b"application/x-ndjson")
LATER = [(10**9 * 1_800_001_000, bytes(14))]


def line(**fields):
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def named(name, **fields):
    return b"event: " + name.encode() + b"\n" + event({"type": name, **fields})


# What comes before the first token, one token, what comes after the last, and the token counts in that.
FORMATS = {
    "vLLM completions": (
        b": keepalive\n\n",
        event({"choices": [{"text": "a", "logprobs": None}], "usage": None}),
        event(
            {
                "choices": [],
                "usage": {
                    "prompt_tokens": 9,
                    "total_tokens": 12,
                    "completion_tokens": 3,
                    "prompt_tokens_details": {"cached_tokens": 4},
                },
            }
        )
        + DONE,
        (9, 3),
    ),
    "vLLM reasoning": (
        event(
            {
                "choices": [{"delta": {"role": "assistant", "content": ""}}],
                "prompt_text": "hi",
                "prompt_token_ids": [1],
            }
        ),
        delta(reasoning_content="hm"),
        delta(content="") + DONE,
        (None, None),
    ),
    "tool calls": (
        delta(role="assistant", content=None, tool_calls=[]),
        delta(tool_calls=[{"function": {"name": "f"}}]),
        DONE,
        (None, None),
    ),
    "Triton OpenAI": (
        delta(role="assistant", content="", function_call=None),
        delta(content="\n", role=None),
        DONE,
        (None, None),
    ),
    "Triton generate": (
        event({"model_name": "m", "text_output": ""}),
        event({"model_name": "m", "text_output": '"'}),
        b"",
        (None, None),
    ),
    "SGLang generate": (
        b"",
        event({"text": "a", "output_ids": [5], "meta_info": {"prompt_tokens": 7, "completion_tokens": 3}}),
        DONE,
        (7, 3),
    ),
    "llama.cpp progress": (
        event({"choices": [{"delta": {"content": None}}], "prompt_progress": {"total": 9}}),
        delta(content=' \\"content\\":'),
        DONE,
        (None, None),
    ),
    "Responses API": (
        named("response.created", response={"text": {"format": {}}}),
        named("response.output_text.delta", delta="a"),
        named("response.output_text.done", text="aaa")
        + named("response.completed", usage={"input_tokens": 5, "output_tokens": 3}),
        (5, 3),
    ),
    "TGI": (b":\n\n", b'data:{"token":{"id":1,"text":"a"},"generated_text":null}\n\n', b"", (None, None)),
    "bare text with CRLF": (
        b"event: ping\r\ndata: 12:00\r\n\r\n",
        b"data: one\r\ndata: two\r\n\r\n",
        b"data: [DONE]\r\n\r\n",
        (None, None),
    ),
    "Ollama": (
        line(response="", done=False),
        line(response="a", done=False),
        line(response="", done=True, prompt_eval_count=6, eval_count=3),
        (6, 3),
    ),
}


def streamed(name, mss=1400):
    before, token, after, _ = FORMATS[name]
    c = Connection().open().ask(0, post(), mss).say(2, NDJSON_HEAD if name == "Ollama" else SSE_HEAD, mss)
    for ms, data in ((5, before), (300, token), (320, token), (360, token), (380, after)):
        if data:
            c.say(ms, chunk(data), mss)
    return c.say(381, LAST_CHUNK, mss)


def test_stream_has_its_whole_row():
    (row,) = exchanges(
        chat(
            Connection().open(),
            path="/v1/chat/completions?key=secret",
            headers="User-Agent: OpenAI/Python 3.1\r\n",
        )
    )
    expected = {
        "protocol": "http1",
        "kind": "stream",
        "ending": "complete",
        "method": "POST",
        "route": "/v1/chat/completions",
        "user_agent": "OpenAI",
        "status": 200,
        "seq": 1001,
        "start": 0,
        "request_end": 0,
        "first_byte": 2,
        "first_content": 300,
        "last_content": 380,
        "end": 380.2,
        "chunks": 5,
        "inter_chunk_mean_ms": 20,
        "inter_chunk_stddev_ms": 0,
        "inter_chunk_max_ms": 20,
        "prompt_tokens": 12,
        "output_tokens": 5,
        "tpot_ms": 20,
        "inferred": False,
        "disturbed": False,
    }
    assert {name: row[name] for name in expected} == expected
    (connection,) = collect(chat(Connection().open()))["connections"]
    assert pick(exchanges(chat(Connection().open()))[0], "request_bytes", "response_bytes") == pick(
        connection, "client_bytes", "server_bytes"
    )


@pytest.mark.parametrize("name", FORMATS)
def test_only_events_with_output_are_chunks(name):
    (row,) = exchanges(streamed(name))
    assert pick(row, "kind", "first_content", "last_content", "chunks") == ("stream", 300, 360, 3)
    assert pick(row, "prompt_tokens", "output_tokens") == FORMATS[name][3]
    assert pick(row, "inter_chunk_mean_ms", "inter_chunk_stddev_ms", "inter_chunk_max_ms") == (30, 10, 40)


@pytest.mark.parametrize("name", FORMATS)
def test_segment_boundaries_do_not_matter(name):
    names = (
        "kind",
        "ending",
        "chunks",
        "prompt_tokens",
        "output_tokens",
        "request_bytes",
        "response_bytes",
        "route",
        "content_offset",
    )
    expected = [pick(row, *names) for row in exchanges(streamed(name))]
    for mss in (17, *random.Random(name).sample(range(18, 90), 6)):
        assert [pick(row, *names) for row in exchanges(streamed(name, mss))] == expected


def test_request_written_a_byte_at_a_time_on_a_known_connection_is_read():
    c = chat(Connection().open()).ask(1000, post("/v1/embeddings"), mss=1).say(1100, whole(), mss=1)
    assert pick(exchanges(c)[1], "route", "status", "request_bytes", "response_bytes") == (
        "/v1/embeddings",
        200,
        len(post("/v1/embeddings")),
        len(whole()),
    )


def test_unary_answer_has_a_wait_and_token_counts_but_no_gaps():
    body = json.dumps({"text": "x" * 40_000, "usage": {"prompt_tokens": 4, "completion_tokens": 9}}).encode()
    (row,) = exchanges(Connection().open().ask(0, post()).say(700, whole(body)))
    names = ("kind", "first_content", "chunks", "inter_chunk_mean_ms", "tpot_ms", "output_tokens")
    assert pick(row, *names) == ("unary", 700, 1, None, None, 9)


def test_pipelined_and_bodiless_answers_keep_their_order():
    asks = b"HEAD /a HTTP/1.1\r\n\r\nGET /chat HTTP/1.1\r\n\r\n"
    asks += b"GET /health HTTP/1.1\r\n\r\nGET /embed HTTP/1.0\r\n\r\n"
    c = Connection().open().ask(0, asks).say(10, b"HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\n")
    c.say(20, b"HTTP/1.1 304 Not Modified\r\n\r\n").say(30, whole()).say(
        40, b"HTTP/1.0 500 Oops\r\n\r\nuntil the end"
    ).close(60, SERVER)
    assert [pick(row, "route", "status", "kind", "first_content", "ending") for row in exchanges(c)] == [
        ("/*", 200, "probe", 10, "complete"),
        ("/chat", 304, "unary", 20, "complete"),
        ("/health", 200, "probe", 30, "complete"),
        ("/embed", 500, "unary", 40, "complete"),
    ]


def test_continue_is_not_the_answer_and_the_upload_ends_with_its_last_byte():
    c = (
        Connection()
        .open()
        .ask(0, b"POST /x HTTP/1.1\r\nExpect: 100-continue\r\ntransfer-encoding: Chunked\r\n\r\n")
    )
    c.say(1, b"HTTP/1.1 100 Continue\r\n\r\n").ask(20, chunk(bytes(5000))).ask(60, LAST_CHUNK).say(
        200, whole()
    )
    assert [pick(row, "request_end", "first_byte", "status") for row in exchanges(c)] == [(60, 200, 200)]


def test_plain_chunks_at_a_steady_pace_are_a_stream():
    c = Connection().open().ask(0, post()).say(2, SSE_HEAD.replace(b"text/event-stream", b"text/plain"))
    for number in range(40):
        c.say(300 + number * 20, chunk(b"word "))
    (row,) = exchanges(c.say(1081, LAST_CHUNK))
    assert pick(row, "kind", "first_content", "chunks", "inferred") == ("stream", 300, 40, True)


def begun():
    return Connection().open().ask(0, post()).say(2, SSE_HEAD).say(300, chunk(delta(content="a")))


@pytest.mark.parametrize(
    ("frames", "ending", "first_content"),
    [
        (begun().say(320, chunk(DONE)).packet(331, CLIENT, flags=RST), "complete", 300),
        (begun().packet(331, CLIENT, flags=RST), "client_left", 300),
        (begun().close(400), "client_left", 300),
        (begun().close(400, SERVER), "server_closed", 300),
        (begun().frames + LATER, "stalled", 300),
        (begun(), "capture_end", 300),
        (Connection().open().ask(0, post()).frames + LATER, "unanswered", None),
        (Connection().open().ask(0, post()).say(2, SSE_HEAD).frames + LATER, "unanswered", None),
        (Connection().open().ask(0, post()).say(2, SSE_HEAD).close(30_000), "client_left", None),
    ],
)
def test_how_a_request_ended(frames, ending, first_content):
    assert [pick(row, "ending", "first_content") for row in exchanges(frames)] == [(ending, first_content)]


def test_pause_shorter_than_the_stall_limit_is_a_gap():
    (row,) = exchanges(begun().say(20_300, chunk(delta(content="b") + DONE) + LAST_CHUNK))
    assert pick(row, "ending", "inter_chunk_max_ms") == ("complete", 20_000)


@pytest.mark.parametrize("snaplen", [54, 96, 128, 170])
def test_short_snap_length_falls_back_to_sizes_and_times(snaplen):
    rows = exchanges(chat(chat(Connection().open(), tokens=9), 1000, tokens=9), snaplen=snaplen)
    assert [pick(row, "kind", "start", "inferred") for row in rows] == [
        ("stream", 0, True),
        ("stream", 1000, True),
    ]
    assert [row["first_content"] for row in rows] == pytest.approx([300, 1300], abs=0.2)
    assert rows[0]["status"] == (200 if snaplen > 54 else None)


def test_garbage_costs_one_request_and_is_counted():
    c = begun().say(320, b"not a chunk size\r\n")
    rows = collect(chat(c, 1000))
    assert total(rows["captures"], "desyncs") == 1
    assert [pick(row, "chunks", "inferred") for row in rows["exchanges"]][1:] == [(5, False)]


@pytest.mark.parametrize(
    ("prefix", "headers", "address"),
    [
        (b"", "X-Forwarded-For: 1.2.3.4, 203.0.113.9\r\n", "203.0.113.9"),
        (b"", "x-forwarded-for: [2001:db8::7]:443\r\n", "2001:db8::7"),
        (b"", "X-Forwarded-For: ::1\r\n", "::1"),
        (b"", "X-Forwarded-For: unknown\r\n", None),
        (b"PROXY TCP4 198.51.100.2 10.0.2.5 5 8000\r\n", "", "198.51.100.2"),
        (b"PROXY TCP6 2001:db8:0:1:2:3:4:5 fd00::1 5 8000\r\n", "", "2001:db8:0:1:2:3:4:5"),
        (b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c" + bytes([198, 51, 100, 3]) + bytes(8), "", "198.51.100.3"),
    ],
)
def test_forwarded_client_is_read(prefix, headers, address):
    c = Connection().open()
    if prefix:
        c.ask(-5, prefix)
    assert [pick(row, "forwarded_for", "first_content") for row in exchanges(chat(c, headers=headers))] == [
        (address, 300)
    ]


def test_websocket_messages_have_sizes_and_times_and_pings_do_not_count():
    c = Connection().open().ask(0, b"GET /ws HTTP/1.1\r\nUpgrade: websocket\r\n\r\n")
    c.say(1, b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n").ask(
        100, b"\x81\xfe\x01\x00" + bytes(260)
    )
    c.say(150, b"\x89\0").ask(161, b"\x8a\x80abcd")
    for number in range(10):
        c.say(400 + number * 20, b"\x81\x30" + bytes(48))
    names = ("protocol", "kind", "start", "first_content", "chunks", "request_bytes", "response_bytes")
    assert pick(exchanges(c)[1], *names) == ("websocket", "stream", 100, 400, 10, 264, 500)
