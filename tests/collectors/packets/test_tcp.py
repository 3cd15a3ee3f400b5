import random
import struct

import pytest

from hoplens_collectors.packets.collector import PacketCollector
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import Site, load_site
from tests.support.corpus import by_record
from tests.support.packets import (
    ACK,
    CLIENT,
    ECE,
    RST,
    SERVER,
    SSE_HEAD,
    SYN,
    Connection,
    block,
    chat,
    chunk,
    collect,
    collect_blocks,
    delta,
    exchanges,
    in_order,
    pick,
    post,
    total,
    whole,
)
from tests.support.rows import at

BODY = whole(bytes(3000))


def only_connection(*parts, **options):
    (row,) = collect(*parts, **options)["connections"]
    return row


def answered_in(order, late_ms=0.01):
    """A response of three segments. They leave the server in order unless `late_ms` is long."""
    c = Connection().open().ask(0, post())
    base, ids = c.next[SERVER], c.ip_ids[SERVER]
    for step, index in enumerate(order):
        overtaken = index < max(order[: step + 1])
        c.ip_ids[SERVER] = ids + (10 + step if overtaken and late_ms > 1 else index)
        c.packet(
            100 + step * 0.001 + overtaken * late_ms,
            SERVER,
            BODY[index * 1100 :][:1100],
            seq=base + index * 1100,
        )
    return c.packet(400, CLIENT)


def test_connection_has_its_round_trip_to_either_side():
    row = only_connection(chat(Connection(rtt=(30, 2)).open(-50)).close(900))
    assert pick(row, "client_rtt_ms", "server_rtt_ms", "rtt_ms", "state") == (30, 2, 32, "closed")
    assert pick(row, "retransmits", "reordered", "duplicates", "missed_bytes", "initial_seq") == (
        0,
        0,
        0,
        0,
        1000,
    )


def test_delayed_acknowledgement_does_not_lengthen_the_round_trip():
    c = Connection().open().ask(0, post()).say(50, BODY)
    c.ask(1000, post()).packet(1050, SERVER, whole()).packet(1100, CLIENT)
    assert [pick(row, "client_rtt_ms", "client_rtt_carried") for row in exchanges(c)] == [
        (10, False),
        (10, True),
    ]


def test_round_trip_follows_a_change_on_a_reused_connection():
    c = chat(Connection().open(), tokens=20)
    c.rtt = (90, 0.2)
    assert [row["client_rtt_ms"] for row in exchanges(chat(c, 1000, tokens=20))] == pytest.approx(
        [10, 90], abs=0.2
    )


@pytest.mark.parametrize(
    ("order", "late_ms", "counts", "end"),
    [
        ((0, 2, 1), 0.01, (0, 0, 0, 1), 100),
        ((0, 2, 1), 200, (1, 0, 1, 0), 300),
        ((0, 1, 2, 1), 200, (1, 1, 0, 0), 100),
    ],
    ids=["overtaken", "lost before the tap", "lost beyond the tap"],
)
def test_reordering_and_retransmission_are_told_apart(order, late_ms, counts, end):
    c = answered_in(order, late_ms)
    assert pick(only_connection(c), "retransmits", "server_repeats", "server_refills", "reordered") == counts
    assert [pick(row, "end", "response_bytes") for row in exchanges(c)] == [(end, len(BODY))]


def test_first_content_that_was_sent_again_marks_the_request():
    assert [row["disturbed"] for row in exchanges(answered_in((1, 2, 0), 200))] == [True]
    assert [row["disturbed"] for row in exchanges(answered_in((0, 2, 1), 200))] == [False]


def test_mirror_duplicates_are_no_retransmissions():
    frames = in_order(chat(Connection().open()))
    doubled = frames + [(time + 30_000, frame) for time, frame in frames]
    assert pick(only_connection(doubled), "retransmits", "duplicates") == (0, len(frames))
    assert exchanges(doubled) == [row | {"time": pytest.approx(row["time"])} for row in exchanges(frames)]


def test_bytes_acknowledged_but_not_seen_are_the_taps_loss():
    rows = collect(answered_in((0, 2)))
    assert pick(rows["connections"][0], "missed_bytes", "retransmits") == (1100, 0)
    assert total(rows["captures"], "dropped") == 1
    assert [row["ending"] for row in rows["exchanges"]] == ["complete"]


def test_first_token_that_the_tap_missed_is_unknown_not_the_second():
    frames = [frame for frame in in_order(chat(Connection().open())) if frame[0] != at(300)]
    assert [pick(row, "kind", "first_content") for row in exchanges(frames)] == [("stream", None)]


def test_acknowledgement_seen_just_before_its_data_is_no_loss():
    assert only_connection(chat(Connection(rtt=(-0.01, 0.2)).open()))["missed_bytes"] == 0


def test_sequence_numbers_wrap():
    wrapped = chat(Connection(isn=(2**32 - 50, 2**32 - 300)).open())
    assert exchanges(wrapped) == [row | {"seq": 2**32 - 49} for row in exchanges(chat(Connection().open()))]


@pytest.mark.parametrize("closed", [True, False])
def test_reused_ports_make_two_connections(closed):
    first = chat(Connection().open())
    second = chat(Connection(isn=(900, 77)).open(1000), 1100)
    rows = collect(first.close(600) if closed else first, second)
    assert [pick(row, "initial_seq", "retransmits") for row in rows["connections"]] == [(1000, 0), (900, 0)]
    assert len(rows["exchanges"]) == 2


def test_repeated_syn_is_one_connection():
    c = Connection().packet(-1030, CLIENT, flags=SYN)
    c.next[CLIENT] -= 1
    assert only_connection(chat(c.open()))["retransmits"] == 1


@pytest.mark.parametrize("ports", [(40000, 8000), (1025, 50051)])
def test_connection_joined_mid_stream_gives_the_requests_after(ports):
    c = chat(chat(Connection(ports=ports)), 1000)
    frames = [frame for frame in in_order(c) if frame[0] > at(310 if ports[1] == 8000 else 900)]
    assert [pick(row, "start", "first_content", "server_port") for row in exchanges(frames)] == [
        (1000, 1300, ports[1])
    ]


def test_signals_are_counted():
    c = Connection().open().ask(0, post())
    c.packet(5, CLIENT, window=0).packet(6, SERVER, whole(), ecn=3).packet(16, CLIENT, flags=ACK | ECE)
    c.packet(17, CLIENT, options=b"\1\1\5\x0a" + struct.pack(">II", 5001, 5010))
    c.packet(9000, CLIENT, b"\0", seq=c.next[CLIENT] - 1).packet(9001, SERVER, flags=RST, window=0)
    names = ("zero_windows", "ecn_marked", "ecn_echoes", "server_needless", "retransmits", "state")
    assert pick(only_connection(c), *names) == (1, 1, 1, 1, 0, "reset")


def test_offloaded_frames_give_the_same_request():
    def talk(mss):
        return exchanges(
            Connection().open().ask(0, post(body=bytes(50_000)), mss).say(90, whole(bytes(60_000)), mss)
        )

    names = ("request_bytes", "response_bytes", "first_content", "ending")
    assert [pick(row, *names) for row in talk(64_000)] == [pick(row, *names) for row in talk(1400)]


def test_request_is_reported_when_it_ends_while_its_connection_stays_open():
    collector = PacketCollector("edge", Site())
    report = collector.feed(block(in_order(chat(Connection().open()))))
    assert len(by_record(report.batches)["exchanges"]) == 1
    assert report.watermark_ns == at(390.2)
    (connection,) = by_record(collector.tick(at(61_000)).batches)["connections"]
    assert connection["state"] == "open"


def test_full_flow_table_evicts_and_counts():
    talks = [chat(Connection(ports=(30000 + n, 8000)).open(n * 500 - 30), n * 500) for n in range(50)]
    rows = collect(*talks, site=Site(capture={"max_flows": 8}))
    assert total(rows["captures"], "evicted") == 42
    assert [row["state"] for row in rows["connections"]].count("evicted") == 42
    assert len(rows["exchanges"]) == 50


def test_many_flows_pass_through_the_output_tables_and_growing_buckets():
    frames = [
        Connection(f"10.{n >> 8}.{n & 255}.1").packet(n / 100, CLIENT, b"GET / HTTP/1.1\r\n\r\n").frames[0]
        for n in range(20_000)
    ]
    rows = collect(frames, [(time + SECOND, frame) for time, frame in frames], [(at(9e6), frames[0][1])])
    assert sorted(row["packets"] for row in rows["connections"]) == [1] + [2] * 20_000
    assert [row["ending"] for row in rows["exchanges"]].count("lost") == 20_001


def test_only_named_servers_have_requests():
    talks = (
        chat(Connection().open()),
        chat(Connection(server="10.0.2.6").open()),
        chat(Connection(ports=(1, 9000)).open()),
    )
    rows = collect(*talks, site=load_site(servers=["10.0.2.5:8000"]))
    assert [pick(row, "server_ip", "server_port") for row in rows["exchanges"]] == [("10.0.2.5", 8000)]
    assert len(rows["connections"]) == 3


def test_one_wild_time_does_not_end_open_requests():
    frames = in_order(chat(Connection().open()))
    wild = (frames[6][0] + 10**6 * SECOND, frames[6][1])
    rows = collect_blocks([block([*frames[:6], wild, *frames[7:]])])
    assert [row["ending"] for row in rows["exchanges"]] == ["complete"]
    assert total(rows["captures"], "bad_times") == 1


def test_clock_that_steps_back_loses_nothing():
    later, earlier = chat(Connection().open(99_000), 100_000), chat(Connection(ports=(40001, 8000)).open())
    rows = collect_blocks([block(in_order(later) + in_order(earlier))])
    assert [row["first_content"] for row in rows["exchanges"]] == [at(100_300), at(300)]
    assert total(rows["captures"], "frames") == len(later.frames) + len(earlier.frames)


def test_rows_do_not_depend_on_block_sizes_and_keep_the_watermarks_promise():
    stalled = (
        Connection(ports=(39000, 8000)).open().ask(0, post()).say(9, SSE_HEAD + chunk(delta(content="a")))
    )
    frames = in_order(
        stalled, *(chat(Connection(ports=(30000 + n, 8000)).open(n * 9000), n * 9000 + 30) for n in range(20))
    )
    rng, collector = random.Random(4), PacketCollector("edge", Site())
    batches, promised, rest = [], 0, frames
    while rest:
        size = rng.randint(1, 30)
        for report in (
            collector.feed(block(rest[:size])),
            collector.tick(rest[size][0] if size < len(rest) else 0),
        ):
            assert all(row["time"] >= promised for rows in by_record(report.batches).values() for row in rows)
            batches, promised = [*batches, *report.batches], report.watermark_ns
        rest = rest[size:]
    assert by_record([*batches, *collector.finish().batches]) == collect(frames)
