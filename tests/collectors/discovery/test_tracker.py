"""From changes of objects to rows."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from hoplens_collectors.discovery import tracker as module
from hoplens_collectors.discovery.objects import READERS
from hoplens_collectors.discovery.tracker import Tracker
from hoplens_schemas.records.discovery import ENDPOINTS, POD_EVENTS
from hoplens_streams.discovery import Discovery
from tests.support.pods import deleted, pod, ready, stopped
from tests.support.samples import at


class Cluster:
    def __init__(self, *objects):
        self.tracker, self.events = Tracker(), []
        self.first = self.step(0, *objects)

    def step(self, second, *objects, gone=(), **options):
        """Returns the rows of `endpoints` that are pods'."""
        for found in objects:
            self.tracker.put(found["kind"], READERS[found["kind"]](found))
        for name in gone:
            self.tracker.remove("Pod", f"serving/{name}")
        rows = self.tracker.rows(at(second), **options)
        self.events += [(second, row["event"]) for record, row in rows if record is POD_EVENTS]
        return [row for record, row in rows if record is ENDPOINTS and row["role"] != "node"]


def test_first_list_gives_addresses_and_no_events():
    cluster = Cluster(pod("a", containerStatuses=stopped(-5, 137, "OOMKilled", "lastState")))
    assert [(row["address"], row["name"], row["service"]) for row in cluster.first] == [
        ("10.244.0.5", "serving/a", "serving/chat")
    ]
    assert (cluster.step(20), cluster.events) == ([], [])


def test_addresses_are_repeated_only_while_the_api_server_vouches_for_them():
    cluster = Cluster(pod("a"))
    assert cluster.step(120, current=False) == []
    assert [row["expires"] for row in cluster.step(121)] == [at(121 + 360)]


def test_one_crash_is_one_event():
    cluster = Cluster(pod("a"))
    cluster.step(5, pod("a", conditions=ready(False, 5), containerStatuses=stopped(5, 1)))
    cluster.step(6, pod("a", conditions=ready(False, 5), containerStatuses=stopped(5, 1, state="lastState")))
    cluster.step(9, pod("a", conditions=ready(True, 9), containerStatuses=stopped(5, 1, state="lastState")))
    assert cluster.events == [(5, "not_ready"), (5, "restarted"), (9, "ready")]


def test_deleted_pod_ends_in_good_order_even_if_it_is_killed_after_its_grace():
    cluster, going = Cluster(pod("a")), {"metadata": deleted(5), "conditions": ready(False, 6)}
    cluster.step(5, pod("a", **going))
    cluster.step(8, pod("a", **going, containerStatuses=stopped(8, 137)))
    (row,) = cluster.step(9, pod("a", **going, containerStatuses=stopped(8, 137), phase="Failed"))
    cluster.step(9.5, gone=["a"])
    assert (cluster.events, row["end"]) == ([(5, "terminating"), (9, "ended")], at(9))


@pytest.mark.parametrize(("reason", "event"), [("Evicted", "evicted"), ("NodeLost", "failed")])
def test_pod_that_is_lost_does_not_end_in_good_order(reason, event):
    cluster = Cluster(pod("a"))
    cluster.step(5, pod("a", phase="Failed", reason=reason))
    assert cluster.events == [(5, event)]


def test_scaling_shows_once_it_lasts_and_a_pod_that_is_replaced_is_none():
    cluster = Cluster(pod("a"))
    for second in range(1, 200):
        changes = {
            10: [pod("b", "10.244.0.6", start=10, conditions=[])],
            50: [pod("b", "10.244.0.6", start=10, metadata=deleted(50))],
            82: [pod("b", "10.244.0.7", start=82, conditions=[])],
        }
        cluster.step(second, *changes.get(second, ()), gone=["b"] * (second in (80, 120)))
    assert [event for event in cluster.events if "scaled" in event[1]] == [
        (19, "scaled_up"),
        (129, "scaled_down"),
    ]


def test_rollout_shows_even_if_the_old_pods_went_first():
    cluster = Cluster(pod("a"))
    cluster.step(1, gone=["a"])
    cluster.step(3, pod("b", start=3, version="v2", conditions=[]))
    cluster.step(60)
    assert cluster.events == [(1, "ended"), (3, "rollout")]


def test_pod_keeps_its_service_and_workload_when_it_is_taken_out():
    def members(service, *names, **labels):
        metadata = {"name": f"{service}-x", "namespace": "serving"}
        metadata["labels"] = {"kubernetes.io/service-name": service} | labels
        endpoints = [{"targetRef": {"kind": "Pod", "name": name}} for name in names]
        return {"kind": "EndpointSlice", "metadata": metadata, "endpoints": endpoints}

    others = members("a-headless", "a", **{"service.kubernetes.io/headless": ""}), members("a-metrics", "a")
    cluster = Cluster(pod("a"), members("llm", "a"), *others)
    assert cluster.first[0]["service"] == "serving/llm"
    emptied = [members(name) for name in ("llm", "a-headless", "a-metrics")]
    assert cluster.step(1, pod("a", metadata={"ownerReferences": []}), *emptied) == []


def test_host_network_host_ports_and_both_address_families():
    cluster = Cluster(
        pod("a", "10.0.0.1", spec={"hostNetwork": True}, main={"args": ["--port", "8001"]}),
        pod("b", podIPs=[{"ip": "10.244.0.5"}, {"ip": "FD00:0::5"}], main={"ports": [{"hostPort": 81}]}),
    )
    assert {(row["address"], row["port"]): row["name"][-1] for row in cluster.first} == {
        ("10.0.0.1", 8001): "a",
        ("10.244.0.5", 0): "b",
        ("fd00::5", 0): "b",
        ("10.0.0.1", 81): "b",
    }


def test_objects_past_the_limit_are_left_out(monkeypatch):
    monkeypatch.setattr(module, "MAX_OBJECTS", 1)
    assert [row["name"] for row in Cluster(pod("a"), pod("b", "10.244.0.6")).first] == ["serving/a"]


@pytest.mark.parametrize("seed", range(3))
def test_look_up_names_the_pod_that_had_each_address_through_any_churn(seed):
    rng, cluster, known = random.Random(seed), Cluster(), Discovery(Counter())
    holders, truth = {}, []
    for second in range(7, 2000, 7):
        address, changes, gone = f"10.244.0.{rng.randrange(4)}", [], []
        if old := holders.pop(address, None):
            # A pod that has ended keeps its address in its status.
            ended = pod(f"p{old}", address, start=old, phase="Succeeded")
            changes, gone = ([ended], []) if rng.random() < 0.5 else ([], [f"p{old}"])
        if rng.random() < 0.7:
            holders[address] = second
            changes.append(pod(f"p{second}", address, start=second))
        rows = cluster.step(second, *changes, gone=gone)
        known.feed(ENDPOINTS.from_rows(row | {"time": at(second)} for row in rows))
        truth += [(address, at(second + 1), f"serving/p{start}") for address, start in holders.items()]
    addresses, times, names = zip(*truth, strict=True)
    found = known.at(pa.array(addresses), np.full(len(times), 8000), np.array(times))
    assert (found["name"].to_pylist(), set(found["state"].to_pylist())) == (list(names), {"ready"})
