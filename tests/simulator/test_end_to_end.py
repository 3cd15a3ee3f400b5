"""Packets and tool output through `analyze`, against what the clients saw. Benchmarks run these larger."""

import pandas as pd
import pytest

from benchmarks import traces, workloads
from benchmarks.kv_advice import follow_advice
from hoplens.advice import advise
from hoplens.simulator import Fault, Scenario, simulate
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store
from tests.support import needs


def test_real_sessions_get_their_actor_at_every_scale_also_when_held_out_from_the_fit():
    clients, _ = traces.evaluate(needs.shared("public", "traces", "sessions.csv"))
    assert len(clients) == 274 * len(traces.SCALES)
    for column in ("shipped", "held_out"):
        assert traces.confusion(clients, column)["right"].min() >= 0.9


def test_simulated_sessions_get_their_type(tmp_path):
    counts = workloads.simulated([2000], 40, tmp_path)
    assert counts.sum(axis=1).min() >= 20
    assert workloads.macro_f1(counts) >= 0.9


@pytest.mark.parametrize("offload", [True, False])
def test_following_the_kv_advice_gains_what_it_predicts(tmp_path, offload):
    scenario = Scenario(2001, 1200, mix={"U1": 1, "U2": 8, "A1": 1}, kv_offload=offload)
    chat = follow_advice(scenario, tmp_path).loc["U2"]
    assert chat["current_retention_s"] == pytest.approx(30, abs=2)
    assert chat["measured_ms"] == pytest.approx(chat["saving_ms"], rel=0.2)
    assert chat["measured_ms"] > 0.2 * chat["before_ms"]


FAULTS = {
    "client_network_ms": (Fault("client_network", 40, 40), 80),
    "switch_ms": (Fault("switch_delay", 120, 40), 80),
    "storage_ms": (Fault("slow_storage", 200, 40), 300),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    faults = (*(fault for fault, _ in FAULTS.values()), Fault("incast", 280, 20, node="sim-gpu-2"))
    scenario = Scenario(3, 400, replica_weights=(5, 1, 1), misplaced=("sim-gpu-3",), faults=faults)
    simulation = simulate(folder / "files", scenario)
    workloads.analyze(simulation, folder / "db")
    with Store(folder / "db") as store:
        rows = store.frame("SELECT *, toUnixTimestamp64Nano(start) AS ns FROM request_workloads ORDER BY ns")
        pieces = advise(store, load_site(simulation.config))
    truth = pd.DataFrame(simulation.truth()["requests"]).add_prefix("true_").sort_values("true_start_ns")
    rows = pd.merge_asof(
        truth.assign(
            ns=truth["true_start_ns"],
            client_ip=truth["true_client_ip"],
            client_port=truth["true_client_port"],
        ),
        rows.astype({"client_port": int}),
        on="ns",
        by=["client_ip", "client_port"],
        direction="forward",
        tolerance=100_000_000,
    )
    return rows.assign(at_s=(rows["ns"] - scenario.start_ns) / 1e9), pieces


def test_requests_come_out_with_the_clients_own_wait_and_their_nodes_state(cluster):
    rows, _ = cluster
    assert rows["id"].notna().mean() >= 0.99
    assert ((rows["wait_ms"] - rows["true_wait_ms"]).abs() < 5).mean() >= 0.95
    assert (rows["node"] == rows["true_node"]).mean() >= 0.99
    assert rows["gpu_utilization"].notna().mean() >= 0.95


@pytest.mark.parametrize("hop", FAULTS)
def test_fault_shows_in_its_own_hop(cluster, hop):
    (rows, _), (fault, added_ms) = cluster, FAULTS[hop]
    rows = rows[rows["true_storage_ms"] > 0] if hop == "storage_ms" else rows
    during = rows["at_s"].between(fault.start_s + 1, fault.end_s - 1)
    assert rows[hop][during].median() - rows[hop][~during].median() == pytest.approx(added_ms, rel=0.2)


def test_office_is_a_shared_client_of_people(cluster):
    office = cluster[0].query("true_client_ip == '10.31.0.1' and id.notna()")
    assert set(zip(office["actor"], office["shared"], strict=True)) == {("user", True)}


def test_advice_names_what_was_built_wrong(cluster):
    found = {piece.topic: piece for piece in cluster[1]}
    assert found["replicas"].numbers["busiest"] == "10.30.2.1:443"
    assert [piece.subject for piece in cluster[1] if piece.topic == "placement"] == ["sim-gpu-3"]
    assert found["buffers"].subject == "10.30.2.2"
    assert found["priority"].numbers["classes"]["standard"] == ["A1"]
