"""Real recordings of eight clients at once, against the clients' own clocks."""

import statistics

import pytest

from tests.support.corpus import BUSY_SCENARIOS, analyzed, hop_changes, paired_with_truth, ttft_errors


@pytest.mark.parametrize("scenario", BUSY_SCENARIOS)
def test_every_request_is_found_at_both_taps_with_the_clients_ttft(scenario):
    truth, rows = analyzed(scenario)
    assert [row["taps"] for row in rows["requests"]] == [["edge", "cluster"]] * len(truth["requests"])
    errors = ttft_errors(truth, rows["requests"])
    assert sum(error <= 10 for error in errors) >= 0.95 * len(errors)


@pytest.mark.parametrize("scenario", ["concurrent", "proxy", "ipv6"])
def test_injected_delay_shows_in_its_own_hop_alone(scenario):
    truth, rows = analyzed(scenario)
    changes, added = hop_changes(truth, rows["requests"]), truth["fault"]["added_ms"]
    assert changes.pop(truth["fault"]["hop"]) == pytest.approx(added, rel=0.1)
    assert max(abs(change) for hop, change in changes.items() if hop != "cluster") <= 5


def test_overlapping_fetches_go_to_their_own_requests_and_are_marked():
    truth, rows = analyzed("concurrent")
    pairs = paired_with_truth(truth, rows["requests"])
    errors = [abs(row["storage_ms"] - true["storage_ms"]) for true, row in pairs]
    assert statistics.median(errors) <= 10
    assert sum(error <= 30 for error in errors) >= 0.9 * len(errors)
    assert sum("storage_ms" in row["estimated"] for _, row in pairs) > len(pairs) / 2


@pytest.mark.parametrize("scenario", ["proxy", "nat"])
def test_client_behind_a_balancer_is_the_real_one(scenario):
    truth, rows = analyzed(scenario)
    for true, row in paired_with_truth(truth, rows["requests"]):
        assert (row["client_id"], row["node"]) == (true["client_ip"], "10.30.2.10")
        assert (row["gateway_ms"] is None, row["switch_ms"] is None) == (
            scenario == "nat",
            scenario == "proxy",
        )


def test_resumption_recording_has_resumed_sessions():
    assert sum(request["resumed"] for request in analyzed("resumption")[0]["requests"]) == 40


def test_multiplexed_tls_is_marked_and_gets_no_ttft():
    truth, rows = analyzed("multiplexed")
    assert len(rows["requests"]) == pytest.approx(len(truth["requests"]), rel=0.1)
    assert {(row["protocol"], row["ttft_ms"], row["ending"]) for row in rows["requests"]} == {
        ("tls-http2", None, "multiplexed")
    }
