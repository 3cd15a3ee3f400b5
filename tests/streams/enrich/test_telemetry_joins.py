"""Requests get their node's telemetry as of their start."""

import random

import pytest

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.engines import ENGINE_SAMPLES, JOBS
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES, STORAGE_SAMPLES
from hoplens_schemas.records.ports import RNIC_SAMPLES
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.enrich import jobs, timeline
from hoplens_streams.enrich.stage import EnrichStage
from tests.support.samples import T0, at, engine, gpu, job, matched, sample


def batches(rows):
    records = dict.fromkeys(record for record, _ in rows)
    return [Batch(r, r.from_rows([row for record, row in rows if record is r])) for r in records]


def requests_of(results):
    tables = [b.table.drop_columns(["start", "end", "time"]) for b in results if b.record is REQUESTS]
    return sorted((row for table in tables for row in table.to_pylist()), key=lambda row: row["id"])


def enrich(*rows, site=None):
    stage = EnrichStage(Site.model_validate(site or {}))
    for batch in batches(rows):
        stage.feed(batch)
    return requests_of(stage.advance(END))


def column(rows, name):
    return [row[name] for row in rows]


def test_a_request_carries_every_layer_with_its_age():
    rnic = {"port": 1, "interval_s": 2, "cnps_handled": 10, "rx_pause_frames": 0}
    disk = {"protocol": "", "kind": "nvme"}
    [request] = enrich(
        gpu(9, "a", utilization=0.5, tensor_active=0.25, throttled=False),
        gpu(9.5, "b", utilization=1.0, throttled=True),
        sample(RNIC_SAMPLES, 8, device="mlx5_0", retransmits=4, **rnic),
        sample(RNIC_SAMPLES, 8, device="mlx5_1", retransmits=6, **rnic),
        sample(STORAGE_SAMPLES, 7, device="a", read_iops=30, read_latency_ms=1, queue_depth=2, **disk),
        sample(STORAGE_SAMPLES, 7, device="b", read_iops=10, read_latency_ms=5, queue_depth=7, **disk),
        sample(STORAGE_SAMPLES, 7, device="md0", protocol="", kind="stacked", queue_depth=9),
        sample(HOST_SAMPLES, 6, cpus=8, cpu_busy=0.75, cpu_pressure=0.125),
        sample(HOST_SAMPLES, 6.5, top_interrupt="9: acpi"),
        engine(5, running=3, waiting=12, kv_cache_usage=0.5),
        job("train", start=1, seen=4),
        matched(10),
    )
    expected = {
        "gpu_utilization": 0.75,
        "tensor_active": 0.25,
        "gpu_throttled": True,
        "gpu_age_ms": 1000,
        "rnic_retransmits_per_s": 5,
        "rnic_cnps_per_s": 10,
        "rnic_pauses_per_s": 0,
        "rnic_age_ms": 2000,
        "storage_read_latency_ms": 2,
        "storage_queue_depth": 7,
        "storage_age_ms": 3000,
        "cpu_busy": 0.75,
        "cpu_pressure": 0.125,
        "host_age_ms": 4000,
        "engine_running": 3,
        "engine_waiting": 12,
        "kv_cache_usage": 0.5,
        "engine_age_ms": 5000,
        "jobs": ["train"],
    }
    assert {name: request[name] for name in expected} == expected


def test_a_stale_a_later_and_another_nodes_sample_give_null():
    rows = enrich(
        gpu(10, "a", utilization=0.5),
        gpu(0, "a", utilization=1.0, node="other"),
        *(matched(start, took=5) for start in (9.999, 10, 40, 40.001)),
    )
    assert column(rows, "gpu_utilization") == [None, 0.5, 0.5, None]
    assert column(rows, "gpu_age_ms") == [None, 0, 30_000, None]


def test_a_gpu_that_falls_silent_leaves_the_mean_when_it_goes_stale():
    steady = (gpu(second, "a", utilization=0.0) for second in range(0, 60, 7))
    rows = enrich(gpu(0, "b", utilization=1.0), *steady, matched(30), matched(31))
    assert column(rows, "gpu_utilization") == [0.5, 0.0]
    assert column(rows, "gpu_age_ms") == [30_000, 3000]


def test_an_unknown_value_replaces_the_known_one_before_it():
    [request] = enrich(gpu(1, "a", utilization=0.5), gpu(2, "a"), matched(3))
    assert (request["gpu_utilization"], request["gpu_age_ms"]) == (None, None)


def test_two_tools_that_watch_one_gpu_complete_each_other():
    rows = (gpu(1, "a", source="dmon", tensor_active=0.25), gpu(2, "a", utilization=0.5), matched(3))
    [request] = enrich(*rows)
    assert [request[n] for n in ("gpu_utilization", "tensor_active", "gpu_age_ms")] == [0.5, 0.25, 2000]


def test_only_the_gpus_and_nics_that_the_site_lists_count():
    rnic = {"port": 1, "interval_s": 1}
    [request] = enrich(
        gpu(1, "a", utilization=0.25),
        gpu(1, "b", gpu_index=1, utilization=0.75),
        gpu(1, "c", gpu_index=2, utilization=0.0),
        sample(RNIC_SAMPLES, 1, device="mlx5_0", retransmits=1, **rnic),
        sample(RNIC_SAMPLES, 1, device="mlx5_1", retransmits=100, **rnic),
        matched(2),
        site={"nodes": {"gpu-1": {"gpus": ["a", 1], "nics": "mlx5_0"}}},
    )
    assert (request["gpu_utilization"], request["rnic_retransmits_per_s"]) == (0.5, 1)


def test_a_request_gets_the_engine_on_its_port_and_not_a_neighbours_when_that_falls_silent():
    rows = enrich(
        engine(0, instance="a", port=8000, waiting=1),
        *(engine(second, instance="b", port=8001, waiting=10) for second in (0, 50)),
        matched(1, server_port=8000),
        matched(2, server_port=443),
        matched(51, server_port=8000),
    )
    assert column(rows, "engine_waiting") == [1, 11, None]


def test_a_job_counts_from_its_start_to_its_end():
    rows = enrich(
        job("a", start=10, seen=12),
        job("a", start=10, seen=25, end=20),
        job("b", start=15, seen=15, node="other"),
        *(matched(start, took=20) for start in (9, 10, 19, 20)),
    )
    assert column(rows, "jobs") == [[], ["a"], ["a"], []]


def test_a_job_that_is_no_longer_reported_goes_stale():
    assert column(enrich(job("a", start=0, seen=0), matched(100), matched(200)), "jobs") == [["a"], []]


def test_a_request_older_than_the_history_gets_null():
    rows = (gpu(0, "a", utilization=0.5), job("a", start=0, seen=0), matched(1, took=9), matched(2, took=11))
    found = enrich(*rows, site={"telemetry": {"history_s": 10}})
    assert [(row["gpu_utilization"], row["jobs"]) for row in found] == [(0.5, ["a"]), (None, [])]


def test_a_late_sample_is_stored_and_serves_later_requests():
    stage = EnrichStage(Site())
    stage.feed(*batches([gpu(8, "a", utilization=0.25, node="other")]))
    stage.advance(at(10))
    for batch in batches([gpu(5, "a", utilization=0.5), matched(11)]):
        stage.feed(batch)
    results = stage.advance(END)
    assert column(requests_of(results), "gpu_utilization") == [0.5]
    assert sum(len(b.table) for b in results if b.record is GPU_SAMPLES) == 1


def test_samples_and_jobs_far_ahead_of_the_watermark_are_bounded_and_counted(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_WAITING", 10)
    monkeypatch.setattr(jobs, "MAX_ROWS", 10)
    stage = EnrichStage(Site())
    rows = [row for n in range(25) for row in (gpu(n, "a"), job(str(n), start=n, seen=n))]
    for batch in batches(rows):
        stage.feed(batch)
    stored = stage.advance(T0)
    assert [len(batch.table) for batch in stored] == [25, 25]
    assert +stage.counters == {"samples_evicted": 15, "jobs_evicted": 15}


def test_state_does_not_grow_with_time():
    stage = EnrichStage(Site.model_validate({"telemetry": {"history_s": 60}}))
    sizes = []
    for minute in range(12):
        seconds = range(minute * 60, minute * 60 + 60)
        rows = [gpu(second, f"{minute}-{n}", utilization=0.5) for second in seconds for n in range(4)]
        for batch in batches([*rows, job(str(minute), start=seconds[0], seen=seconds[0])]):
            stage.feed(batch)
        stage.advance(at(seconds[-1] + 1))
        sizes.append(sum(len(table) for table in stage.save().values()))
    assert max(sizes[6:]) <= max(sizes[:6]) + 2 < 120


def random_rows(rng):
    rows = []
    for node in ("gpu-1", "gpu-2"):
        for device in range(3):
            for tenth in rng.sample(range(3000), 25):
                value = rng.choice([None, 0.0, 0.25, 0.5, 1.0])
                rows.append(gpu(tenth / 10, str(device), utilization=value, node=node))
        for port in (8000, 8001):
            seconds = rng.sample(range(300), 6)
            rows += [engine(s, instance=str(port), port=port, waiting=s, node=node) for s in seconds]
        for name in "abc":
            start = rng.randrange(200)
            end = start + rng.randrange(1, 100)
            rows += [job(name, start=start, seen=seen, node=node) for seen in range(start + 3, end, 40)]
            rows += [job(name, start=start, seen=end + 5, end=end, node=node)] * (name != "c")
        for tenth in rng.sample(range(3000), 60):
            where = {"node": node, "server_port": rng.choice([443, 8000]), "id": len(rows)}
            rows.append(matched(tenth / 10, took=rng.choice([0, 1, 20, 70]), **where))
    return sorted(rows, key=lambda pair: pair[1]["time"])


def plain_mean(rows, request):
    last = {
        row["uuid"]: row
        for record, row in rows
        if record is GPU_SAMPLES and row["node"] == request["node"] and row["time"] <= request["start"]
    }
    fresh = [row for row in last.values() if request["start"] - row["time"] <= 30 * SECOND]
    values = [row["utilization"] for row in fresh if row["utilization"] is not None]
    too_old = request["time"] - request["start"] > 60 * SECOND
    return pytest.approx(sum(values) / len(values)) if values and not too_old else None


@pytest.mark.parametrize("seed", range(6))
def test_any_batching_and_restarts_give_the_rows_of_a_plain_search(seed):
    rng = random.Random(seed)
    settings = {"telemetry": {"history_s": 60}}
    rows = random_rows(rng)
    at_once = enrich(*rows, site=settings)
    requests = sorted((row for _, row in rows if "client_id" in row), key=lambda row: row["id"])
    assert column(at_once, "gpu_utilization") == [plain_mean(rows, request) for request in requests]

    site = Site.model_validate(settings)
    stage, results, done = EnrichStage(site), [], 0
    while done < len(rows):
        step = rng.randrange(1, 25)
        for batch in batches(rows[done : done + step]):
            stage.feed(batch)
        done += step
        if rng.random() < 0.3:
            state, stage = stage.save(), EnrichStage(site)
            stage.restore(state)
        results += stage.advance(rows[done][1]["time"] - rng.randrange(20) * SECOND if rows[done:] else END)
    assert requests_of(results) == at_once
    for record in (GPU_SAMPLES, ENGINE_SAMPLES, JOBS):
        stored = sum(len(batch.table) for batch in results if batch.record is record)
        assert stored == sum(kind is record for kind, _ in rows)
