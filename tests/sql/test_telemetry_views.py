"""`node_timeline` and `gpu_placement`, on the real engine."""

import random

from hoplens_schemas.record import Batch
from hoplens_schemas.records.gpu import GPU_EVENTS
from hoplens_schemas.records.host import HOST_SAMPLES, PCIE_LINKS, STORAGE_SAMPLES
from hoplens_schemas.records.ports import RNIC_SAMPLES, SWITCH_SAMPLES
from hoplens_schemas.records.request_telemetry import FIELDS
from hoplens_schemas.records.requests import REQUESTS
from tests.support.samples import T0, engine, gpu, job, matched, sample


def request(start, **values):
    row = matched(start, **values)[1]
    return REQUESTS, {name: value for name, value in row.items() if name in REQUESTS.arrow.names}


def insert(store, rows):
    for record in {record for record, _ in rows}:
        store.insert(Batch(record, record.from_rows([row for kind, row in rows if kind is record])))


def test_one_query_shows_a_job_start_beside_retransmissions_queues_and_ttft(store):
    port = {"device": "mlx5_0", "port": 1, "interval_s": 0.5, "rx_bytes": 100}
    disk = {"protocol": "", "kind": "nvme", "read_iops": 10.0}
    insert(
        store,
        [
            gpu(0.1, "a", tensor_active=0.75, throttled=False),
            request(0.2, ttft_ms=100.0),
            request(0.3, kind="probe"),
            job("train", start=1.1, seen=9, end=2.5),
            gpu(1.1, "a", tensor_active=0.25, throttled=True),
            gpu(1.2, "b", tensor_active=0.5),
            sample(GPU_EVENTS, 1.2, uuid="a", xid=31, action="none", source="nvml", onset_known=True),
            sample(RNIC_SAMPLES, 1.0, retransmits=30, **port),
            sample(RNIC_SAMPLES, 1.5, retransmits=10, **port),
            sample(STORAGE_SAMPLES, 1, device="a", read_latency_ms=1.0, queue_depth=8.0, **disk),
            sample(STORAGE_SAMPLES, 1, device="b", read_latency_ms=3.0, queue_depth=2.0, **disk),
            sample(STORAGE_SAMPLES, 1, device="md0", **disk | {"kind": "stacked"}),
            sample(HOST_SAMPLES, 1, cpu_busy=0.5),
            engine(1.0, waiting=4.0, preemptions=1),
            engine(1.5, waiting=6.0, preemptions=2),
            sample(SWITCH_SAMPLES, 1, switch="leaf", port="1", queue="3", queue_bytes=9000.0, drops=7),
            request(1.4, ttft_ms=400.0, retransmits=2),
            request(1.6, ttft_ms=600.0),
        ],
    )
    rows = store.rows(
        "SELECT toUnixTimestamp(time) - {t0:Int64} AS second, * EXCEPT (time, node) FROM node_timeline "
        "WHERE node = 'gpu-1' ORDER BY time",
        {"t0": T0 // 10**9},
    )
    assert [{name: value for name, value in row.items() if value not in (None, [])} for row in rows] == [
        {"second": 0, "requests": 1, "ttft_mean_ms": 100, "ttft_max_ms": 100, "tcp_retransmits": 0}
        | {"tensor_active": 0.75, "gpu_throttled": False},
        {"second": 1, "requests": 2, "ttft_mean_ms": 500, "ttft_max_ms": 600, "tcp_retransmits": 2}
        | {"tensor_active": 0.375, "gpu_throttled": True, "xids": [31], "jobs_started": ["train"]}
        | {"rnic_rx_bytes_per_s": 200, "rnic_retransmits": 40, "cpu_busy": 0.5}
        | {"storage_read_iops": 20, "storage_read_latency_ms": 2, "storage_queue_depth": 8}
        | {"engine_waiting": 5, "preemptions": 3, "switch_queue_bytes": 9000, "switch_drops": 7},
        {"second": 2, "requests": 0, "jobs_ended": ["train"]},
    ]


def test_a_time_range_of_the_timeline_reads_only_that_range(store):
    insert(store, [gpu(day * 86_400, "a") for day in range(5)])
    estimate = f"EXPLAIN ESTIMATE SELECT * FROM node_timeline WHERE time < toDateTime({T0 // 10**9 + 60})"
    assert [(row["table"], row["rows"]) for row in store.rows(estimate) if row["rows"]] == [
        ("gpu_samples_data", 1)
    ]


def test_each_gpu_is_placed_against_its_nearest_nic(store):
    def device(seconds, address, kind, numa_node, *path):
        return sample(PCIE_LINKS, seconds, address=address, kind=kind, numa_node=numa_node, path=list(path))

    insert(
        store,
        [
            device(0, "gone", "rnic", 1, "pci1", "r3"),
            device(30, "n0", "rnic", 0, "pci0", "r0"),
            device(30, "n1", "rnic", 0, "pci0", "r1", "up", "down1"),
            device(30, "g0", "gpu", 0, "pci0", "r1", "up", "down0"),
            device(30, "g1", "gpu", 0, "pci0", "r2"),
            device(30, "g2", "gpu", 1, "pci1", "r4"),
            device(30, "g3", "gpu", None, "pci2"),
        ],
    )
    assert [tuple(row.values()) for row in store.rows("SELECT gpu, nic, distance FROM gpu_placement")] == [
        ("g0", "n1", "same_switch"),
        ("g1", "n0", "same_numa"),
        ("g2", "n0", "cross_numa"),
        ("g3", "n0", "unknown"),
    ]


def test_telemetry_adds_few_bytes_to_a_stored_request(store):
    """Five requests a sample, each sample pure noise."""
    rng = random.Random(1)
    rows = []
    for second in range(1000):
        state = {f.name: rng.random() for f in FIELDS if f.type.sql == "Float32"} | {"jobs": ["serve/llm-0"]}
        for age in rng.sample(range(1000), 5):
            ages = {f.name: age for f in FIELDS if f.name.endswith("_age_ms")}
            rows.append(request(second + age / 1000, **state, **ages))
    store.client.command("ALTER TABLE requests_data MODIFY SETTING min_bytes_for_wide_part = 0")
    insert(store, rows)
    [stored] = store.rows(
        "SELECT sum(column_data_compressed_bytes) AS bytes FROM system.parts_columns "
        "WHERE table = 'requests_data' AND active AND has({names:Array(String)}, column)",
        {"names": [field.name for field in FIELDS]},
    )
    assert 5 < stored["bytes"] / len(rows) < 30
