import json
import random

import numpy as np
import pyarrow as pa
import pytest

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site, load_site
from hoplens_streams import pairing
from hoplens_streams.columns import integers, with_columns
from hoplens_streams.pipeline import STAGES, Pipeline, next_stage
from tests.support.corpus import by_record
from tests.support.legs import REFUSED, mapped, progress, requests, through_proxy
from tests.support.packets import pick
from tests.support.rows import NODE, STORE, at, batches, exchange, read

HOPS = ("client_network_ms", "upload_ms", "switch_ms", "gateway_ms", "storage_ms", "cluster_ms")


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


def busy_cluster(rng):
    exchanges, reads = through_proxy(15, seed=rng.random()), []
    # Behind a gateway that nobody named, every third request is retried, and the inner clock is ahead.
    for outside, inside in zip(
        *[iter(through_proxy(40, 700, seed=rng.random(), every=900))] * 2, strict=True
    ):
        inside |= {"client_ip": "10.0.2.2", "server_ip": "10.0.2.9"}
        exchanges += [outside | {"server_port": 8443}, inside]
        if inside["seq"] % 3 == 2:
            tried = (inside["start"] - at(0)) / 1e6 - 0.5
            exchanges.append(
                exchange("cluster", tried, 0, upload=0, stream=0, port=inside["seq"], **REFUSED)
                | {"client_ip": "10.0.2.2", "server_ip": "10.0.2.9"}
            )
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
    return [*batches(exchanges, reads), progress(*exchanges)]


def restored(stage, site):
    """Through Arrow's stream format, as a checkpoint goes."""
    fresh = type(stage)(site)
    fresh.restore(
        {name: pa.ipc.open_stream(serialized(table)).read_all() for name, table in stage.save().items()}
    )
    return fresh


def serialized(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def test_rows_do_not_depend_on_batches_watermark_steps_partitions_or_restarts():
    rng = random.Random(0)
    site = load_site(storage=[STORE]).model_copy(update={"address_maps": mapped("proxy").address_maps})
    given = busy_cluster(rng)

    def run(partitions, watermarks):
        stages = [[stage(site) for _ in range(partitions)] for stage in STAGES[:3]]
        results, sent_before = [], 0

        def route(batch, after):
            results.append(batch)
            if (index := next_stage(batch.record, after)) in range(len(stages)):
                keys = stages[index][0].keys(batch) % np.uint64(partitions)
                for number in set(keys.tolist()):
                    stages[index][number].feed(Batch(batch.record, batch.table.filter(keys == number)))

        for watermark in [*watermarks, END]:
            horizon = max(min(watermark + rng.randrange(5 * SECOND), END), sent_before)
            for batch in given:
                time = integers(batch.table, "time")
                route(Batch(batch.record, batch.table.filter((time >= sent_before) & (time < horizon))), -1)
            sent_before = horizon
            for index, own in enumerate(stages):
                one = rng.randrange(partitions)
                own[one] = restored(own[one], site)
                for batch in [batch for stage in own for batch in stage.advance(watermark)]:
                    route(batch, index)
        rows = by_record(results)
        names = "requests", "attempts", "open_attempts", "matched_attempts", "storage_ops", "late_records"
        return {name: sorted(rows[name], key=lambda row: (row["id"], row["time"])) for name in names}

    got = run(3, sorted(at(rng.uniform(0, 100_000)) for _ in range(16)))
    assert got == run(1, [])
    assert len(got["requests"]) > 160
    assert sum(row["attempts"] == 2 for row in got["requests"]) > 10
    assert len(got["open_attempts"]) > 50
    assert got["late_records"] == []
    for row in got["requests"]:
        assert sum(row[hop] or 0 for hop in HOPS) == pytest.approx(row["wait_ms"], abs=0.01)


def test_legs_that_the_last_release_held_for_a_proxy_are_neither_lost_nor_doubled():
    site, legs = mapped("proxy"), through_proxy(20)
    held, later = legs[:25], legs[25:]
    rows = batches(held)[0].table.drop_columns(["model", "tenant", "chunk_times_us", "response_id"])
    inner = np.array([leg["tap"] == "cluster" for leg in held])
    until = integers(rows, "time") + 10 * SECOND * (1 + inner)
    rows = with_columns(rows, _key=np.arange(len(held), dtype=np.uint64), _inner=inner, _until=until)
    pipeline = Pipeline(site)
    state = pipeline.stages[0].save()
    kept = {name: state[name] for name in ("watermark", "late", "seen")}
    pipeline.stages[0].restore(kept | {"unpaired": rows[:15], "unadmitted": rows[15:]})
    found = by_record(pipeline.step(batches(later), END))["requests"]
    assert [(row["client_port"], row["taps"]) for row in found] == [
        (n, ["edge", "cluster"]) for n in range(20)
    ]
