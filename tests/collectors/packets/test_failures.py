"""What one tap can say of a request that fails or hangs."""

import json
import struct

import pytest

from hoplens_schemas.site import load_site
from tests.collectors.packets.test_http1 import DONE, NDJSON_HEAD, line, named
from tests.collectors.packets.test_http2 import GRPC, INFER, Talk
from tests.collectors.packets.test_tls import Secure, record
from tests.support.corpus import RECORDINGS, run_stages
from tests.support.packets import (
    ACK,
    CLIENT,
    LAST_CHUNK,
    RST,
    SERVER,
    SSE_HEAD,
    SYN,
    Connection,
    chat,
    chunk,
    collect,
    delta,
    event,
    exchanges,
    in_order,
    pick,
    post,
    whole,
)
from tests.support.rows import at

TOKEN = delta(content="a")
TEXT_DELTA = named("content_block_delta", delta={"type": "text_delta", "text": "a"})


def until(ms):
    return [(at(ms), bytes(14))]


def syns(*times):
    c = Connection()
    for ms in times:
        c.packet(ms, CLIENT, flags=SYN, seq=1000)
    return c


def test_reset_to_a_syn_is_one_refused_request():
    c = syns(0, 500).packet(1, SERVER, flags=RST | ACK, seq=0).packet(501, SERVER, flags=RST | ACK, seq=0)
    names = ("ending", "protocol", "start", "time", "seq", "request_bytes", "status")
    assert [pick(row, *names) for row in exchanges(c, until(20_000))] == [
        ("refused", "tcp", 0, 1, 1001, 0, None)
    ]
    assert exchanges(c, site=load_site(servers=["10.9.9.9"])) == []


@pytest.mark.parametrize("times", [(0,), (0, 1000, 3000, 7000, 15_000)])
def test_syn_without_an_answer_is_one_unreachable_request(times):
    rows = exchanges(syns(*times), until(4500), until(9000), until(200_000))
    assert [pick(row, "ending", "start", "time") for row in rows] == [("unreachable", 0, 4000)]


def hello():
    return Connection().open(0).ask(20, record(22, b"\1" + bytes(300)))


def test_tls_hello_that_is_never_answered_or_is_reset_is_a_request_too():
    assert [pick(row, "ending", "time") for row in exchanges(hello(), until(4500))] == [("unreachable", 4000)]
    assert [row["ending"] for row in exchanges(hello().packet(30, SERVER, flags=RST))] == ["refused"]
    assert [row["ending"] for row in exchanges(hello().close(30, SERVER))] == ["refused"]


@pytest.mark.parametrize(
    "frames",
    [
        syns(0, 1000).packet(1001, SERVER, flags=SYN | ACK).frames + until(5000) + until(9000),
        syns(0).packet(1, CLIENT).frames + until(4000) + until(8000),
        Connection().open().packet(0, SERVER, flags=RST).frames,
        syns(0).frames + until(2000),
        hello().close(40).frames + until(4500),
    ],
    ids=["answered late", "one direction", "reset once open", "the capture ends", "the client leaves"],
)
def test_other_connections_without_a_request_give_none(frames):
    assert exchanges(frames) == []


STREAMS = {
    "OpenAI's error": (
        [TOKEN, event({"error": {"message": "x", "code": 504}}), DONE],
        ("complete", True, 504),
    ),
    "a code in quotes": ([event({"error": {"code": "429"}})], ("complete", True, 429)),
    "a bad request": (
        [event({"error": {"type": "invalid_request_error", "code": None}})],
        ("complete", True, 400),
    ),
    "Triton's error": ([event({"error": "out of memory"})], ("complete", True, None)),
    "an event named error": ([TOKEN, b"event: error\r\ndata: gone\r\n\r\n"], ("complete", True, None)),
    "Anthropic's error": (
        [named("message_start"), named("error", error={"type": "rate_limit_error"})],
        ("complete", True, 429),
    ),
    "a failed response": ([named("response.created"), named("response.failed")], ("complete", True, None)),
    "an abort": ([TOKEN, event({"choices": [{"finish_reason": "abort"}]}), DONE], ("complete", True, None)),
    "empty errors": (
        [event({"text": "a", "error": value}) for value in (None, "", {}, False)],
        ("complete", False, None),
    ),
    "an error in the text": ([delta(content='{"error": {"code": 500}}'), DONE], ("complete", False, None)),
    "a tool's error": (
        [
            named("response.created"),
            named("x", item={"error": "no"}),
            named("response.output_text.delta", delta="a"),
            named("response.completed", response={"output": [{"error": "no"}]}),
        ],
        ("complete", False, None),
    ),
    "a finish reason alone": (
        [TOKEN, event({"choices": [{"finish_reason": "stop"}]})],
        ("complete", False, None),
    ),
    "no closing event": ([TOKEN, TOKEN], ("truncated", False, None)),
    "no message_stop": ([named("message_start"), TEXT_DELTA], ("truncated", False, None)),
    "a message_stop": (
        [named("message_start"), TEXT_DELTA, named("message_stop")],
        ("complete", False, None),
    ),
    "no events": ([], ("truncated", None, None)),
    "Ollama's error": ([line(response="a", done=False), line(error="gone")], ("complete", True, None)),
    "Ollama, not done": ([line(response="a", done=False)], ("truncated", False, None)),
}


@pytest.mark.parametrize("mss", [1400, 19])
@pytest.mark.parametrize("name", STREAMS)
def test_stream_that_began_with_a_200_shows_how_it_ended(name, mss):
    events, expected = STREAMS[name]
    c = Connection().open().ask(0, post()).say(2, NDJSON_HEAD if "Ollama" in name else SSE_HEAD)
    for number, data in enumerate(events):
        c.say(100 + number * 20, chunk(data), mss)
    (row,) = exchanges(c.say(300, LAST_CHUNK))
    assert pick(row, "ending", "error_in_body", "error_status") == expected


@pytest.mark.parametrize(
    ("answer", "status", "failed"),
    [
        ({"error": {"code": 503}}, "200 OK", True),
        ({"content": [{"input": {"error": "a tool's argument"}}]}, "200 OK", False),
        ({"error": None, "output": [{"type": "error", "error": "x"}]}, "200 OK", False),
        ({"error": {"code": 503}}, "503 No", False),
    ],
)
def test_whole_answer_is_an_error_if_its_outermost_object_has_one(answer, status, failed):
    c = Connection().open().ask(0, post()).say(9, whole(json.dumps(answer).encode(), status))
    assert exchanges(c)[0]["error_in_body"] is failed


@pytest.mark.parametrize(
    ("message", "trailer", "expected"),
    [
        (b"\x12\0", "0", (False, None, 1)),
        (b"\x12\0", "8", (True, 429, 1)),
        (b"\x0a\x04gone", "0", (True, None, 1)),
    ],
)
def test_grpc_fails_by_its_trailers_or_by_tritons_error_message(message, trailer, expected):
    talk = Talk().request(0, 1, INFER, GRPC).do(9, SERVER, "send_headers", 1, [(":status", "200"), *GRPC])
    talk.do(50, SERVER, "send_data", 1, struct.pack(">BI", 0, len(message)) + message)
    talk.do(51, SERVER, "send_headers", 1, [("grpc-status", trailer)], end_stream=True)
    assert pick(exchanges(talk)[0], "error_in_body", "error_status", "chunks") == expected


def socket(*messages):
    c = Connection().open().ask(0, b"GET /v1/realtime HTTP/1.1\r\nUpgrade: websocket\r\n\r\n")
    c.say(1, b"HTTP/1.1 101 Switching Protocols\r\n\r\n").ask(100, b"\x81\x82" + bytes(6))
    for number, message in enumerate(messages):
        data = message if isinstance(message, bytes) else json.dumps(message).encode()
        c.say(200 + number * 100, data if data is message else bytes([0x81, len(data)]) + data, mss=20)
    return c


CREATED, DELTA = {"type": "response.created"}, {"type": "response.output_text.delta", "delta": "a"}


@pytest.mark.parametrize(
    ("talk", "expected"),
    [
        (
            socket({"type": "session.updated"}, CREATED, DELTA, {"type": "response.done"}),
            ("complete", False, 400),
        ),
        (socket(CREATED, {"type": "error", "error": {"type": "server_error"}}), ("complete", True, None)),
        (socket(CREATED, DELTA, b"\x88\x02\x03\xf3").close(500, SERVER), ("server_closed", True, 300)),
        (socket(CREATED, DELTA).close(500), ("client_left", False, 300)),
    ],
)
def test_websocket_response_is_read_as_events(talk, expected):
    upgrade, row = exchanges(talk)
    assert (upgrade["kind"], row["inferred"]) == ("probe", False)
    assert pick(row, "ending", "error_in_body", "first_content") == expected


def progress(*parts, last=13_000):
    rows = collect(*parts, *map(until, range(0, last, 1000)))["request_progress"]
    times = ("time", "first_content", "last_content")
    return [tuple(row[name] and round((row[name] - at(0)) / 1e6) for name in times) for row in rows]


@pytest.mark.parametrize(
    "talk",
    [
        Connection().open().ask(0, post()),
        Connection().open().ask(0, post()).say(2, SSE_HEAD).say(3000, chunk(b": ping\n\n")),
        Secure("1.2").up(0, 600),
        Secure("1.2").up(0, 600).down(2, 160).down(3000, 20),
        Secure("1.2").up(0, 600).down(2, 160).down(90, 264),
    ],
    ids=["silence", "keep-alives", "silence under TLS", "keep-alives under TLS", "a role under TLS"],
)
def test_request_without_output_is_reported_every_five_seconds(talk):
    assert progress(talk) == [(pytest.approx(ms, abs=130), None, None) for ms in (5000, 10_000)]


def test_stream_is_reported_at_first_content_and_when_it_stalls():
    plain = Connection().open().ask(0, post()).say(2, SSE_HEAD)
    for number in range(30):
        plain.say(300 + number * 20, chunk(TOKEN))
    for talk in (plain, Secure("1.2").request().down(2, 160).tokens(300, 30)):
        begun, stalled = progress(talk, last=8000)
        assert begun[1] == 300 < begun[0] <= 700
        assert stalled == (6000, 300, 880)


def test_no_progress_is_reported_for_what_has_ended_or_cannot_be_seen():
    assert progress(Connection().open().ask(0, post()).say(4000, whole())) == []
    from_client = [frame for frame in in_order(chat(Connection().open())) if frame[1][28] == 1]
    assert progress(from_client) == []
    assert [row["ending"] for row in exchanges(from_client, until(700_000))] == ["lost"]


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "anthropic-cached-tokens": {"ttft_ms": 600, "prompt_tokens": 9033, "output_tokens": 5},
        "blank-keepalive-unary": {"kind": "unary", "wait_ms": 100_000},
        "gzip-held-stream": {"kind": "stream", "ttft_ms": 3735},
        "responses-websocket": {"kind": "stream", "ttft_ms": 1500, "outcome": "ok"},
        "stream-error-in-200": {"outcome": "server_error", "failed": True, "ttft_ms": None},
    }.items(),
)
def test_answers_rebuilt_from_other_projects_bug_reports(name, expected):
    rows = run_stages({"edge": RECORDINGS / "answers" / f"{name}.pcap.gz"}, load_site())["requests"]
    (row,) = (row for row in rows if row["kind"] != "probe")
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=3)
