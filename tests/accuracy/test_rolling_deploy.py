"""A real rolling deploy, captured on each node and analyzed with no site file.

`python -m benchmarks.rolling_deploy` made the recording.
"""

import json
import lzma

import pytest

from hoplens import analyze
from hoplens_sql.store import Store
from tests.support.needs import ROOT

RECORDING = ROOT / "tests/recordings/rolling-deploy"
TRUTH = json.loads(lzma.decompress((RECORDING / "truth.json.xz").read_bytes()))
SOURCES = {"watched": ["discovery.hoplens"], "listed": ["before.json", "after.json"]}


@pytest.fixture(scope="module", params=SOURCES)
def analyzed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    for name in SOURCES[request.param]:
        (folder / name).write_bytes(lzma.decompress((RECORDING / f"{name}.xz").read_bytes()))
    taps = {f"node.{node}": RECORDING / f"{node}.pcap.xz" for node in ("node-1", "node-2")}
    analyze(taps=taps, telemetry=[folder / name for name in SOURCES[request.param]], db=folder / "db")
    with Store(folder / "db") as store:
        store.watched = request.param == "watched"
        yield store


def test_each_request_is_counted_once_with_its_pod_model_version_and_tenant(analyzed):
    # A client was stopped before it had noted its last request.
    until_ns = max(asked["start_ns"] for asked in TRUTH["requests"]) + 10**8
    rows = analyzed.rows(
        "SELECT * EXCEPT (start, end, time), toUnixTimestamp64Nano(start) AS start_ns "
        f"FROM requests WHERE kind != 'probe' AND start_ns < {until_ns}"
    )
    assert len(rows) == len(TRUTH["requests"])
    assert sum(row["replica"] is None for row in rows) <= 2
    errors = []
    for asked in TRUTH["requests"]:
        pod = asked["replica"]
        own = (r for r in rows if r["tenant"] == asked["tenant"] and r["replica"] in (f"serving/{pod}", None))
        row = min(own, key=lambda row: abs(row["start_ns"] - asked["start_ns"]))
        assert abs(row["start_ns"] - asked["start_ns"]) < 10**8
        assert (row["model"], row["outcome"]) == (asked["model"], "ok")
        if row["replica"]:
            assert (row["service"], row["version"]) == (f"serving/{asked['model']}", pod.split("-")[1])
        errors.append(abs(row["ttft_ms"] - asked["ttft_ms"]))
    assert sum(error < 10 for error in errors) > 0.9 * len(errors)
    assert {row["node"] for row in rows} == {"node-1", "node-2"}


def test_slower_version_is_the_one_incident(analyzed):
    (incident,) = analyzed.rows(
        "SELECT cause, model, replicas, toUnixTimestamp64Nano(opened) AS opened_ns FROM incidents"
    )
    new = {f"serving/{r['replica']}" for r in TRUTH["requests"] if r["model"] == "llama"}
    new -= {f"serving/{r['replica']}" for r in TRUTH["requests"] if r["start_ns"] < TRUTH["deploy_ns"]}
    assert (incident["cause"], incident["model"]) == ("bad_deploy", "llama")
    assert set() < set(incident["replicas"]) <= new
    assert 0 < incident["opened_ns"] - TRUTH["deploy_ns"] < 300e9


def test_requests_carry_their_own_pods_engine_metrics(analyzed):
    """The engines report a tenth of their slowdown as their cache's use. Each node ran both versions."""
    rows = analyzed.rows(
        "SELECT DISTINCT version, round(toFloat64(kv_cache_usage), 2) AS used FROM requests "
        "WHERE model = 'llama' AND kv_cache_usage IS NOT NULL ORDER BY used"
    )
    assert [row["used"] for row in rows] == ([0.1, 0.25] if analyzed.watched else [])
