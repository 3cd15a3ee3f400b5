"""What a worker shows Prometheus, for rows whose answers are known."""

import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import ATTEMPTS, REQUESTS
from hoplens_streams.export import series
from hoplens_streams.export.incidents import IncidentMetrics
from hoplens_streams.export.requests import RequestMetrics
from hoplens_streams.worker.repeats import Repeats
from tests.support import needs, story
from tests.support.story import ERROR, batch, request

TTFT, DURATION = "gen_ai_server_time_to_first_token_seconds", "gen_ai_server_request_duration_seconds"


def samples(collector, name, **labels):
    every = (sample for family in collector.collect() for sample in family.samples)
    return [s for s in every if s.name == name and labels.items() <= s.labels.items()]


def total(collector, name, **labels):
    return sum(sample.value for sample in samples(collector, name, **labels))


def counted(*rows):
    metrics = RequestMetrics()
    metrics.add(batch("requests", [request(0, number, **row) for number, row in enumerate(rows)]))
    return metrics


def test_metrics_agree_with_the_store_and_pass_prometheus_own_check(store):
    story.tell(store, time.time_ns() - 600 * SECOND)
    metrics, gauges, registry = RequestMetrics(), IncidentMetrics(store, lambda: True), CollectorRegistry()
    for record in (REQUESTS, ATTEMPTS):
        table = record.conform(store.arrow(f"SELECT * FROM {record.name}"))
        for first in range(0, len(table), 500):
            metrics.add(Batch(record, table.slice(first, 500)))
        query = f"SELECT model AS gen_ai_request_model, replica, outcome, count() AS n FROM {record.name}"
        for labels in store.rows(f"{query} GROUP BY ALL"):
            assert labels.pop("n") == total(metrics, f"hoplens_{record.name}_total", **labels)
    query = "SELECT replica, countIf(ttft_ms <= 250) AS fast, count() AS n, sum(ttft_ms) / 1000 AS seconds"
    for row in store.rows(f"{query} FROM answered_requests GROUP BY replica"):
        own = {"replica": row["replica"]}
        assert total(metrics, f"{TTFT}_bucket", le="0.25", **own) == row["fast"]
        assert total(metrics, f"{TTFT}_count", **own) == row["n"]
        hops = total(metrics, "hoplens_hop_seconds_sum", **own)
        hops -= total(metrics, "hoplens_hop_seconds_sum", hop="queue", **own)
        assert total(metrics, f"{TTFT}_sum", **own) == pytest.approx(row["seconds"]) == hops
    assert samples(metrics, "hoplens_hop_seconds_count", hop="switch") == []

    gauges.refresh()
    (opened,) = samples(gauges, "hoplens_incident_open")
    assert {"incident": str(story.SLOW), "replica": "a-0"}.items() <= opened.labels.items()
    assert total(gauges, "hoplens_budget_left_ratio", gen_ai_request_model="atlas") == 0.25
    assert [(s.labels["window"], s.value) for s in samples(gauges, "hoplens_burn_rate")] == [("5m", 6)]
    registry.register(metrics)
    registry.register(gauges)
    lint = subprocess.run(
        [needs.program("promtool"), "check", "metrics"], input=generate_latest(registry), capture_output=True
    )
    assert (lint.returncode, lint.stderr) == (0, b"")


def test_errors_are_no_fast_answers_and_probes_are_no_requests():
    metrics = counted(
        {"cluster_ms": 90, "route": "/v1/chat/completions"},
        {"kind": "probe"},
        ERROR | {"ttft_ms": 2},
        {"outcome": "client_error", "cluster_ms": 1},
        {"outcome": "unknown", "failed": None, "cluster_ms": 9e6},
    )
    failed = [total(metrics, "hoplens_requests_total", failed=own) for own in ("false", "true", "unknown")]
    assert failed == [2, 1, 1]
    assert [total(metrics, f"{TTFT}_bucket", le=le) for le in ("0.08", "0.1", "80.0", "+Inf")] == [0, 1, 1, 2]
    assert [
        (s.labels["gen_ai_operation_name"], s.labels.get("error_type"))
        for s in samples(metrics, f"{DURATION}_count")
    ] == [("chat", None), ("", "server_error")]
    assert [s.value for s in samples(metrics, "hoplens_requests_total", outcome="refused")] == [0, 0]


def test_an_attempt_that_is_amended_counts_once():
    metrics, refused = RequestMetrics(), {"outcome": "refused", "failed": True}
    metrics.add(batch("attempts", [(0, refused), (0, refused | {"amends": True}), (1, {"kind": "probe"})]))
    metrics.add(batch("attempts", []))
    assert total(metrics, "hoplens_attempts_total") == 1


def test_label_sets_are_bounded_and_expire_and_the_total_stays_right(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(series, "time", clock)
    monkeypatch.setattr(series, "MAX_LABEL_SETS", 3)
    metrics = counted(*({"replica": f"r-{number % 10}"} for number in range(20)))

    def replicas():
        return {
            s.labels["replica"]: s.value for s in samples(metrics, "hoplens_requests_total", outcome="ok")
        }

    assert sorted(replicas().values()) == [2, 2, 2, 14]
    assert replicas()["_OTHER"] == total(metrics, "hoplens_export_overflow_rows_total") == 14
    stays = min(replicas().keys() - {"_OTHER"})
    for now, replica in ((series.EXPIRES_S - 1, stays), (series.EXPIRES_S + 1, "new")):
        clock.monotonic = lambda now=now: now
        metrics.add(batch("requests", [request(0, 1, replica=replica)]))
    assert replicas() == {stays: 3, "new": 1}
    clock.monotonic = lambda: 9e9
    assert replicas() == {}


def test_a_replayed_request_is_not_handed_on_again(store):
    ids = np.random.default_rng(0).integers(0, 2**64, 9, np.uint64).tolist()
    rows = [request(second, number) for second, number in enumerate(ids)]
    assert len(Repeats(store).without(batch("requests", rows)).table) == 9
    store.insert(batch("requests", rows[:6]))
    assert Repeats(store).without(batch("requests", rows[2:])).table["id"].to_pylist() == ids[6:]


def test_incidents_show_on_one_worker_outlast_an_outage_and_end_with_their_rows(store, monkeypatch):
    leads = [True]
    gauges, now_ns = IncidentMetrics(store, lambda: leads[0]), time.time_ns()

    def shown(name):
        gauges.refresh()
        return {s.labels.get("incident") or s.labels["replica"]: s.value for s in samples(gauges, name)}

    both = {
        "id": 1,
        "replicas": ["a", "b"],
        "silenced_until": now_ns + 600 * SECOND,
        "acknowledged_by": "kim",
    }
    one = {"id": 2, "replicas": ["a"], "silenced_until": now_ns - SECOND}
    story.put(store, "incidents", [(0, both), (0, one)])
    assert shown("hoplens_incident_silenced") == shown("hoplens_incident_acknowledged") == {"1": 1, "2": 0}
    assert shown("hoplens_replica_incidents") == {"a": 2, "b": 1}
    story.put(store, "incidents", [(0, one | {"revision": 2, "end": now_ns})])
    assert shown("hoplens_incident_open") == {"1": 1}
    with monkeypatch.context() as away:
        away.setattr(store, "rows", lambda _: store.arrow("SELECT throwIf(1)"))
        assert shown("hoplens_incident_open") == {"1": 1}
    leads[0] = False
    assert gauges.collect() == []

    # As after a start with fresh state, which will never resolve it.
    leads[0] = True
    store.client.command(
        "ALTER TABLE incidents_data UPDATE ingested = now() - 3600 WHERE 1 SETTINGS mutations_sync = 1"
    )
    assert shown("hoplens_incident_open") == {"1": 1}
    story.put(store, "requests", [request(-1, 1)], now_ns)
    assert shown("hoplens_incident_open") == {}
