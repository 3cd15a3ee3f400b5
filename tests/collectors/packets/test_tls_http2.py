"""HTTP/2 inside TLS, where streams share a connection and only the records' sizes show."""

import random

import pytest

from tests.collectors.packets.test_tls import LATER, Secure
from tests.support.packets import CLIENT, SERVER, exchanges, in_order, pick
from tests.support.rows import at


def h2():
    return Secure(alpn=b"\x02h2").up(-0.5, 82).down(-0.2, 265, 265).down(-0.1, 49).up(11, 9)


def test_http2_control_frames_are_neither_requests_nor_content():
    c = h2().up(20, 108).down(20.3, 13).up(20.5, 400).up(20.6, 9).down(300, 590).tokens(320, 5)
    c.up(415, 13).up(416, 17).down(416.2, 17).tokens(420, 5).ending(9)
    c.up(2000, 40).up(2000.2, 400).down(2000.5, 13).down(2300, 590).tokens(2320).ending(9)
    rows = exchanges(c)
    assert [pick(row, "protocol", "start", "first_content", "chunks") for row in rows] == [
        ("tls-http2", 20, 300, 11),
        ("tls-http2", 2000, 2300, 13),
    ]


def test_http2_answer_whose_end_shares_a_record_is_not_taken_for_multiplexing():
    c = h2().request(20).down(300, 590).tokens(320).ending(9)
    c.request(1000).down(1300, 590).tokens(1320).down(1540.3, 830).request(1600).down(1900, 790)
    c.request(1950).down(2300, 590).tokens(2320).ending(9)
    assert [row["first_content"] for row in exchanges(c)] == [300, 1300, 1900, 2300]


def test_window_update_in_an_answer_that_began_before_the_capture_is_no_request():
    c = h2().request(20).down(300, 590).tokens(320, 5).up(415, 13).tokens(420).ending(9)
    assert exchanges([frame for frame in in_order(c) if frame[0] > at(330)]) == []


@pytest.mark.parametrize("second", [20.5, 150, 350])
def test_multiplexed_request_keeps_only_the_first_content_that_came_before_the_overlap(second):
    c = h2()
    script = [(20, CLIENT, 108), (20.1, CLIENT, 400), (second, CLIENT, 40), (second + 0.1, CLIENT, 400)]
    script += [(300 + n * 20, SERVER, 250) for n in range(20)] + [(680.5, SERVER, 9)]
    script += [(505 + n * 20, SERVER, 250) for n in range(20)] + [(885.5, SERVER, 9)]
    for ms, side, size in sorted(script):
        c.send(ms, side, c.data(size))
    assert [pick(row, "kind", "first_content", "ending") for row in exchanges(c, LATER)] == [
        ("stream", 300, "multiplexed") if second > 300 else ("unknown", None, "multiplexed"),
        ("unknown", None, "multiplexed"),
    ]


CLIENTS = {
    "headers and body in one record": lambda head, body: [head + body],
    "in a record each": lambda head, body: [head, body],
    "and an empty frame to end": lambda head, body: [head, body, 9],
    "headers that shrink to a control frame's size": lambda head, body: [head if head > 99 else 22, body],
    "a long token in every request": lambda head, body: [head + 900, body],
}


@pytest.mark.parametrize("client", CLIENTS)
def test_every_request_of_a_multiplexed_connection_is_counted(client):
    rng, c, starts, ms = random.Random(client), h2(), [], 20
    resent = rng.randrange(150)
    script = [(100 + n * 7, SERVER, rng.randint(245, 255)) for n in range(1500)]
    for number in range(150):
        body = int(rng.lognormvariate(7.5, 1.3)) + 170
        sizes = CLIENTS[client](250 if number == 0 else rng.randint(60, 63), body)
        records = [min(size - done, 16384) for size in sizes for done in range(0, size, 16384)]
        script += [(ms + place * 0.1, CLIENT, size) for place, size in enumerate(records)]
        starts.append(ms)
        ms += 3 + rng.expovariate(1 / 60)
    for ms, side, size in sorted(script):
        c.send(ms, side, c.data(size), mss=20_000)
        if side == CLIENT and ms == starts[resent]:
            c.packet(ms + 0.05, CLIENT, c.data(size), seq=c.next[CLIENT] - len(c.data(size)))
    found = [row["start"] for row in exchanges(c)]
    assert len(found) == pytest.approx(len(starts), rel=0.015)
    assert sum(any(abs(start - other) < 0.3 for other in found) for start in starts) >= 0.985 * len(starts)


def test_requests_that_follow_a_resent_one_are_not_part_of_it():
    c = h2().up(20, 568)
    c.packet(27, CLIENT, c.data(568), seq=c.next[CLIENT] - len(c.data(568)))
    c.up(35, 832).up(50, 719).up(70, 772).tokens(300).ending(9)
    assert [row["start"] for row in exchanges(c)] == [20, 35, 50, 70]


def test_two_gets_in_a_row_do_not_teach_that_headers_and_data_come_apart():
    c = h2().up(20, 111).up(20.2, 67).down(25, 90)
    c.up(50, 1091).up(87, 364).up(92, 1455).up(105, 466).up(112, 831).tokens(300).ending(9)
    assert [row["start"] for row in exchanges(c)][-5:] == [50, 87, 92, 105, 112]


def test_connection_has_first_content_again_once_its_streams_have_ended():
    c = h2().request(20).request(100).tokens(300).ending(9).tokens(540).ending(9)
    c.request(800).down(1100, 590).tokens(1120).ending(9)
    rows = exchanges(c)
    assert [pick(row, "multiplexed", "first_content") for row in rows] == [
        (True, None),
        (True, None),
        (False, 1100),
    ]
