"""Incidents on the recordings of real engines behind real gateways, with default settings."""

import json

import pytest

from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import load_site
from tests.support import needs
from tests.support.corpus import run_stages

FAULTS = {
    "replica-killed": ("replica_down", 30),
    "replica-killed-retries": ("replica_down", 30),
    "replica-slow": ("slow_replica", 90),
}


def incidents(scenario, *taps):
    """With one tap, the replicas are named as with `--server`."""
    folder = needs.shared("engines", scenario)
    truth = json.loads((folder / "truth.json").read_text())
    servers = [replica["address"] for replica in truth["replicas"]] * (len(taps) == 1)
    found = run_stages({tap: folder / f"{tap}.pcap.xz" for tap in taps}, load_site(None, servers, []))
    return truth["fault"], found["incidents"]


@pytest.mark.parametrize("taps", [("edge", "cluster"), ("cluster",)], ids="+".join)
@pytest.mark.parametrize("scenario", FAULTS)
def test_a_killed_or_slow_replica_is_one_incident_that_names_it_and_not_the_gateway(scenario, taps):
    (cause, within_s), (fault, (row,)) = FAULTS[scenario], incidents(scenario, *taps)
    assert (row["cause"], row["replicas"]) == (cause, [fault["replica"]])
    assert row["nodes"] == [fault["replica"].split(":")[0]]
    assert 0 < row["opened"] - fault["start_ns"] <= within_s * SECOND


@pytest.mark.parametrize("scenario", ["mixed", "tls-both", "h2", "litellm", "dynamo"])
def test_a_healthy_recording_has_none(scenario):
    assert incidents(scenario, "edge", "cluster") == (None, [])
