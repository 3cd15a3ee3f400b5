"""Incidents on the real recordings, and on a few simulated faults."""

import pytest

from benchmarks.incidents import incidents_of, score
from benchmarks.recorded_incidents import PHASES_S, found_inside
from benchmarks.support.incident_cases import faulty, stored_from
from hoplens import demo
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import load_site
from tests.support.cli import hoplens, query
from tests.support.corpus import SCENARIOS, folder_of, recording, run_stages

CAUSES = {
    "slow-switch": "switch_delay",
    "slow-client": "client_network",
    "slow-storage": "slow_storage",
    "slow-cluster": "slow_replica",
    "lossy": "switch_loss",
    "incast": "incast",
}


@pytest.mark.parametrize("link_rate", [None, "80Mbit", "100Gbit"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_faulty_recording_gives_one_incident_on_its_hop_and_a_healthy_one_none(scenario, link_rate):
    truth, taps, _ = recording(folder_of(scenario))
    found = run_stages(taps, load_site(None, truth["servers"], truth["storage"], link_rate))["incidents"]
    fault = truth["fault"]
    assert [(row["hop"], row["cause"]) for row in found] == (
        [(fault["hop"], CAUSES[scenario])] if fault else []
    )
    assert all(fault["start_ns"] - SECOND <= row["start"] <= fault["end_ns"] + SECOND for row in found)


@pytest.mark.parametrize("scenario", ["stream-tls", "slow-client"])
def test_real_timings_give_a_cluster_incident_only_with_a_delay_added(scenario):
    _, taps, site = recording(folder_of(scenario))
    batches = stored_from(taps, site)
    assert [found_inside(site, batches, ms) for ms in (0, 900)] == [0, len(PHASES_S)]


@pytest.mark.parametrize("seed", [4, 20, 24])
def test_a_simulated_fault_is_found_from_its_files(seed, tmp_path):
    scenario = faulty(seed)
    result = score(scenario, incidents_of(scenario, tmp_path))
    assert (result.hop, result.cause, result.others) == (True, True, 0)


def test_analyze_prints_the_incident_and_explain_tells_its_story_and_a_request_s(tmp_path):
    taps = [f"--tap={name}={path}" for name, path in demo.TAPS.items()]
    printed = hoplens("analyze", *taps, "--config", demo.SITE_FILE, "--db", tmp_path).stdout
    (row,) = query(
        tmp_path,
        "SELECT toString(id) AS id, summary, "
        "(SELECT toString(argMax(id, storage_ms)) FROM requests) AS slowest, "
        "(SELECT toUInt32(count()) FROM baselines WHERE signal = 'storage_read') AS baselines FROM incidents",
    )
    assert "storage reads from kv-store take 302 ms" in row["summary"]
    assert row["summary"] in printed
    assert row["baselines"] == 2
    story = hoplens("explain", "--db", tmp_path, row["id"]).stdout
    assert all(
        part in story
        for part in (row["summary"], row["slowest"], "Evidence", "15 requests affected", "Next: ")
    )
    request = hoplens("explain", "--db", tmp_path, row["slowest"]).stdout
    assert all(part in request for part in ("storage added 30", row["id"]))
    for wrong, message in (("7", "no incident or request has the id 7"), ("1 OR 1", "which is a number")):
        done = hoplens("explain", "--db", tmp_path, wrong)
        assert (done.returncode, message in done.stderr) == (2, True)
