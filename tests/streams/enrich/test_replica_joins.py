"""A request's GPU and engine columns are its own replica's."""

from tests.streams.enrich.test_telemetry_joins import column, enrich
from tests.support.samples import engine, gpu, job, matched


def pod(name, gpus=1, uid=None):
    record, row = job(name, start=1, seen=4)
    return record, row | {"scheduler": "kubernetes", "gpus": gpus, "uid": uid}


def served_by(*replicas):
    requests = (matched(10 + number) for number in range(len(replicas)))
    return [(record, row | {"replica": name}) for (record, row), name in zip(requests, replicas, strict=True)]


def test_pod_gets_the_gpus_that_name_it_or_its_uid():
    rows = enrich(
        gpu(9, "0", utilization=1.0, jobs=["ns/a"]),
        gpu(9, "1", utilization=0.5, jobs=["ns/a", "ns/shares"]),
        gpu(9, "2", utilization=0.25, jobs=["1111-2222"], throttled=True),
        gpu(9, "3", utilization=0.25),
        pod("ns/b", uid="1111-2222"),
        pod("ns/unseen"),
        *served_by("ns/a", "ns/shares", "ns/b", "ns/unseen", "10.0.0.1:8000", "ns/not-yet-listed"),
    )
    assert column(rows, "gpu_utilization") == [0.75, 0.5, 0.25, None, 0.5, None]
    assert column(rows, "gpu_throttled") == [None, None, True, None, True, None]


def test_pod_that_holds_all_of_its_nodes_gpus_needs_no_labels():
    samples = gpu(9, "0", utilization=1.0), gpu(9, "1", utilization=0.5)
    assert column(enrich(*samples, pod("ns/a", 2), *served_by("ns/a")), "gpu_utilization") == [0.75]
    assert column(enrich(*samples, pod("ns/a", 1), *served_by("ns/a")), "gpu_age_ms") == [None]


def test_pods_on_one_port_each_get_their_own_engine_and_never_a_neighbours():
    rows = enrich(
        engine(9, instance="a", replica="ns/a", port=8000, waiting=1),
        engine(9, instance="b", replica="ns/b", port=8000, waiting=20),
        *map(pod, ("ns/a", "ns/b", "ns/unscraped")),
        *served_by("ns/a", "ns/b", "ns/unscraped", "ns/not-yet-listed", None),
    )
    assert column(rows, "engine_waiting") == [1, 20, None, None, None]


def test_nodes_only_pod_gets_an_engine_that_names_no_pod():
    assert column(enrich(engine(9, waiting=3), pod("ns/a"), *served_by("ns/a")), "engine_waiting") == [3]


def test_replica_behind_a_gateway_gets_the_engine_on_its_own_port():
    engines = [engine(9, instance=str(port), port=port, waiting=port - 9000) for port in (9001, 9002)]
    rows = enrich(*engines, *served_by("10.0.0.1:9002", "[fd00::1]:9001", None))
    assert column(rows, "engine_waiting") == [2, 1, 3]


def test_replica_gets_the_gpus_that_the_site_gives_it():
    replicas = {"a": {"endpoints": "10.0.0.1:1", "gpus": [0, "GPU-y"]}, "b": {"endpoints": "10.0.0.1:2"}}
    site = {"nodes": {"gpu-1": {"addresses": "10.0.0.1"}}, "replicas": replicas}
    samples = [gpu(9, f"GPU-{name}", gpu_index=at, utilization=at / 4) for at, name in enumerate("xyz")]
    assert column(enrich(*samples, *served_by("a", "b"), site=site), "gpu_utilization") == [0.125, 0.25]
