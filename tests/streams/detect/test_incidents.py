import random

import pytest

from hoplens_schemas.records.bursts import MICROBURSTS
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.engines import ENGINE_SAMPLES, JOBS
from hoplens_schemas.records.fabric import PFC_PAUSES, ROCE_FLOWS
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES, PCIE_LINKS
from hoplens_schemas.records.incidents import CAUSES, HOPS, SILENCES
from hoplens_schemas.records.ports import RNIC_SAMPLES, SWITCH_SAMPLES
from hoplens_schemas.records.storage_ops import STORAGE_OPS
from hoplens_streams.detect import causes
from tests.support.detect import at, batch, detect, during, incidents, requests, rows_of, samples

SLOW = {"cluster_ms": 1000}


def verdicts(*batches):
    return [(row["hop"], row["cause"], row["nodes"]) for row in incidents(*batches)]


def test_every_cause_is_published_and_has_a_next_step():
    assert set(causes.CAUSES) == set(CAUSES) >= {signal.cause for signal in causes.SIGNALS.values()}
    assert {signal.hop for signal in causes.SIGNALS.values()} == {*HOPS, None}


def test_one_fault_on_three_nodes_is_one_incident_that_opens_updates_and_resolves():
    rows = rows_of("incidents", detect(requests(400, during(100, 250, {"switch_ms": 80}), nodes="abc")))
    assert len({(row["id"], row["start"]) for row in rows}) == 1
    assert [row["state"] for row in rows] == ["opened", "updated", "updated", "resolved"]
    assert [row["revision"] for row in rows] == [1, 2, 3, 4]
    assert [row["end"] for row in rows] == [None, None, None, at(249)]
    first, last = rows[0], rows[-1]
    assert (first["start"], first["opened"]) == (at(100), at(110))
    assert (last["resolution"], last["node"], last["nodes"], last["fleet_nodes"]) == (
        "recovered",
        None,
        [*"abc"],
        3,
    )
    assert (last["affected_requests"], last["affected_clients"]) == (450, 5)
    assert last["evidence"] == ["c: the way between the edge and cluster taps takes 80 ms, usually 0.1 ms"]
    assert first["summary"].startswith("TTFT on a, b, c rose from ")
    assert first["observed_wait_ms"] - first["baseline_wait_ms"] == pytest.approx(80, abs=30)
    assert last["observed_wait_ms"] - last["baseline_wait_ms"] == pytest.approx(80, abs=10)
    assert f"from {last['baseline_wait_ms']:.0f} to {last['observed_wait_ms']:.0f} ms" in last["summary"]


@pytest.mark.parametrize(
    ("fields", "hop", "cause"),
    [
        ({"client_network_ms": 60}, "client_network", "client_network"),
        ({"gateway_ms": 60}, "gateway", "gateway"),
        (SLOW, "cluster", "unknown"),
    ],
)
def test_requests_alone_give_the_hop_and_only_the_node_that_suffers(fields, hop, cause):
    change = during(60, 120, fields, "b", otherwise={"gateway_ms": 1})
    assert verdicts(requests(120, change, nodes="ab")) == [(hop, cause, ["b"])]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(during(100, 200, {"switch_ms": 5}), id="a delay that hardly adds to the wait"),
        pytest.param(
            lambda t, _: {"switch_ms": 15 if t % 5 == 0 else 11} if t > 100 else {},
            id="a delay that is over the limit only now and then",
        ),
        pytest.param(during(100, 108, SLOW), id="a short queue"),
        pytest.param(during(100, 200, {"request_bytes": 9000, "cluster_ms": 2500}), id="longer prompts"),
        pytest.param(
            during(100, 200, {"client_id": "far", "client_network_ms": 200}), id="a new, far client"
        ),
        pytest.param(during(100, 200, {"status": 404, "cluster_ms": 2}), id="the client's own errors"),
        pytest.param(
            lambda t, _: {"client_network_ms": 90} if t > 100 and t % 5 == 0 else {}, id="one bad line"
        ),
    ],
)
def test_no_incident_for(change):
    assert verdicts(requests(200, change)) == []


@pytest.mark.parametrize("clients", [1, 50])
@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda rng: 10 + rng.expovariate(1 / 25), id="wireless"),
        pytest.param(lambda rng: rng.choice((8, 25, 80, 150)), id="near and far behind one address"),
    ],
)
def test_round_trips_that_always_scatter_are_no_incident_until_they_rise(draw, clients):
    rng = random.Random(3)

    def change(t, _):
        return {"client_network_ms": draw(rng) + 200 * (t >= 600)}

    (found,) = incidents(requests(660, change, nodes="ab", clients=clients))
    assert found["cause"] == "client_network"
    assert at(600) < found["opened"] <= at(620)


def test_one_scattering_line_does_not_hide_a_fault_of_all():
    rng = random.Random(3)

    def change(t, _):
        return {"client_network_ms": 2 + rng.uniform(0, 300) * (t % 5 == 0) + 40 * (t >= 300)}

    (found,) = incidents(requests(360, change))
    assert found["cause"] == "client_network"
    assert found["opened"] > at(300)


@pytest.mark.parametrize("onset_s", [100, 101, 102, 103, 104])
def test_eight_slow_requests_are_enough_wherever_the_step_falls(onset_s):
    given = requests(onset_s + 8, during(onset_s, 200, {"switch_ms": 80}))
    assert verdicts(given) == [("switch", "switch_delay", ["a"])]


def test_a_surge_of_requests_excuses_slowness_only_for_a_while():
    def surge(until_s):
        return requests(1200), requests(until_s, lambda t, node: SLOW, every_s=0.25, since_s=1200)

    assert verdicts(*surge(1260)) == []
    assert verdicts(*surge(1500)) == [("cluster", "unknown", ["a"])]


@pytest.mark.parametrize(
    ("record", "usual", "faulty", "cause", "alone"),
    [
        (
            GPU_SAMPLES,
            {"throttled": False},
            {"throttled": True, "throttle_reasons": ["hardware_thermal"]},
            "gpu_throttling",
            True,
        ),
        (
            GPU_SAMPLES,
            {"throttled": True, "throttle_reasons": ["power_cap"], "sm_clock_mhz": 1750},
            {"throttled": True, "throttle_reasons": ["power_cap"], "sm_clock_mhz": 900},
            "gpu_throttling",
            False,
        ),
        (GPU_SAMPLES, {"utilization": 0.5}, {"utilization": 1}, "gpu_saturation", False),
        (
            GPU_SAMPLES,
            {"pcie_width": 16, "pcie_max_width": 16},
            {"pcie_width": 8, "pcie_max_width": 16},
            "pcie_bottleneck",
            True,
        ),
        (ENGINE_SAMPLES, {"preemptions": 0}, {"preemptions": 4}, "kv_thrash", True),
        (
            ENGINE_SAMPLES,
            {"queue_ms": 1, "request_ms": 900},
            {"queue_ms": 1400, "request_ms": 2300},
            "engine_queueing",
            False,
        ),
        (HOST_SAMPLES, {"cpu_pressure": 0.01}, {"cpu_pressure": 0.6}, "cpu_starvation", True),
        (RNIC_SAMPLES, {"cnps_handled": 10}, {"cnps_handled": 50_000}, "rnic_congestion", True),
        (RNIC_SAMPLES, {"rx_pause_us": 0}, {"rx_pause_us": 2_000_000}, "pfc_storm", True),
        (RNIC_SAMPLES, {"symbol_errors": 0}, {"symbol_errors": 100}, "link_errors", True),
        (RNIC_SAMPLES, {"state": "active"}, {"state": "down"}, "link_down", True),
    ],
)
def test_a_layer_names_the_cause_and_slow_requests_raise_the_confidence(record, usual, faulty, cause, alone):
    layer = samples(record, 160, during(100, 160, faulty, otherwise=usual))
    (felt,) = incidents(layer, requests(160, during(100, 160, SLOW)))
    assert (felt["hop"], felt["cause"], felt["node"]) == ("cluster", cause, "a")
    unfelt = incidents(layer, requests(160))
    assert [(row["cause"], row["confidence"] < felt["confidence"]) for row in unfelt] == [
        (cause, True)
    ] * alone
    assert verdicts(samples(record, 160, lambda t, node: faulty), requests(160)) == []


def test_one_tenant_s_rejections_are_its_own_errors_and_no_overload():
    def change(t, _):
        limited = t % 3 == 0
        return {
            "tenant": "acme" if limited else "other",
            "outcome": "rejected" if limited and t >= 100 else "ok",
        }

    (row,) = incidents(requests(250, change))
    assert (row["cause"], row["tenant"], row["replicas"]) == ("errors", "acme", [])


def test_different_faults_on_two_nodes_are_two_incidents():
    starved = during(100, 160, {"cpu_pressure": 0.7}, "a", otherwise={"cpu_pressure": 0})
    given = samples(HOST_SAMPLES, 160, starved, "ab"), requests(160, during(100, 160, SLOW), nodes="ab")
    assert verdicts(*given) == [("cluster", "cpu_starvation", ["a"]), ("cluster", "unknown", ["b"])]


@pytest.mark.parametrize(("start_s", "cause"), [(98, "job_started"), (10, "gpu_saturation")])
def test_a_job_is_blamed_only_if_it_started_with_the_trouble(start_s, cause):
    job = batch(JOBS, [{"time": start_s, "start": start_s, "node": "a", "id": "77", "name": "train"}])
    gpus = samples(GPU_SAMPLES, 160, during(100, 160, {"utilization": 1}, otherwise={"utilization": 0.3}))
    assert verdicts(job, gpus, requests(160, during(100, 160, SLOW))) == [("cluster", cause, ["a"])]


def test_a_job_s_incident_lasts_through_a_lull_in_slow_requests_and_ends_with_the_job():
    job = {"start": 98, "node": "a", "id": "77", "name": "train"}
    jobs = batch(JOBS, [job | {"time": 98}, job | {"time": 400, "end": 400}])
    gpus = samples(GPU_SAMPLES, 520, during(100, 400, {"utilization": 1}, otherwise={"utilization": 0.3}))
    (row,) = incidents(
        jobs, gpus, requests(520, lambda t, _: SLOW if 100 <= t < 160 or 300 <= t < 400 else {})
    )
    assert (row["cause"], row["resolution"]) == ("job_started", "recovered")
    assert at(390) <= row["end"] <= at(400)


def test_a_busy_gpu_at_its_usual_power_cap_is_not_throttled():
    def gpus(t, _):
        capped = {"throttled": True, "throttle_reasons": ["power_cap"], "sm_clock_mhz": 1750}
        return capped if t % 40 == 0 or t >= 600 else {"throttled": False, "sm_clock_mhz": 1980}

    given = samples(GPU_SAMPLES, 700, gpus), requests(700, during(600, 700, SLOW), since_s=500)
    assert verdicts(*given) == [("cluster", "unknown", ["a"])]


def test_a_misplaced_rnic_is_ranked_but_is_not_the_verdict():
    places = [
        {"time": 1, "node": "a", "kind": kind, "numa_node": n} for n, kind in enumerate(("gpu", "rnic"))
    ]
    (row,) = incidents(batch(PCIE_LINKS, places), requests(160, during(100, 160, SLOW)))
    assert row["causes"] == ["unknown", "numa_bottleneck"]


@pytest.mark.parametrize(("slow", "found"), [(SLOW, [("cluster", "numa_bottleneck", ["a"])]), ({}, [])])
def test_numa_is_the_verdict_when_traffic_moves_to_a_far_rnic_and_requests_suffer(slow, found):
    devices = (("gpu", "GPU-1", 0), ("rnic", "near", 0), ("rnic", "far", 1))
    places = [
        {"time": 1, "node": "a", "address": n, "kind": k, "name": n, "numa_node": at} for k, n, at in devices
    ]
    traffic = [
        {
            "time": t,
            "node": "a",
            "device": name,
            "rx_bytes": 10**9 * ((name == "far") == (t >= 100)),
            "tx_bytes": 0,
        }
        for t in range(0, 160, 5)
        for name in ("near", "far")
    ]
    given = batch(PCIE_LINKS, places), batch(RNIC_SAMPLES, traffic), requests(160, during(100, 160, slow))
    assert verdicts(*given) == found


def test_refused_rdma_accesses_are_put_on_the_node_whose_memory_was_asked_for():
    naks = {"time": 1, "source_ip": "10.0.0.1", "destination_ip": "10.0.0.66", "access_errors": 9}
    (row,) = incidents(batch(ROCE_FLOWS, [naks]))
    assert row["evidence"] == ["10.0.0.1: 9 RDMA accesses from 10.0.0.66 were refused"]


def test_the_workers_word_that_all_are_silent_is_an_incident_until_rows_come_again():
    given = requests(100), batch(SILENCES, [{"time": 102}])
    assert [(r["scope"], r["cause"], r["resolution"]) for r in incidents(*given)] == [
        ("monitoring", "dead_collector", "input_ended")
    ]
    assert [row["resolution"] for row in incidents(*given, requests(400, since_s=300))] == ["recovered"]


def xid(**fields):
    row = {"time": 20, "node": "a", "uuid": "g", "xid": 79, "action": "restart_machine", "onset_known": True}
    return batch(GPU_EVENTS, [row | fields])


def test_an_xid_needs_no_baseline_and_is_over_only_when_the_node_answers_again():
    assert [(r["cause"], r["opened"], r["resolution"]) for r in incidents(xid(), requests(200))] == [
        ("xid", at(25), "recovered")
    ]
    assert [r["resolution"] for r in incidents(xid(), requests(2000, nodes="b", every_s=10))] == ["no_data"]
    assert incidents(xid(onset_known=False)) == incidents(xid(action="restart_application")) == []


def test_an_xid_lasts_until_its_own_gpu_works_again_though_the_node_serves():
    def gpu(uuid, utilization):
        return samples(GPU_SAMPLES, 400, lambda t, node: {"uuid": uuid, "utilization": utilization(t)})

    gpus = gpu("GPU-1", lambda t: 0.5 * (not 20 <= t < 300)), gpu("GPU-2", lambda t: 0.5)
    (row,) = incidents(xid(uuid="GPU-1"), *gpus, requests(400))
    assert (row["cause"], row["resolution"], row["end"]) == ("xid", "recovered", at(295))


def connections(edge, cluster):
    flow = {
        "time": 10,
        "start": 1,
        "end": 9,
        "client_ip": "10.0.0.9",
        "server_ip": "10.0.0.1",
        "packets": 200,
    }
    sides = (("edge", edge), ("cluster", cluster))
    return batch(CONNECTIONS, [flow | {"role": role, "retransmits": 5, count: 5} for role, count in sides])


def test_only_loss_between_the_taps_is_the_switch_s():
    between = [("switch", "switch_loss", [])]
    assert verdicts(connections("client_repeats", "client_refills")) == between
    assert verdicts(connections("server_refills", "server_repeats")) == between
    assert verdicts(connections("client_refills", "client_refills")) == []
    assert verdicts(connections("server_repeats", "server_repeats")) == []


def test_a_lossy_tap_is_a_monitoring_fault_and_its_loss_is_not_blamed_on_the_switch():
    tap = batch(
        CAPTURES, [{"time": t, "tap": "cluster", "frames": 1000, "dropped": 30} for t in range(-20, 20)]
    )
    (row,) = incidents(tap, connections("client_repeats", "client_refills"))
    assert (row["scope"], row["hop"], row["cause"]) == ("monitoring", None, "lossy_tap")


def test_a_tap_that_sees_one_direction_is_a_monitoring_fault_and_no_failure_is_believed():
    tap = batch(
        CAPTURES, [{"time": t, "tap": "edge", "frames": 50, "one_way_frames": 50} for t in range(120)]
    )
    unanswered = requests(120, lambda t, node: {"outcome": "timeout", "cluster_ms": None})
    assert verdicts(unanswered) == [("cluster", "errors", ["a"])]
    assert verdicts(tap, unanswered) == [(None, "one_way_tap", [])]


def test_a_silent_collector_or_tap_is_a_monitoring_fault():
    hosts = samples(HOST_SAMPLES, 300, lambda t, node: None if node == "b" and 100 < t < 200 else {}, "ab")
    (row,) = incidents(hosts)
    assert (row["scope"], row["cause"], row["node"], row["resolution"]) == (
        "monitoring",
        "dead_collector",
        "b",
        "recovered",
    )
    tap = batch(CAPTURES, [{"time": t, "tap": "cluster", "frames": 100} for t in range(60)])
    assert verdicts(tap, requests(150)) == [(None, "dead_collector", [])]
    assert verdicts(tap, requests(60), samples(HOST_SAMPLES, 300, lambda t, node: {})) == []


def test_other_plain_and_wire_faults():
    def found(record, rows):
        return [(row["hop"], row["cause"]) for row in incidents(batch(record, rows))]

    burst = {"time": 1, "start": 1, "port": "10.0.0.1", "retransmits": 40}
    assert found(MICROBURSTS, [burst]) == [("switch", "microburst")]
    assert found(MICROBURSTS, [burst | {"incast": True}]) == [("switch", "incast")]
    assert found(MICROBURSTS, [burst | {"retransmits": 0}]) == []
    spoofed = {"time": 1, "destination_ip": "10.0.0.1", "foreign_packets": 9}
    assert found(ROCE_FLOWS, [spoofed]) == [("cluster", "rdma_security")]
    assert found(PFC_PAUSES, [{"time": t, "pauses": 9000} for t in range(20)]) == [("cluster", "pfc_storm")]
    drops = [{"time": t, "interval_s": 5, "drops": 900 * (t > 90)} for t in range(0, 130, 5)]
    assert found(SWITCH_SAMPLES, drops) == [("switch", "switch_loss")]


def test_storage_is_judged_by_the_size_of_its_reads():
    def reads(size, added_ms):
        sizes = {t: size if t >= 100 else 10**5 * (1 + t % 9) for t in range(160)}
        rows = [
            {"time": t, "start": t, "node": "a", "store": "kv", "operation": "read", "bytes": n}
            | {"latency_ms": 2 + n / 10**4 + added_ms * (t >= 100)}
            for t, n in sizes.items()
        ]
        return batch(STORAGE_OPS, rows)

    assert verdicts(reads(10**7, 0), requests(160)) == []
    (row,) = incidents(reads(10**5, 300), requests(160))
    assert row["evidence"] == ["a: storage reads from kv take 312 ms, usually 12 ms"]
