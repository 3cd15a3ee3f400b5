"""What the packet collector alone says of real engines behind real gateways, against the clients' record."""

from collections import Counter, defaultdict

import pytest

from hoplens_schemas.request_ids import request_id_hash
from tests.support.corpus import by_record
from tests.support.engines import collected, truth_of, with_truth


def exchanges(scenario, tap="edge"):
    return by_record(batch for report in collected(scenario, tap) for batch in report.batches)["exchanges"]


@pytest.mark.parametrize("scenario", ["mixed", "tls-both", "dynamo"])
def test_first_content_under_tls_is_the_clients_for_each_api(scenario):
    within = defaultdict(list)
    for true, row in with_truth(truth_of(scenario), exchanges(scenario)):
        if true["ttft_ms"]:
            within[true["api"]].append(
                abs((row["first_content"] - true["start_ns"]) / 1e6 - true["ttft_ms"]) <= 10
            )
    assert len(within) >= 2
    assert {api: sum(hits) / len(hits) for api, hits in within.items() if sum(hits) < 0.95 * len(hits)} == {}


@pytest.mark.parametrize("scenario", ["mixed", "tls-both", "h2", "dynamo", "replica-killed"])
def test_under_tls_every_request_is_counted_and_only_health_checks_are_probes(scenario):
    truth, rows = truth_of(scenario), exchanges(scenario)
    assert len(rows) == len(truth["requests"])
    kinds = Counter(row["kind"] == "probe" for _, row in with_truth(truth, rows))
    assert kinds == {False: sum(row["kind"] != "probe" for row in rows)}


@pytest.mark.parametrize(
    "scenario", ["mixed", "tls-both", "dynamo", "replica-killed", "replica-killed-retries"]
)
def test_under_tls_the_side_that_hung_up_is_known(scenario):
    endings = {"client_left": {"client_left"}, "cut_off": {"server_closed"}}
    for true, row in with_truth(truth_of(scenario), exchanges(scenario)):
        assert row["ending"] in endings.get(true["outcome"], {"complete", "quiet"})


def test_clear_text_gives_the_clients_ids_and_model():
    rows = {row["request_id"]: row for row in exchanges("mixed", "cluster")}
    for true in truth_of("mixed")["requests"]:
        row = rows[request_id_hash(true["request_id"])]
        assert (row["trace_id"], row["model"]) == (
            true["trace_id"],
            None if true["api"] == "health" else true["model"],
        )


def test_each_of_the_gateways_tries_at_a_killed_replica_has_a_row():
    retried = sum(true["attempts"] - 1 for true in truth_of("replica-killed-retries")["requests"])
    endings = Counter(row["ending"] for row in exchanges("replica-killed-retries", "cluster"))
    assert (endings["refused"], endings["server_closed"]) == (retried, 1)


def test_dynamos_planes_give_one_row_for_each_request_that_reached_a_worker():
    served = [
        true for true in truth_of("dynamo")["requests"] if true["api"] != "health" and true["status"] == 200
    ]
    rows = exchanges("dynamo", "cluster")
    assert Counter(row["ending"] for row in rows) == Counter(
        "complete" if true["outcome"] == "ok" else true["outcome"] for true in served
    )
    assert {(row["protocol"], row["model"]) for row in rows} == {("dynamo", served[0]["model"])}
