"""Clear-text HTTP/2 and gRPC. The h2 library writes the frames."""

import random
import struct

import h2.config
import h2.connection
import pytest

from hoplens_collectors.packets.files import read_capture
from tests.support import needs
from tests.support.packets import (
    CLIENT,
    SERVER,
    Connection,
    collect_blocks,
    delta,
    event,
    exchanges,
    in_order,
    pick,
)
from tests.support.rows import at

SSE = [(":status", "200"), ("content-type", "text/event-stream")]
GRPC = [("content-type", "application/grpc+proto")]
INFER = "/inference.GRPCInferenceService/ModelStreamInfer"


class Talk(Connection):
    def __init__(self, mss=1400, upgrade=False, **options):
        super().__init__(**options)
        self.mss = mss
        self.ends = [
            h2.connection.H2Connection(h2.config.H2Configuration(side == CLIENT)) for side in (CLIENT, SERVER)
        ]
        self.open()
        if not upgrade:
            self.do(-10, CLIENT, "initiate_connection").do(-9, SERVER, "initiate_connection")

    def do(self, ms, side, method, *arguments, **options):
        getattr(self.ends[side], method)(*arguments, **options)
        data = self.ends[side].data_to_send()
        self.ends[1 - side].receive_data(data)
        return self.send(ms, side, data, self.mss)

    def request(self, ms, stream, path, headers=(), body=b"{}", end=True):
        pseudo = [(":method", "POST"), (":scheme", "http"), (":authority", "llm"), (":path", path)]
        self.do(ms, CLIENT, "send_headers", stream, [*pseudo, *headers], priority_weight=9)
        return self.do(ms + 1, CLIENT, "send_data", stream, body, end_stream=end)


def message(size):
    return struct.pack(">BI", 0, size) + bytes(size)


def interleaved(mss=1400):
    talk, streams = Talk(mss), (1, 3, 5)
    for stream in streams:
        headers = [("user-agent", "python-httpx/0.29"), ("authorization", "Bearer " + "t" * 3000)]
        talk.request(
            stream * 10, stream, "/v1/chat/completions?k=1" if stream < 5 else "/v1/completions", headers
        )
    for stream in streams:
        talk.do(60 + stream, SERVER, "send_headers", stream, SSE)
    for number in range(4):
        for stream in reversed(streams):
            talk.do(
                300 + number * 20 - stream * 2,
                SERVER,
                "send_data",
                stream,
                delta(content="a"),
                pad_length=stream,
            )
    talk.do(400, SERVER, "send_data", 1, event(b"[DONE]"), end_stream=True)
    return talk.do(411, CLIENT, "reset_stream", 3).do(412, SERVER, "reset_stream", 5)


def test_streams_on_one_connection_are_split():
    names = (
        "protocol",
        "route",
        "user_agent",
        "status",
        "start",
        "request_end",
        "first_content",
        "chunks",
        "ending",
    )
    assert [pick(row, *names) for row in exchanges(interleaved())] == [
        ("http2", "/v1/chat/completions", "python-httpx", 200, 10, 11, 298, 4, "complete"),
        ("http2", "/v1/chat/completions", "python-httpx", 200, 30, 31, 294, 4, "client_left"),
        ("http2", "/v1/completions", "python-httpx", 200, 50, 51, 290, 4, "server_closed"),
    ]


def test_server_that_greets_before_the_client_is_still_http2():
    talk = Talk(upgrade=True)
    talk.say(-10, bytes.fromhex("000006040000000000000300000064")).do(-9, CLIENT, "initiate_connection")
    talk.request(0, 1, "/embed").do(50, SERVER, "send_headers", 1, [(":status", "204")], end_stream=True)
    assert [pick(row, "protocol", "route", "status") for row in exchanges(talk)] == [("http2", "/embed", 204)]


def test_segment_boundaries_do_not_matter():
    names = ("route", "user_agent", "status", "seq", "chunks", "ending", "request_bytes", "response_bytes")
    expected = [pick(row, *names) for row in exchanges(interleaved())]
    for mss in random.Random(1).sample(range(8, 60), 8):
        assert [pick(row, *names) for row in exchanges(interleaved(mss))] == expected


def test_header_table_stays_in_step_over_many_requests():
    talk, rng, paths = Talk(), random.Random(2), []
    for number in range(300):
        paths.append("".join(rng.choices(["/v1", "/chat", "/embed"], k=rng.randint(1, 3))))
        talk.request(number * 20, 2 * number + 1, paths[-1], [("x-request-id", str(rng.random()))])
        talk.do(
            number * 20 + 5,
            SERVER,
            "send_headers",
            2 * number + 1,
            [(":status", str(200 + number % 9))],
            end_stream=True,
        )
    assert [pick(row, "route", "status") for row in exchanges(talk)] == [
        (p, 200 + n % 9) for n, p in enumerate(paths)
    ]


def test_connection_joined_mid_stream_has_timing_and_no_invented_route():
    talk = Talk()
    for number, stream in enumerate((1, 3)):
        talk.request(number * 1000, stream, "/v1/chat").do(
            number * 1000 + 5, SERVER, "send_headers", stream, SSE
        )
        talk.do(number * 1000 + 300, SERVER, "send_data", stream, delta(content="a"), end_stream=True)
    rows = exchanges([frame for frame in in_order(talk) if frame[0] >= at(1000)])
    assert [pick(row, "kind", "first_content", "route") for row in rows] == [("stream", 1300, None)]


@pytest.mark.parametrize(("messages", "kind"), [(1, "unary"), (4, "stream")])
def test_grpc_messages_are_chunks(messages, kind):
    talk = Talk().request(0, 1, "/inference.GRPCInferenceService/ModelStreamInfer", GRPC, message(50))
    talk.do(3, SERVER, "send_headers", 1, [(":status", "200"), *GRPC])
    for number in range(messages):
        talk.do(200 + number * 10, SERVER, "send_data", 1, message(30)[:20]).do(
            201 + number * 10, SERVER, "send_data", 1, message(30)[20:]
        )
    talk.do(300, SERVER, "send_headers", 1, [("grpc-status", "14")], end_stream=True)
    names = ("protocol", "route", "kind", "first_content", "chunks", "grpc_status")
    assert [pick(row, *names) for row in exchanges(talk)] == [
        ("grpc", "/inference.GRPCInferenceService/ModelStreamInfer", kind, 201, messages, 14)
    ]


def test_grpc_stream_that_is_reused_gives_a_request_for_each_turn():
    talk = Talk().request(0, 1, INFER, GRPC, message(50), end=False)
    talk.do(3, SERVER, "send_headers", 1, [(":status", "200"), *GRPC])
    for ms in (200, 210, 220):
        talk.do(ms, SERVER, "send_data", 1, message(30))
    talk.do(1000, CLIENT, "send_data", 1, message(50))
    for ms in (1100, 1110):
        talk.do(ms, SERVER, "send_data", 1, message(30))
    assert [pick(row, "route", "start", "first_content", "chunks") for row in exchanges(talk)] == [
        (INFER, 0, 200, 3),
        (INFER, 1000, 1100, 2),
    ]


def test_upgraded_request_goes_on_as_stream_one():
    talk = Talk(upgrade=True).ask(0, b"GET /chat HTTP/1.1\r\nUpgrade: h2c\r\n\r\n")
    talk.say(1, b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n")
    talk.ends[SERVER].initiate_upgrade_connection(talk.ends[CLIENT].initiate_upgrade_connection())
    talk.do(50, SERVER, "send_headers", 1, [(":status", "200")]).do(
        70, SERVER, "send_data", 1, b"hi", end_stream=True
    )
    assert [pick(row, "protocol", "route", "status", "first_content") for row in exchanges(talk)] == [
        ("http2", "/chat", 200, 70)
    ]


@pytest.mark.parametrize(
    ("name", "count", "expected"),
    [
        ("grpc-client-stream.pcap", 1, ("grpc", "POST", 200, "unary")),
        ("null-http2.pcap", 1, ("http2", "GET", 200, "unary")),
        ("http-keepalive-1000-ipv6.pcap.gz", 1000, ("http1", "GET", 200, "unary")),
        ("http-chunked-100-continue.pcap", 1, ("http1", "POST", 200, "unary")),
        ("rawip-ipv6-http.pcap", 9, ("http1", "GET", 200, "unary")),
        ("tls12.pcap", 1, ("tls", None, None, "unary")),
        ("geneve-tls12.pcap", 1, ("tls", None, None, "probe")),
        ("tls13.pcap", 1, ("tls-http2", None, None, "probe")),
    ],
)
def test_public_captures_have_their_requests(name, count, expected):
    rows = collect_blocks(read_capture(str(needs.shared("public", "captures", name))))["exchanges"]
    assert len(rows) == count
    assert pick(rows[-1], "protocol", "method", "status", "kind") == expected
