"""Real recordings of one request at a time, against the client's own clock and the kernel's counters."""

import math
import statistics

import numpy as np
import pytest

from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.packets.frames import Frames
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.connections import CONNECTIONS
from tests.support.corpus import (
    SCENARIOS,
    analyzed,
    folder_of,
    hop_changes,
    paired_with_truth,
    recording,
    run_stages,
    ttft_errors,
)
from tests.support.packets import total

KINDS = {"stream": "stream", "unary": "unary", "health": "probe"}
HOPS = ("client_network_ms", "upload_ms", "switch_ms", "gateway_ms", "storage_ms", "cluster_ms")


def edited(path, edit):
    return [Frames(frames.data.copy(), edit(frames.index.copy())) for frames in read_capture(str(path))]


def shifted(path, seconds):
    def edit(index):
        index["time"] += seconds * SECOND
        return index

    return edited(path, edit)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_request_is_found_once_with_its_kind_and_hops_that_add_up(scenario):
    truth, rows = analyzed(scenario)
    pairs = paired_with_truth(truth, rows["requests"])
    assert len({row["id"] for _, row in pairs}) == len(rows["requests"]) == len(truth["requests"])
    assert [row["kind"] for _, row in pairs] == [KINDS[true["kind"]] for true, _ in pairs]
    for true, row in pairs:
        assert row["taps"] == ["edge", "cluster"]
        assert row["ending"] in ("complete", "quiet")
        assert sum(row[hop] or 0 for hop in HOPS) == pytest.approx(row["wait_ms"], abs=0.001)
        assert min(row[hop] or 0 for hop in HOPS) >= 0
        assert true["kind"] != "stream" or abs(row["chunks"] - len(true["token_ms"])) <= (scenario == "lossy")
    assert total(rows["captures"], "dropped") == 0


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_ttft_is_the_clients(scenario):
    truth, rows = analyzed(scenario)
    errors = ttft_errors(truth, rows["requests"])
    assert statistics.median(errors) <= 2
    assert max(errors) <= 10


def test_clear_text_has_the_servers_token_counts():
    truth, rows = analyzed("stream-plain")
    for true, row in paired_with_truth(truth, rows["requests"]):
        assert (row["status"], row["prompt_tokens"], row["output_tokens"]) == (
            200,
            true["prompt_tokens"],
            true["output_tokens"],
        )


@pytest.mark.parametrize("skewed", [None, "edge", "cluster", "storage"])
@pytest.mark.parametrize("scenario", ["slow-switch", "slow-client", "slow-storage", "slow-cluster"])
def test_injected_delay_shows_in_its_own_hop_alone(scenario, skewed):
    truth, taps, site = recording(folder_of(scenario))
    rows = run_stages({tap: shifted(path, 2 * (tap == skewed)) for tap, path in taps.items()}, site)[
        "requests"
    ]
    changes, fault = hop_changes(truth, rows), truth["fault"]
    added = fault["added_ms"] * (2 if fault["kind"] == "delay" else 1)
    assert changes.pop(fault["hop"]) == pytest.approx(
        added, abs=0.2 * added if fault["hop"] == "cluster" else 5
    )
    assert max(abs(change) for hop, change in changes.items() if hop != "cluster") <= 5
    expected = {"edge": -2000, "cluster": 2000}.get(skewed, 0)
    assert statistics.median(row["clock_offset_ms"] for row in rows) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("seconds", [0, 2, -2])
def test_storage_time_from_a_tap_that_shares_no_traffic_with_the_edge(seconds):
    truth, taps, site = recording(folder_of("slow-storage"))
    rows = run_stages({"edge": taps["edge"], "storage": shifted(taps["storage"], seconds)}, site)["requests"]
    for true, row in paired_with_truth(truth, rows):
        assert row["storage_ms"] == pytest.approx(true["storage_ms"], abs=6)
        assert "storage_ms" in row["estimated"]


@pytest.mark.parametrize(
    "scenario", ["stream-plain", "stream-tls", "stream-h2", "slow-switch", "slow-storage"]
)
def test_taps_that_lose_packets_report_it_and_give_no_wrong_ttft(scenario):
    truth, taps, site = recording(folder_of(scenario))
    rng = np.random.default_rng(1)
    rows = run_stages(
        {tap: edited(path, lambda i: i[rng.random(len(i)) > 0.02]) for tap, path in taps.items()}, site
    )
    assert total(rows["captures"], "dropped") > 10
    assert total(rows["connections"], "retransmits") <= total(
        analyzed(scenario)[1]["connections"], "retransmits"
    )
    assert len(rows["requests"]) == len(truth["requests"])
    known = [error for error in ttft_errors(truth, rows["requests"]) if error < math.inf]
    assert len(known) >= 0.9 * len(ttft_errors(truth, rows["requests"]))
    assert max(known) <= 10


@pytest.mark.parametrize("scenario", ["stream-plain", "stream-tls", "stream-h2"])
@pytest.mark.parametrize("damage", ["snap length 96", "mirrored twice", "millisecond clock"])
def test_poorer_captures_give_the_same_ttft(scenario, damage):
    def edit(index):
        index["captured"] = np.minimum(index["captured"], 96 if damage == "snap length 96" else 65535)
        index["time"] -= index["time"] % (MILLISECOND if damage == "millisecond clock" else 1)
        return np.repeat(index, 2 if damage == "mirrored twice" else 1)

    truth, taps, site = recording(folder_of(scenario))
    rows = run_stages({tap: edited(path, edit) for tap, path in taps.items()}, site)["requests"]
    assert len(rows) == len(truth["requests"])
    assert max(ttft_errors(truth, rows)) <= 10


def loss_places(scenario, store):
    truth, rows = analyzed(scenario)
    store.insert(Batch(CONNECTIONS, CONNECTIONS.from_rows(rows["connections"])))
    (places,) = store.rows(
        "SELECT sum(retransmits) AS resent, sum(between_taps) AS between, sum(before_edge + "
        "beyond_cluster) AS elsewhere "
        "FROM packet_loss"
    )
    return truth, rows, places


def test_lossy_retransmissions_are_the_kernels_and_are_placed_between_the_taps(store):
    truth, rows, places = loss_places("lossy", store)
    kernel = sum(counters["TcpRetransSegs"] for counters in truth["nstat"].values())
    for tap in ("edge", "cluster"):
        assert total(
            [row for row in rows["connections"] if row["tap"] == tap], "retransmits"
        ) == pytest.approx(kernel, rel=0.1)
    assert places["resent"] == kernel
    assert places["between"] == pytest.approx(kernel, abs=2)
    assert places["elsewhere"] <= 1


def test_incast_drops_are_placed_between_the_taps(store):
    truth, _, places = loss_places("incast", store)
    assert places["between"] == pytest.approx(truth["incast"]["qdisc_drops"], rel=0.02)
    assert places["elsewhere"] <= 0.01 * places["between"]


def test_every_incast_burst_is_found_and_none_outside_them():
    truth, taps, site = recording(folder_of("incast"))
    incast = truth["incast"]
    found = run_stages(taps, site.model_copy(update={"link_rate": incast["rate_mbit"] * 1e6}))["microbursts"]
    inside = 0
    for true in incast["bursts"]:
        own = [row for row in found if true["start_ns"] - MILLISECOND <= row["start"] <= true["end_ns"]]
        largest = max(own, key=lambda row: row["peak_queue_bytes"])
        assert (largest["tap"], largest["incast"]) == ("edge", True)
        # The inference client may send during a burst too.
        assert largest["senders"] - len(incast["senders"]) in (0, 1)
        assert largest["peak_queue_bytes"] > incast["queue_bytes"]
        assert total(own, "retransmits") == pytest.approx(true["drops"], rel=0.1)
        inside += len(own)
    assert inside == len(found)
