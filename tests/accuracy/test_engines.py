"""Real gateways and engines, against the clients' own record."""

import numpy as np
import pytest

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers, with_columns
from tests.support.engines import (
    RECORDED,
    SHARED,
    STARVED,
    TAPS,
    analyzed,
    collected,
    exchanges,
    gateway_shares,
    measures,
    shifted,
    staged,
    truth_of,
)

SHIFTS_S = (3.3, 3.3), (-7.1, -7.1), (0.04, 2.5)
"""How far the cluster tap's clock is ahead in each half of a recording."""


def assert_targets(scenario, rows):
    truth = truth_of(scenario)
    found, clear = measures(truth, rows), not truth["tls"]["cluster"]
    assert found["counted"].ratio == pytest.approx(1, abs=0.01)
    assert found["failed"].ratio >= 0.99 or not clear
    assert found["failures_seen"].count >= 0.9 * found["failures_seen"].of
    assert found["false_failures"].ratio < 0.01
    assert found["replica"].ratio >= 0.98
    assert found["wrong_replica"].ratio < 0.005
    assert found["model"].ratio >= 0.98 or not clear
    assert {
        api: within for api, within in found["ttft"].items() if within.ratio < (0.97 if clear else 0.9)
    } == {}


def rows_of(tables, site):
    return staged([[Report([Batch(EXCHANGES, table) for table in tables], END)]], site)["requests"]


@pytest.mark.parametrize("scenario", [*SHARED, *RECORDED])
def test_two_taps_alone_meet_the_targets(scenario):
    rows = analyzed(scenario)
    assert_targets(scenario, rows["requests"])
    found, true = gateway_shares(scenario, rows["requests"])
    assert found == pytest.approx(true, abs=0.02)
    replicas = {replica["address"] for replica in truth_of(scenario)["replicas"]}
    assert {row["replica"] for row in rows["attempts"]} == replicas


@pytest.mark.parametrize("scenario", STARVED)
def test_gateway_that_stalls_costs_some_pairs_and_makes_next_to_no_wrong_one(scenario):
    found = measures(truth_of(scenario), analyzed(scenario)["requests"])
    assert found["counted"].ratio == pytest.approx(1, abs=0.01)
    assert found["failures_seen"].count >= 0.9 * found["failures_seen"].of
    assert found["replica"].ratio >= 0.93
    assert max(found["wrong_replica"].count, found["false_failures"].count) <= 1


@pytest.mark.parametrize("scenario", ["mixed", "replica-killed", "tls-both", "h2", "dynamo"])
def test_site_file_meets_them_too_and_names_the_model_under_tls(scenario):
    rows = analyzed(scenario, with_site=True)["requests"]
    assert_targets(scenario, rows)
    assert measures(truth_of(scenario), rows)["model"].ratio >= 0.98


@pytest.mark.parametrize("scenario", ["replica-killed-retries", "sglang-router"])
def test_retries_are_attempts_of_their_request(scenario):
    rows = analyzed(scenario)
    assert measures(truth_of(scenario), rows["requests"])["attempts"].ratio == 1
    assert sum(row["attempts"] or 0 for row in rows["requests"]) == sum(
        bool(row["request_id"]) for row in rows["attempts"]
    )


@pytest.mark.parametrize("scenario", ["mixed", "replica-killed", "tls-both", "h2", "litellm"])
def test_one_tap_that_sees_both_legs_and_server_flags_are_enough(scenario):
    truth, inside = truth_of(scenario), exchanges(scenario, "cluster")
    one = with_columns(inside, tap=["edge"] * len(inside), role=["edge"] * len(inside))
    servers = [truth["gateway"]["listen"], *(replica["address"] for replica in truth["replicas"])]
    assert_targets(
        scenario, rows_of([exchanges(scenario, "edge"), one], Site(taps={"edge": {}}, servers=servers))
    )


@pytest.mark.parametrize(
    ("scenario", "before_s", "after_s"),
    [
        *((name, *shifts) for name in ("mixed", "replica-killed", "h2") for shifts in SHIFTS_S),
        ("h2", 0.03, 0.03),
        ("h2", -0.004, -0.004),
    ],
)
def test_clocks_that_differ_or_step_cost_few_pairs_and_make_no_wrong_one(scenario, before_s, after_s):
    inside = exchanges(scenario, "cluster")
    start = integers(inside, "start")
    shift = (np.where(start < np.median(start), before_s, after_s) * SECOND).astype(np.int64)
    rows = rows_of([exchanges(scenario, "edge"), shifted(inside, shift)], Site(taps=TAPS))
    found = measures(truth_of(scenario), rows)
    assert found["counted"].ratio == pytest.approx(1, abs=0.011)
    assert found["replica"].ratio >= 0.97
    assert found["wrong_replica"].count == 0
    assert max(row["gateway_ms"] or 0 for row in rows) < 30


def test_rows_do_not_depend_on_the_steps_of_the_watermark():
    sources = [collected("h2", tap) for tap in TAPS]
    assert staged(sources, Site(taps=TAPS), every=10**6)["requests"] == analyzed("h2")["requests"]


def test_edge_tap_alone_sees_the_failures_under_tls():
    rows = rows_of([exchanges("replica-killed", "edge")], Site(taps={"edge": {}}))
    found = measures(truth_of("replica-killed"), rows)
    assert (found["failures_seen"].ratio >= 0.9, found["false_failures"].count) == (True, 0)
