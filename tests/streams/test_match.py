import json
import random

import numpy as np
import pytest

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site, load_site
from hoplens_streams import pairing
from hoplens_streams.columns import integers
from hoplens_streams.pipeline import STAGES, Pipeline, next_stage
from hoplens_streams.worker import snapshot
from tests.support.corpus import by_record
from tests.support.packets import pick
from tests.support.rows import NODE, STORE, at, batches, exchange, read

HOPS = ("client_network_ms", "upload_ms", "switch_ms", "gateway_ms", "storage_ms", "cluster_ms")
GATEWAY = {"server_ip": "203.0.113.5", "server_port": 443}
BEHIND = {"client_ip": "10.0.2.1"}


def mapped(mode, **more):
    return Site(
        address_maps={"lb": {"outside": "203.0.113.5:443", "inside": f"{NODE}:8000", "mode": mode, **more}}
    )


def requests(*exchanges, site=None):
    return by_record(Pipeline(site or Site()).step(batches(exchanges), END))["requests"]


@pytest.mark.parametrize("offset", [0, 2000, -9000])
def test_hops_need_no_common_clock_and_the_offset_is_estimated(offset):
    (row,) = requests(exchange("edge", 0, 380), exchange("cluster", 40 + offset, 300))
    assert pick(row, *HOPS) == (10, 1, 80, None, None, 300)
    assert pick(row, "wait_ms", "ttft_ms", "start", "taps", "clock_offset_ms") == (
        391,
        391,
        at(0),
        ["edge", "cluster"],
        offset,
    )
    assert pick(row, "service", "node", "client_id", "estimated", "one_way_in_ms") == (
        f"{NODE}:8000",
        NODE,
        "10.0.1.9",
        ["queue_ms"],
        None,
    )


def test_one_way_latency_needs_declared_clocks():
    (row,) = requests(
        exchange("edge", 0, 380), exchange("cluster", 70, 300), site=Site(clocks={"synchronised": True})
    )
    assert pick(row, "one_way_in_ms", "one_way_out_ms") == (70, 10)


@pytest.mark.parametrize("tap", ["edge", "cluster"])
def test_request_at_one_tap_is_kept_with_the_switch_unknown(tap):
    (row,) = requests(exchange(tap, 0))
    assert pick(row, "switch_ms", "cluster_ms", "wait_ms", "taps") == (None, 300, 311, [tap])


def test_only_a_stream_has_a_ttft_and_no_answer_has_no_wait():
    unanswered = {"first_byte": None, "first_content": None, "content_offset": None, "kind": "unknown"}
    rows = requests(exchange("edge", 0, kind="unary"), exchange("edge", 9, seq=2, **unanswered))
    assert [pick(row, "wait_ms", "ttft_ms", "cluster_ms") for row in rows] == [
        (311, None, 300),
        (None, None, None),
    ]


def test_loss_that_makes_a_hop_negative_keeps_the_sum_and_marks_the_row():
    (row,) = requests(exchange("edge", 0, 100), exchange("cluster", 0, 300))
    assert pick(row, "switch_ms", "cluster_ms", "wait_ms") == (0, 100, 111)
    assert {"switch_ms", "cluster_ms"} <= set(row["estimated"])


@pytest.mark.parametrize(
    "outer",
    [{"first_content": at(83), "content_offset": 160}, {"first_content": None, "content_offset": None}],
)
def test_taps_that_differ_on_first_content_do_not_blame_the_switch(outer):
    edge = exchange("edge", 0, 380, first_byte=at(83), inferred=True, **outer)
    (row,) = requests(edge, exchange("cluster", 40, 300, first_byte=at(43), inferred=True))
    assert pick(row, "switch_ms", "cluster_ms") == (80, 300)


def test_site_names_services_and_nodes():
    site = Site(
        services={"chat": {"endpoints": "10.0.2.0/24"}, "code": {"endpoints": f"{NODE}:8000"}},
        nodes={"gpu-3": {"addresses": NODE}},
    )
    rows = requests(exchange("edge", 0), exchange("edge", 1, server_ip="10.0.2.6"), site=site)
    assert [pick(row, "service", "node") for row in rows] == [("code", "gpu-3"), ("chat", "10.0.2.6")]


def test_same_request_on_two_vlans_or_two_edge_taps_is_one_row():
    pipeline = Pipeline(Site())
    copies = (
        exchange("edge", 0),
        exchange("edge", 0.2),
        exchange("edge", 3000) | {"tap": "edge-b"},
        exchange("cluster", 1),
    )
    assert len(by_record(pipeline.step(batches(copies), END))["requests"]) == 1
    assert pipeline.counters["repeated_copies"] == 2


def test_capture_played_in_a_loop_gives_a_request_each_time():
    rows = requests(*(exchange(tap, start) for start in (0, 5000, 10_000) for tap in ("edge", "cluster")))
    assert [pick(row, "start", "switch_ms") for row in rows] == [(at(0), 0), (at(5000), 0), (at(10_000), 0)]
    assert len({row["id"] for row in rows}) == 3


def test_pair_leaves_at_once_and_a_lone_copy_when_its_window_closes():
    pipeline = Pipeline(Site())
    given = batches([exchange("edge", 0), exchange("cluster", 0), exchange("edge", 0, seq=2)])
    steps = [(given, at(900)), ([], at(11_700)), ([], at(11_900))]
    assert [len(by_record(pipeline.step(*step))["requests"]) for step in steps] == [1, 0, 1]
    alone = Pipeline(Site(taps={"edge": {}}))
    assert len(by_record(alone.step(batches([exchange("edge", 0)]), at(3900)))["requests"]) == 1


def test_late_records_are_counted_and_stored_and_double_no_request():
    pipeline = Pipeline(Site())
    first = pipeline.step(batches([exchange("edge", 0)]), at(60_000))
    rows = by_record(
        first + pipeline.step(batches([exchange("cluster", 0), exchange("cluster", 5, seq=2)])[:1], END)
    )
    assert pipeline.counters["late"] == 2
    assert sorted(json.loads(row["row"])["seq"] for row in rows["late_records"]) == [2, 1000]
    assert [row["taps"] for row in rows["requests"]] == [["edge"], ["cluster"]]


def test_too_many_waiting_copies_leave_early_and_are_counted(monkeypatch):
    monkeypatch.setattr(pairing, "MAX_WAITING", 10)
    pipeline = Pipeline(Site())
    early = pipeline.step(batches([exchange("edge", n, seq=n) for n in range(25)]), at(1000))
    assert pipeline.counters["unpaired_for_room"] == 15
    assert len(by_record(early + pipeline.step([], END))["requests"]) == 25


def test_nat_is_matched_by_sequence_number():
    inside = exchange("cluster", 5, 290, port=1234, forwarded_for="6.6.6.6", **BEHIND)
    (row,) = requests(exchange("edge", 0, **GATEWAY), inside, site=mapped("nat", trusted=True))
    assert pick(row, "client_id", "server_ip", "service", "switch_ms", "gateway_ms") == (
        "10.0.1.9",
        NODE,
        "203.0.113.5:443",
        10,
        None,
    )


def through_proxy(count, offset=0, ids=False, seed=1, every=40):
    """Overlapping requests. The proxy holds request n for 5 + n % 7 ms."""
    rng, rows = random.Random(seed), []
    for n in range(count):
        start, wait, stream, held = (
            n * every + rng.uniform(0, 30),
            rng.uniform(50, 400),
            rng.uniform(200, 2000),
            5 + n % 7,
        )
        common = {"stream": stream, "request_id": n + 1 if ids else None}
        rows.append(exchange("edge", start, wait + held, port=n, **common, **GATEWAY))
        rows.append(
            exchange("cluster", start + held + offset, wait, port=1000 + n, seq=n, **common, **BEHIND)
        )
    return rows


@pytest.mark.parametrize(("offset", "ids"), [(0, True), (0, False), (3000, False), (-3000, False)])
def test_proxy_legs_are_paired_by_id_or_by_timing(offset, ids):
    rows = requests(*through_proxy(100, offset, ids), site=mapped("proxy"))
    right = [row for row in rows if row["gateway_ms"] == pytest.approx(5 + row["client_port"] % 7, abs=0.01)]
    assert len(right) >= (100 if offset == 0 else 95)
    assert all(row["switch_ms"] is None and ("gateway_ms" in row["estimated"]) != ids for row in right)


def held_by_port(rows):
    return {row["client_port"]: round(row["gateway_ms"], 2) for row in rows if row["gateway_ms"] is not None}


@pytest.mark.parametrize("every", [1, 100])
def test_outside_leg_whose_partner_was_not_seen_takes_no_other(every):
    legs = through_proxy(2000, every=every)
    seen = [leg for leg in legs if leg["tap"] == "edge" or leg["seq"] % 10]
    rows = requests(*seen, site=mapped("proxy"))
    right, found = {n: 5 + n % 7 for n in range(2000) if n % 10}, held_by_port(rows)
    assert found.items() <= right.items()
    assert len(found) >= 0.99 * len(right)
    assert len(rows) == 2000


def test_busy_proxy_is_paired_alike_in_any_steps():
    rng = random.Random(3)
    given = batches([leg for leg in through_proxy(600, every=5) if rng.random() < 0.9])
    site, results = mapped("proxy"), []
    stepped = Pipeline(site)
    for number, watermark in enumerate([*(at(ms) for ms in range(10_000, 16_000, 170)), END]):
        results += stepped.step([] if number else given, watermark)
    whole = held_by_port(by_record(Pipeline(site).step(given, END))["requests"])
    assert held_by_port(by_record(results)["requests"]) == whole
    assert len(whole) > 450


@pytest.mark.parametrize(("inside_starts", "paired"), [([5], 1), ([-500], 0), ([5, 6], 0)])
def test_legs_without_content_pair_only_if_one_alone_fits(inside_starts, paired):
    empty = dict.fromkeys(("first_byte", "first_content", "last_content")) | {"ending": "reset", "chunks": 0}
    inside = [exchange("cluster", ms, port=n, **empty, **BEHIND) for n, ms in enumerate(inside_starts)]
    rows = requests(exchange("edge", 0, **empty, **GATEWAY), *inside, site=mapped("proxy"))
    assert sum(len(row["taps"]) == 2 for row in rows) == paired


def test_clear_inside_leg_corrects_an_opening_event_taken_for_content_outside():
    outside, inside = through_proxy(1)
    (row,) = requests(
        outside | {"first_content": outside["start"] + 10**7, "chunks": 21, "inferred": True},
        inside,
        site=mapped("proxy"),
    )
    assert row["gateway_ms"] == pytest.approx(5, abs=0.01)
    assert row["wait_ms"] == pytest.approx(10 + (outside["first_content"] - outside["start"]) / 1e6, abs=0.01)


def test_one_request_id_on_many_requests_loses_none():
    rows = requests(*(row | {"request_id": 7} for row in through_proxy(30)), site=mapped("proxy"))
    assert [row["gateway_ms"] for row in sorted(rows, key=lambda row: row["client_port"])] == pytest.approx(
        [5 + n % 7 for n in range(30)], abs=0.01
    )


def test_proxys_own_answer_takes_no_other_requests_leg():
    refused = exchange(
        "edge", 100, 1, stream=0, port=999, kind="unary", response_bytes=200, chunks=1, **GATEWAY
    )
    rows = requests(*through_proxy(10), refused, site=mapped("proxy"))
    assert [row["client_port"] for row in rows if row["gateway_ms"] is None] == [999]


@pytest.mark.parametrize(
    ("settings", "client"),
    [
        ({}, "10.0.1.9"),
        ({"trusted": True}, "198.51.100.7"),
        ({"trusted": True, "sources": "10.0.2.2"}, "10.0.1.9"),
    ],
)
def test_forwarded_client_is_believed_only_from_a_trusted_gateway(settings, client):
    outside, inside = through_proxy(1)
    rows = requests(
        outside | {"forwarded_for": "6.6.6.6"},
        inside | {"forwarded_for": "198.51.100.7"},
        site=mapped("proxy", **settings),
    )
    assert [row["client_id"] for row in rows] == [client]


def busy_cluster(rng):
    exchanges, reads = through_proxy(15, seed=rng.random()), []
    for n in range(120):
        start, node = rng.uniform(0, 60_000), f"10.0.2.{rng.randint(6, 8)}"
        for tap, lag in (("edge", 0), ("cluster", 1500)):
            late = {"time": at(start + 30_000)} if rng.random() < 0.03 else {}
            exchanges += [exchange(tap, start + lag, 300 - lag / 100, port=n, server_ip=node, **late)] * (
                rng.random() < 0.9
            )
        latency = rng.uniform(1, 200)
        for tap, lag in (("cluster", 1503), ("storage", 3)):
            reads += [read(tap, start + lag, latency, seq=n, client_ip=node)] * (
                node != "10.0.2.8" or tap == "storage"
            )
    return batches(exchanges, reads)


def restored(stage, site):
    fresh = type(stage)(site)
    fresh.restore(snapshot.unpack(snapshot.pack({}, stage.save()))[1])
    return fresh


@pytest.mark.parametrize("seed", range(4))
def test_rows_do_not_depend_on_batches_watermark_steps_partitions_or_restarts(seed):
    rng = random.Random(seed)
    site = load_site(storage=[STORE]).model_copy(update={"address_maps": mapped("proxy").address_maps})
    given = busy_cluster(rng)
    expected = by_record(Pipeline(site).step(given, END))

    stages = [[stage(site) for _ in range(3)] for stage in STAGES[:3]]
    results, sent_before = [], 0

    def route(batch, after):
        results.append(batch)
        if (index := next_stage(batch.record, after)) in (0, 1, 2):
            keys = stages[index][0].keys(batch) % np.uint64(3)
            for number, stage in enumerate(stages[index]):
                if (keys == number).any():
                    stage.feed(Batch(batch.record, batch.table.filter(keys == number)))

    for watermark in [*sorted(at(rng.uniform(0, 100_000)) for _ in range(25)), END]:
        horizon = max(min(watermark + rng.randrange(5 * SECOND), END), sent_before)
        for batch in given:
            time = integers(batch.table, "time")
            route(Batch(batch.record, batch.table.filter((time >= sent_before) & (time < horizon))), -1)
        sent_before = horizon
        for index, partitions in enumerate(stages):
            partitions[0] = restored(partitions[0], site)
            for stage in partitions:
                for batch in stage.advance(watermark):
                    route(batch, index)
    got = by_record(results)
    assert len(expected["requests"]) > 120
    assert (got["requests"], got["storage_ops"], got["late_records"]) == (
        expected["requests"],
        expected["storage_ops"],
        [],
    )
    for row in got["requests"]:
        assert sum(row[hop] or 0 for hop in HOPS) == pytest.approx(row["wait_ms"], abs=0.01)
