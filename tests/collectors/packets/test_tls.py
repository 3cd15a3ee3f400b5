"""TLS without keys. Records are given by the size of their plain text."""

import random
import struct

import pytest

from hoplens_schemas.site import load_site
from tests.support.packets import (
    CLIENT,
    RST,
    SERVER,
    Connection,
    chat,
    collect,
    exchanges,
    in_order,
    pick,
    udp_frame,
)
from tests.support.rows import at

LATER = [(at(700_000), bytes(14))]


def record(kind, body):
    return struct.pack(">BHH", kind, 0x0303, len(body)) + body


class Secure(Connection):
    def __init__(self, version="1.3", alpn=b"\x08http/1.1", **options):
        super().__init__(**options)
        self.overhead = {"1.2": 24, "1.2 resumed": 24, "1.2 chacha": 16}.get(version, 17)
        self.open(-90).ask(-70, record(22, b"\1" + bytes(200) + alpn + bytes(99)))
        change, finished = record(20, b"\1"), record(22, b"\xee" * (16 + self.overhead))
        if version == "1.3 retried":
            self.say(-69, record(22, b"\2" + bytes(87)) + change).ask(
                -58, change + record(22, b"\1" + bytes(300))
            )
        if version == "1.2 resumed":
            self.say(-50, record(22, b"\2" + bytes(80)) + change + finished).ask(-39, change + finished)
        elif version.startswith("1.2"):
            self.say(-50, record(22, b"\2" + bytes(1500))).ask(
                -39, record(22, b"\x10" + bytes(69)) + change + finished
            )
            self.say(-38, record(22, b"\4" + bytes(200)) + change + finished)
        else:
            self.say(-50, record(22, b"\2" + bytes(121)) + change + self.data(20, 900, 264, 52))
            self.ask(-1, change + self.data(*((800, 264, 52) if version == "1.3 mutual" else (52,))))

    def data(self, *sizes):
        return b"".join(record(23, b"\xee" * (size + self.overhead)) for size in sizes)

    def up(self, ms, *sizes):
        return self.ask(ms, self.data(*sizes))

    def down(self, ms, *sizes):
        return self.say(ms, self.data(*sizes))

    def request(self, ms=0):
        return self.up(ms, 230).up(ms + 0.1, 400)

    def tokens(self, first, count=12, gap=20, size=250):
        rng = random.Random(first)
        for number in range(count):
            self.down(first + number * gap, size + rng.randint(-5, 5))
        self.last = first + (count - 1) * gap
        return self

    def ending(self, marker=5):
        return self.down(self.last + 0.2, 600).down(self.last + 0.4, 19).down(self.last + 0.5, marker)


def first_content(*parts, **options):
    return [pick(row, "kind", "start", "first_content") for row in exchanges(*parts, **options)]


@pytest.mark.parametrize("snaplen", [65535, 128])
@pytest.mark.parametrize("version", ["1.2", "1.2 resumed", "1.2 chacha", "1.3", "1.3 retried", "1.3 mutual"])
def test_handshake_is_no_request(version, snaplen):
    c = Secure(version).request().down(2, 160).tokens(300).ending()
    (row,) = exchanges(c, snaplen=snaplen)
    assert pick(row, "protocol", "kind", "start", "first_content", "chunks", "inferred") == (
        "tls",
        "stream",
        0,
        300,
        12,
        True,
    )
    assert pick(row, "inter_chunk_mean_ms", "status", "tpot_ms") == (20, None, None)
    # The last chunk is known by its size, which needs the cipher's overhead, which a cut handshake hides.
    assert row["ending"] == ("quiet" if (version, snaplen) == ("1.2 chacha", 128) else "complete")


@pytest.mark.parametrize("payload_bytes", [0, 1, 4])
@pytest.mark.parametrize("version", ["1.2", "1.2 resumed", "1.2 chacha", "1.3"])
def test_handshake_is_no_request_where_record_headers_are_cut_off(version, payload_bytes):
    c = Secure(version).request().down(2, 160).tokens(300).ending()
    (row,) = exchanges(c, snaplen=54 + payload_bytes)
    assert pick(row, "protocol", "kind", "start", "first_content", "chunks") == ("tls", "stream", 0, 300, 12)
    assert [row["start"] for row in collect(c, snaplen=54 + payload_bytes)["request_starts"]] == [at(0)]


def test_answer_to_nothing_on_another_connection_does_not_end_a_cut_handshake():
    stray = Connection("10.0.1.10").say(-200, bytes(100))
    c = Secure().request().down(2, 160).tokens(300).ending()
    assert first_content(stray, c, snaplen=58) == [("stream", 0, 300)]


@pytest.mark.parametrize("payload_bytes", [0, 2])
@pytest.mark.parametrize("second", [500, 5000])
def test_first_request_in_clear_text_is_not_taken_for_a_handshake(payload_bytes, second):
    c = chat(chat(Connection().open(), body=bytes(300)), start=second, body=bytes(300))
    rows = collect(c, snaplen=54 + payload_bytes)
    for name in ("exchanges", "request_starts"):
        assert [row["start"] for row in rows[name]] == [at(0), at(second)]
    assert rows["request_starts"][0]["time"] <= at(1200)


@pytest.mark.parametrize(
    "tickets",
    [
        [(0.05, 265), (0.06, 265)],
        [(0.05, 265), (0.3, 265)],
        [(80, 265), (80.1, 265)],
        [(1, 476)],
        [(0.07, 1200)],
    ],
)
def test_session_ticket_is_not_first_content(tickets):
    c = Secure(rtt=(0.01, 0.01))
    for ms, side, size in sorted(
        [(0, CLIENT, 230), (0.1, CLIENT, 400), *((ms, SERVER, size) for ms, size in tickets)]
    ):
        c.send(ms, side, c.data(size))
    assert first_content(c.down(300, 700).tokens(320).ending()) == [("stream", 0, 300)]


OPENINGS = {
    "headers with the first token": [(300, 700)],
    "early headers": [(2, 160), (300, 500)],
    "early headers as large as a token": [(2, 250), (300, 250)],
    "headers from a busy front end": [(120, 160), (300, 250)],
    "vLLM: a role event just before": [(2, 140), (299.8, 270), (300, 250)],
    "Triton: a role event at once": [(3, 140), (3.2, 260), (300, 250)],
    "Triton behind a busy front end": [(40, 140), (40.2, 260), (300, 250)],
    "Triton behind a slow gateway": [(110, 140), (110.2, 260), (300, 250)],
    "SGLang: nothing until output": [(299.5, 140), (299.7, 270), (300, 250)],
    "progress events": [(3, 194), (4, 332), (110, 335), (210, 335), (299.5, 335), (300, 505)],
    "no headers to be seen": [(300, 250)],
}


@pytest.mark.parametrize("gap", [5, 20, 60])
@pytest.mark.parametrize("scale", [0.6, 1, 3])
@pytest.mark.parametrize("name", OPENINGS)
def test_first_content_comes_from_the_answers_own_pattern(name, scale, gap):
    c = Secure("1.2").request()
    for ms, size in OPENINGS[name]:
        c.down(ms, int(size * scale))
    (row,) = exchanges(c.tokens(300 + gap, 40, gap, int(250 * scale)).ending())
    assert pick(row, "kind", "first_content", "chunks") == ("stream", 300, 41)


@pytest.mark.parametrize("opening", [[(2, 140), (39.8, 270), (40, 250)], [(2, 140), (40, 250)], [(40, 700)]])
def test_pause_after_the_first_token_does_not_move_it(opening):
    c = Secure("1.2").request()
    for ms, size in opening:
        c.down(ms, size)
    (row,) = exchanges(c.tokens(400).ending())
    assert pick(row, "first_content", "inter_chunk_max_ms") == (40, 360)


HELD_BACK = {
    "reasoning after a pause": ([(2, 140), (200, 264)], 250),
    "reasoning one step after the role": ([(2, 140), (280, 264)], 250),
    "a tool call, with its name first": ([(2, 140), (60, 264), (300, 360)], 305),
    "a tool call held for seconds": ([(-4998, 140), (-4900, 264), (300, 360)], 305),
    "gzip's header": ([(150, 140), (150.1, 15)], 250),
}


@pytest.mark.parametrize("envelope", [-60, 0, 170])
@pytest.mark.parametrize("name", HELD_BACK)
def test_opening_event_before_output_that_is_held_back_is_no_content(name, envelope):
    opening, size = HELD_BACK[name]
    shift = 5000 if opening[0][0] < 0 else 0
    c = Secure("1.2").request()
    for place, (ms, length) in enumerate(opening):
        c.down(ms + shift, length + (envelope if place and length > 99 else 0))
    c.tokens(shift + (400 if opening[-1][0] == 300 else 300), 15, size=size + envelope).ending()
    assert first_content(c) == [("stream", 0, shift + 300)]


@pytest.mark.parametrize("pause", [20, 150])
def test_role_that_comes_with_the_first_token_is_content(pause):
    c = Secure("1.2").request().down(2, 140).down(300, 269).tokens(300 + pause).ending()
    assert first_content(c) == [("stream", 0, 300)]


def served(count, opening):
    """Plain chats with one server, each on a connection of its own."""
    talks = [Secure("1.2", ports=(50000 + number, 8000)).request(number * 1000) for number in range(count)]
    for number, c in enumerate(talks):
        for ms, size in opening:
            c.down(number * 1000 + ms, size)
        c.tokens(number * 1000 + 100).ending()
    return in_order(*talks)


def test_role_event_of_a_tokens_size_is_known_from_the_servers_other_answers():
    reasoning = Secure("1.2").request(9000).down(9002, 140).down(9100, 251).tokens(9120).ending()
    assert first_content(reasoning)[-1] == ("stream", 9000, 9100)
    assert first_content(served(4, [(2, 140), (99.8, 251)]), reasoning)[-1] == ("stream", 9000, 9120)


def test_quick_error_is_whole_and_bare_headers_are_not_once_the_server_is_known():
    c = Secure("1.2").request(9000).down(9002, 96).request(20_000).down(20_002, 140).close(40_000)
    rows = exchanges(served(8, [(2, 140)]), c)[-2:]
    assert [pick(row, "kind", "ending", "response_payload_bytes") for row in rows] == [
        ("unary", "quiet", 96),
        ("unknown", "client_left", 140),
    ]


def test_headers_of_a_new_size_before_a_long_prefill_mislead_only_once():
    c = Secure("1.2")
    for ms in (9000, 20_000):
        c.request(ms).down(ms + 2, 200).tokens(ms + 3000).ending()
    assert first_content(served(8, [(2, 140)]), c)[-1] == ("stream", 20_000, 23_000)


def test_session_ticket_that_follows_the_request_is_known_by_its_size_on_other_connections():
    early = Secure(ports=(1, 8000)).down(-0.5, 162)
    late = Secure(rtt=(0.01, 0.01)).up(0, 600).down(0.5, 162).down(40, 170).tokens(80, size=170).ending()
    assert exchanges(early, late)[0]["first_byte"] == 40


def test_first_writes_have_their_times_in_clear_text_and_under_tls():
    secure = Secure("1.2", ports=(1, 8000)).request().down(2, 160).tokens(299.9, 30).ending()
    for row in exchanges(secure, chat(Connection().open(), tokens=30)):
        assert row["chunk_times_us"][:2] == [2000, 299_900]
        assert row["chunk_times_us"][2:] == pytest.approx([320_000 + n * 20_000 for n in range(14)], abs=100)
    assert pick(exchanges(secure)[0], "request_payload_bytes", "end_marked") == (630, True)


def test_large_chunks_of_one_size_at_a_steady_pace_are_a_stream():
    c = Secure("1.2").request().down(2, 140)
    for number in range(30):
        c.down(300 + number * 20, 1200)
    assert first_content(c.down(881, 5)) == [("stream", 0, 300)]


def test_keep_alives_during_a_long_prefill_are_no_chunks():
    c = Secure("1.2").request().down(2, 140)
    for number in range(1, 30):
        c.down(number * 5000, 18)
    assert first_content(c.tokens(150_000, 5).ending()) == [("stream", 0, 150_000)]


@pytest.mark.parametrize(
    "answer",
    [
        [(900, 950)],
        [(899, 150), (900, 800)],
        [(860, 150), (900, 800)],
        [(900 + n // 4 * 30, 16384) for n in range(40)],
        [(900 + n * 3, 1369) for n in range(60)],
    ],
    ids=[
        "one record",
        "two writes",
        "held by Nagle",
        "an image over a long path",
        "small records on a slow link",
    ],
)
def test_whole_answer_is_no_stream(answer):
    c = Secure("1.2").request()
    for number, (ms, size) in enumerate(answer):
        c.down(ms + number * 0.02 * (size > 1000), size)
    (row,) = exchanges(c, LATER)
    assert pick(row, "kind", "chunks", "ending") == ("unary", 1, "quiet")
    assert row["first_content"] == 900
    assert row["time"] < row["end"] + 2500


def test_short_answer_on_a_connection_that_then_idles_is_whole():
    (row,) = exchanges(Secure("1.2").request().down(900, 330).close(31_000))
    assert pick(row, "kind", "first_content", "ending") == ("unary", 900, "complete")


def test_health_check_is_a_probe():
    c = Secure().down(-0.5, 265, 265).up(0, 86).down(1, 215).up(5000, 86).down(5001, 215)
    assert [row["kind"] for row in exchanges(c, LATER)] == ["probe", "probe"]


def test_slow_health_check_with_more_headers_is_a_probe_and_a_small_post_with_an_answer_is_not():
    c = Secure("1.2").up(0, 168).down(300, 133).up(5000, 190).down(5300, 480).close(5400)
    assert [row["kind"] for row in exchanges(c)] == ["probe", "unary"]


def test_quick_error_to_a_small_post_is_no_probe():
    c = Secure("1.2").up(0, 310).down(1, 96).up(1000, 310).down(1001, 96).close(1002)
    assert [row["kind"] for row in exchanges(c)] == ["unary", "unary"]


def test_request_no_larger_than_the_headers_of_the_connections_posts_is_a_probe():
    c = Secure("1.2").up(0, 440, 300).down(500, 900).up(1000, 390).down(1002, 106).close(1003)
    assert [row["kind"] for row in exchanges(c)] == ["unary", "probe"]


def test_scrapes_are_probes_from_the_second_on():
    c = Secure("1.2")
    for ms in (0, 15_002, 30_001):
        c.up(ms, 330).down(ms + 20, 6000)
    assert [row["kind"] for row in exchanges(c, LATER)] == ["unary", "probe", "probe"]


def test_hoplens_probe_makes_itself_known_in_its_hello():
    c = Secure(alpn=b"\x08http/1.1\x0dhoplens-probe").request().down(2, 160).tokens(300, 40).ending()
    rows = collect(c)
    assert [row["kind"] for row in rows["exchanges"] + rows["request_progress"]] == ["probe", "probe"]


@pytest.mark.parametrize("version", ["1.2", "1.3"])
@pytest.mark.parametrize(("side", "ending"), [(CLIENT, "client_left"), (SERVER, "server_closed")])
def test_side_that_sent_the_first_alert_hung_up(version, side, ending):
    c = Secure(version).request().down(2, 160).tokens(300)
    alert = record(21, bytes(26)) if version == "1.2" else c.data(2)
    c.send(530, side, alert).send(545, 1 - side, alert).close(560, 1 - side)
    assert [row["ending"] for row in exchanges(c)] == [ending]


def test_long_upload_is_one_request():
    c = Secure("1.2").up(0, 230)
    for number in range(10):
        c.up(1 + number * 30, 16384)
    (row,) = exchanges(c.down(900, 700).tokens(920).ending())
    assert (row["start"], round(row["request_end"]), row["request_bytes"]) == (
        0,
        271,
        230 + 163_840 + 11 * 29,
    )


def test_connection_joined_mid_stream_gives_the_requests_after():
    c = Secure().request().tokens(300).ending().request(2000).down(2002, 160).tokens(2300).ending()
    assert first_content([frame for frame in in_order(c) if frame[0] > at(350)]) == [("stream", 2000, 2300)]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (Secure("1.2").request().down(2, 160).frames + LATER, ("unknown", None, "unanswered")),
        (Secure("1.2").request().down(2, 160).close(30_000), ("unknown", None, "client_left")),
        (Secure("1.2").request().down(2, 160).tokens(300).frames + LATER, ("stream", 300, "stalled")),
        (
            Secure("1.2").request().down(2, 160).tokens(300).packet(535, CLIENT, flags=RST),
            ("stream", 300, "client_left"),
        ),
        (
            Secure("1.2").request().down(2, 160).tokens(300).down(520.3, 800).packet(535, CLIENT, flags=RST),
            ("stream", 300, "complete"),
        ),
    ],
)
def test_how_a_request_ended(frames, expected):
    assert [pick(row, "kind", "first_content", "ending") for row in exchanges(frames)] == [expected]


def test_quic_has_sizes_and_times_and_no_first_content():
    def datagram(ms, from_client, payload):
        ends = (
            ("10.0.1.9", "10.0.2.5", (40000, 443)) if from_client else ("10.0.2.5", "10.0.1.9", (443, 40000))
        )
        return at(ms), udp_frame(*ends[:2], payload, ends[2])

    frames = [
        datagram(-20, True, b"\xc0\0\0\0\1" + bytes(1195)),
        datagram(0, True, b"\x40" + bytes(599)),
        datagram(1, False, b"\x40" + bytes(30)),
    ]
    frames += [datagram(300 + n * 20, False, b"\x40" + bytes(279)) for n in range(5)]
    names = ("protocol", "start", "first_byte", "end", "request_bytes", "response_bytes", "first_content")
    assert [pick(row, *names) for row in exchanges(frames, LATER, site=load_site(servers=[":443"]))] == [
        ("quic", 0, 300, 380, 600, 1400, None)
    ]
