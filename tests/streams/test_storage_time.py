import random

import pytest

from hoplens_schemas.clock import END
from hoplens_schemas.record import Report
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site, load_site
from hoplens_streams.enrich import history
from hoplens_streams.pipeline import Pipeline
from tests.support.corpus import by_record
from tests.support.packets import pick
from tests.support.rows import NODE, STORE, at, batches, exchange, read
from tests.support.traffic import in_steps, latest_rows

SITE = load_site(storage=[STORE])


def results(exchanges, reads, site=SITE):
    return by_record(Pipeline(site).step(batches(exchanges, reads), END))


def storage_times(exchanges, reads, site=SITE):
    rows = results(exchanges, reads, site)["requests"]
    return [
        (row["storage_ms"] and round(row["storage_ms"]), "storage_ms" in row["estimated"]) for row in rows
    ]


def test_storage_time_is_the_overlap_of_the_wait_with_reads():
    reads = [
        read("cluster", -20, 31, seq=1),
        read("cluster", 50, 40, seq=2),
        read("cluster", 60, 40, seq=3, port=50001),
        read("cluster", 150, 50, seq=4, operation="write"),
        read("cluster", 200, 50, seq=5, client_ip="10.0.2.6"),
        read("cluster", 291, 500, seq=6),
    ]
    (row,) = results([exchange("cluster", 0)], reads)["requests"]
    assert pick(row, "storage_ms", "cluster_ms", "wait_ms", "storage_bytes", "estimated") == (
        70,
        230,
        311,
        400_000,
        ["queue_ms"],
    )


def test_no_reads_is_zero_only_where_the_nodes_storage_traffic_is_seen():
    assert storage_times([exchange("cluster", 0)], []) == [(None, False)]
    assert storage_times([exchange("cluster", 0)], [read("cluster", -5000, 3)]) == [(0, False)]


def test_site_ties_a_nodes_storage_address_to_its_serving_address():
    site = Site(
        storage={"kv": {"endpoints": STORE, "kv_cache": True}},
        nodes={"gpu-3": {"addresses": [NODE, "10.9.0.5"]}},
    )
    rows = results([exchange("cluster", 0)], [read("cluster", 5, 100, client_ip="10.9.0.5")], site)
    assert rows["requests"][0]["storage_ms"] == 100
    assert [pick(row, "node", "store", "kv_cache") for row in rows["storage_ops"]] == [("gpu-3", "kv", True)]


def test_operation_at_two_taps_is_one_row_with_the_servers_part():
    (row,) = results([], [read("cluster", 0, 100), read("storage", 2010, 80)])["storage_ops"]
    assert pick(row, "tap", "latency_ms", "far_tap", "server_ms", "clock_offset_ms") == (
        "cluster",
        100,
        "storage",
        80,
        2000,
    )


@pytest.mark.parametrize("offset", [0, 2000, -2000])
def test_reads_at_another_tap_are_aligned_and_marked(offset):
    rng = random.Random(1)
    starts = [n * 1000 + rng.uniform(0, 400) for n in range(30)]
    reads = [read("storage", start + 3 + offset, 100, seq=n) for n, start in enumerate(starts)]
    assert (
        storage_times([exchange("edge", start, seq=n) for n, start in enumerate(starts)], reads)
        == [(100, True)] * 30
    )


def test_overlapping_requests_each_get_their_own_read():
    starts, latencies = (0, 0.5, 1, 150, 400), (200, 20, 100, 250, 5)
    exchanges = [exchange("cluster", start, 600, port=n) for n, start in enumerate(starts)]
    reads = [
        read("cluster", start + 3, latency, port=50000 + n)
        for n, (start, latency) in enumerate(zip(starts, latencies, strict=True))
    ]
    assert storage_times(exchanges, reads) == [(latency, True) for latency in latencies]


def test_chain_of_reads_stays_with_its_request_when_another_arrives():
    exchanges = [exchange("cluster", 0, 600, port=1), exchange("cluster", 200, 600, port=2)]
    reads = [read("cluster", 3 + n * 51, 50, seq=n) for n in range(6)]
    assert storage_times(exchanges, reads)[0] == (300, True)


def test_history_is_bounded_and_what_it_drops_is_counted(monkeypatch):
    monkeypatch.setattr(history, "MAX_ROWS", 50)
    pipeline = Pipeline(SITE)
    pipeline.step(batches([], [read("cluster", n, 1, seq=n) for n in range(100)]), at(1000))
    assert pipeline.counters["history_dropped"] == 50
    assert len(pipeline.stages[2].save()["operations"]) == 50


@pytest.mark.parametrize("offset", [0, 2000])
def test_busy_nodes_get_the_same_storage_times_in_any_steps_and_across_restarts(offset):
    rng, exchanges, reads = random.Random(offset), [], []
    for n in range(900):
        start, node = rng.uniform(0, 45_000), f"10.0.2.{n % 3}"
        exchanges.append(exchange("edge", start, seq=n, server_ip=node))
        reads.append(read("storage", start + 1 + offset, 20, seq=n, port=n % 5, client_ip=node))
    sent = batches(exchanges, reads)
    whole = latest_rows(Pipeline(SITE).step(sent, END))[REQUESTS]
    assert sum(ms == 20 for ms in whole["storage_ms"].to_pylist()) > 700

    pipeline, stored = Pipeline(SITE), []
    for report in in_steps([Report(sent, END)], 12):
        stored += pipeline.step(report.batches, report.watermark_ns)
        if rng.random() < 0.5:
            pipeline.stages[2].restore(pipeline.stages[2].save())
    assert latest_rows(stored + pipeline.step([], END))[REQUESTS].equals(whole)
