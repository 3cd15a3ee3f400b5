"""One request, and its attempts, from the legs on both sides of a gateway."""

import random

import numpy as np
import pytest

from hoplens_schemas.clock import END
from hoplens_schemas.records.legs import LEGS
from hoplens_schemas.records.requests import MATCHED_ATTEMPTS
from hoplens_schemas.site import Site
from hoplens_streams.match import gateway_stage, memory
from hoplens_streams.match.stage import MatchStage
from hoplens_streams.pipeline import Pipeline
from tests.support.corpus import by_record
from tests.support.legs import (
    BEHIND,
    ENCRYPTED,
    GATEWAY,
    REFUSED,
    SILENT,
    mapped,
    progress,
    requests,
    staged,
    through_proxy,
)
from tests.support.packets import pick
from tests.support.rows import NODE, at, batches, exchange

REPLICA, OTHER = f"{NODE}:8000", {"server_ip": "10.0.2.6"}
LATER = 30_000
"""When the requests of `through_proxy(20)` are long over."""


def held_by_port(rows):
    return {row["client_port"]: round(row["gateway_ms"], 2) for row in rows if row["gateway_ms"] is not None}


def refusal(start, **changes):
    return exchange("cluster", start, 0, upload=0, stream=0, port=7, seq=777, **REFUSED | BEHIND | changes)


def last_of(*exchanges, **options):
    """The rows that these add to a gateway's first twenty requests."""
    rows = staged(*through_proxy(20), *exchanges, **options)
    return ([row for row in rows[name] if row["start"] >= at(LATER)] for name in ("requests", "attempts"))


@pytest.mark.parametrize("site", [mapped("nat", trusted=True), Site()], ids=["named", "recognised"])
def test_nat_is_matched_by_sequence_number(site):
    inside = exchange("cluster", 5, 290, port=1234, forwarded_for="6.6.6.6", **BEHIND)
    (row,) = requests(exchange("edge", 0, **GATEWAY), inside, site=site)
    found = pick(row, "client_id", "replica", "service", "switch_ms", "gateway_ms", "attempts")
    assert found == ("10.0.1.9", REPLICA, "203.0.113.5:443", 10, None, 1)


@pytest.mark.parametrize("site", [mapped("proxy"), Site()], ids=["named", "recognised"])
@pytest.mark.parametrize(("offset", "ids"), [(0, True), (0, False), (3000, False), (-3000, False)])
def test_proxy_legs_are_paired_by_id_or_by_timing(offset, ids, site):
    rows = staged(*through_proxy(100, offset, ids), site=site)
    assert held_by_port(rows["requests"]) == {n: 5 + n % 7 for n in range(100)}
    assert {pick(row, "replica", "service", "switch_ms") for row in rows["requests"]} == {
        (REPLICA, "203.0.113.5:443", None)
    }
    assert all(("gateway_ms" in row["estimated"]) != ids for row in rows["requests"])
    assert sorted(row["request_id"] for row in rows["attempts"]) == sorted(
        row["id"] for row in rows["requests"]
    )


@pytest.mark.parametrize("every", [1, 100])
def test_leg_whose_partner_was_not_seen_takes_no_other_and_is_no_second_request(every):
    legs = through_proxy(2000, every=every)
    seen = [leg for leg in legs if leg["seq"] % 20 != (0 if leg["tap"] == "edge" else 10)]
    rows = staged(*seen)
    right, found = {n: 5 + n % 7 for n in range(2000) if n % 10}, held_by_port(rows["requests"])
    assert found.items() <= right.items()
    assert len(found) >= 0.98 * len(right)
    assert (len(rows["requests"]), len(rows["attempts"])) == (1900, 1900)
    assert {row["replica"] for row in rows["requests"] if row["gateway_ms"] is None} == {None}


def test_two_legs_that_fit_alike_give_no_pair():
    outside = exchange("edge", LATER, 308, seq=5000, **GATEWAY)
    alike = [
        exchange("cluster", LATER + 7.9, port=n, seq=99 + n, **BEHIND | more)
        for n, more in enumerate(({}, OTHER))
    ]
    (row,), tries = last_of(outside, *alike)
    assert pick(row, "replica", "gateway_ms", "attempts", "outcome") == (None, None, None, "ok")
    assert [pick(row, "request_id", "service") for row in tries if row["replica"] == REPLICA] == [
        (None, "203.0.113.5:443")
    ]


def test_busy_tap_without_a_gateway_finds_none():
    rng = random.Random(2)
    legs = [
        exchange(
            "edge", n * 2 + rng.random(), rng.uniform(90, 110), stream=26 * rng.randint(9, 11), port=n, seq=n
        )
        | {"client_ip": f"10.0.1.{rng.randrange(6)}", "server_ip": f"10.0.2.{rng.randrange(4)}"}
        for n in range(3000)
    ]
    rows = requests(*legs, site=Site(taps={"edge": {}}))
    assert [row["replica"] for row in rows] == [f"{leg['server_ip']}:8000" for leg in legs]


def test_cluster_tap_alone_keeps_a_named_gateways_inside_legs_as_requests():
    rows = requests(*through_proxy(5)[1::2], site=mapped("proxy"))
    assert [pick(row, "replica", "service", "attempts") for row in rows] == [
        (REPLICA, "203.0.113.5:443", 1)
    ] * 5


def test_request_through_a_gateway_and_a_router_is_one_row():
    legs, router = [], {"server_ip": "10.0.2.3", "server_port": 30000}
    for outside, inside in zip(*[iter(through_proxy(30, every=400))] * 2, strict=True):
        between = {name: inside[name] - 2_000_000 for name in ("start", "request_end")}
        between |= {name: inside[name] + 50_000 for name in ("first_content", "last_content", "end", "time")}
        legs += [
            outside,
            inside | between | router,
            inside | {"client_ip": "10.0.2.3", "seq": 500 + inside["seq"]},
        ]
    rows = staged(*legs)
    assert held_by_port(rows["requests"]) == {n: 5 + n % 7 for n in range(30)}
    assert [row["replica"] for row in rows["requests"] + rows["attempts"]] == [REPLICA] * 60


def test_refused_attempt_is_reported_at_once_and_gets_its_request_when_the_retry_ends():
    pipeline = Pipeline(Site())
    outside = exchange("edge", LATER, 308, stream=60_000, seq=5000, **GATEWAY)
    retry = exchange("cluster", LATER + 7.9, stream=60_000, seq=99, **BEHIND | OTHER)
    given = batches([*through_proxy(20), refusal(LATER + 7.5), outside, retry])
    early = pipeline.step(given, at(LATER + 4000))
    assert pick(by_record(early)["attempts"][-1], "replica", "outcome", "request_id") == (
        REPLICA,
        "refused",
        None,
    )
    rows = by_record(early + pipeline.step([], END))
    row = rows["requests"][-1]
    assert pick(row, "attempts", "outcome", "replica") == (2, "ok", "10.0.2.6:8000")
    assert [pick(tried, "outcome", "request_id", "amends") for tried in rows["attempts"][20:]] == [
        ("refused", row["id"], True),
        ("ok", row["id"], False),
    ]


def test_time_in_a_replica_that_never_answered_is_not_the_gateways():
    hung = exchange(
        "cluster", LATER + 7, 800, stream=0, seq=98, **BEHIND | SILENT | {"ending": "client_left"}
    )
    retry = exchange("cluster", LATER + 808.9, seq=99, **BEHIND | OTHER)
    (row,), tries = last_of(exchange("edge", LATER, 1109, seq=5000, **GATEWAY), hung, retry)
    assert pick(row, "attempts", "gateway_ms", "cluster_ms") == pytest.approx((2, 8, 1101), abs=0.01)
    assert [row["outcome"] for row in tries] == ["timeout", "ok"]


def test_encrypted_answer_after_a_refusal_is_a_server_error_without_a_wait():
    answer = {"kind": "unary", "response_bytes": 150, "chunks": 1} | ENCRYPTED | GATEWAY
    (row,), (tried,) = last_of(exchange("edge", LATER, 7, stream=0, seq=5000, **answer), refusal(LATER + 7.9))
    assert pick(row, "outcome", "failed", "replica", "wait_ms") == ("server_error", True, REPLICA, None)
    assert "outcome" in row["estimated"]
    assert pick(tried, "outcome", "request_id") == ("refused", row["id"])


def test_gateways_own_answer_takes_no_scrapes_leg():
    own = exchange(
        "edge", LATER, 9, stream=0, seq=5000, kind="unary", status=503, response_bytes=200, **GATEWAY
    )
    scrape = exchange(
        "cluster", LATER + 7, 1, stream=0, seq=99, kind="probe", status=200, request_bytes=90, **BEHIND
    )
    rows, tries = last_of(own, scrape)
    assert [pick(row, "kind", "outcome", "gateway_ms") for row in rows] == [
        ("unary", "server_error", None),
        ("probe", "ok", None),
    ]
    assert (rows[0]["replica"], tries) == (None, [])


@pytest.mark.parametrize(
    "leg",
    [
        {"protocol": "tcp", "server_ip": "10.0.2.77", "server_port": 4222} | BEHIND,
        {"kind": "unary", "server_ip": "10.0.2.77", "server_port": 4317} | BEHIND,
        {"kind": "unary", "server_ip": "10.0.2.77", "client_ip": NODE, "server_port": 2379},
        REFUSED | {"server_ip": "10.0.2.77"} | BEHIND,
        REFUSED | {"server_port": 22},
    ],
    ids=["gateway's bus", "gateway's telemetry", "replica's store", "check of a starting replica", "scan"],
)
def test_internal_traffic_is_neither_request_nor_attempt(leg):
    assert list(last_of(exchange("cluster", LATER, seq=99, **leg))) == [[], []]


def test_refusal_counts_as_a_request_for_a_client_and_not_for_a_prober():
    prober = {"client_ip": "10.0.9.9"}
    before = exchange("edge", 0), exchange("edge", 9, seq=2, kind="probe", **prober)
    refused = [exchange("edge", LATER, seq=3 + n, **REFUSED | more) for n, more in enumerate(({}, prober))]
    rows = requests(*before, *refused)
    assert [pick(row, "client_ip", "outcome", "failed") for row in rows[2:]] == [
        ("10.0.1.9", "refused", True)
    ]


@pytest.mark.parametrize(("writes", "held"), [([9, 40, 308, 330], 8), ([9, 40, 420, 620], 120)])
def test_clear_leg_lends_first_content_and_text_and_a_held_chunk_is_the_gateways_time(writes, held):
    outside = exchange(
        "edge", LATER, 39, stream=769, seq=5000, chunk_times_us=[1000 + ms * 1000 for ms in writes]
    )
    inside = exchange("cluster", LATER + 7.9, seq=99, status=200, model="atlas", output_tokens=20, **BEHIND)
    (row,), _ = last_of(outside | ENCRYPTED | GATEWAY, inside)
    assert pick(row, "gateway_ms", "cluster_ms", "ttft_ms") == pytest.approx(
        (held, 300, 311 + held), abs=0.01
    )
    assert pick(row, "status", "model", "output_tokens", "outcome") == (200, "atlas", 20, "ok")
    assert {"ttft_ms", "gateway_ms"} <= set(row["estimated"])


def test_multiplexed_request_waits_for_its_long_inside_leg():
    guessed = SILENT | ENCRYPTED | GATEWAY | {"ending": "multiplexed", "multiplexed": True}
    outside = exchange("edge", LATER, 20, stream=0, seq=5000, **guessed)
    (row,), _ = last_of(outside, exchange("cluster", LATER + 7.9, stream=90_000, seq=99, **BEHIND))
    assert pick(row, "ttft_ms", "duration_ms") == pytest.approx((319, 90_309), abs=0.01)
    assert pick(row, "outcome", "replica", "kind") == ("ok", REPLICA, "stream")


@pytest.mark.parametrize("sizes", [[450, 700], [1150]])
def test_two_records_sent_at_once_are_as_many_requests_as_go_on_inside(sizes):
    shared = SILENT | ENCRYPTED | GATEWAY | {"protocol": "tls-http2", "ending": "multiplexed"}
    outside = exchange("edge", LATER, 20, stream=0, seq=5000, request_bytes=1150, lead_bytes=450, **shared)
    legs = [
        exchange("cluster", LATER + 7 + n, 300 + n, port=n, seq=99 + n, request_bytes=size, **BEHIND)
        for n, size in enumerate(sizes)
    ]
    rows = staged(*through_proxy(40), outside, *legs)
    found = [row for row in rows["requests"] if row["start"] >= at(LATER)]
    assert [pick(row, "request_bytes", "replica") for row in found] == [(size, REPLICA) for size in sizes]
    assert len({row["id"] for row in found}) == len(sizes)


def test_stream_that_the_gateway_closes_on_both_legs_was_cut_off():
    outside = exchange("edge", LATER, 308, seq=5000, ending="server_closed", **ENCRYPTED | GATEWAY)
    (row,), _ = last_of(outside, exchange("cluster", LATER + 7.9, seq=99, ending="client_left", **BEHIND))
    assert pick(row, "outcome", "replica") == ("cut_off", REPLICA)


def test_gateway_at_a_busy_tap_is_recognised_when_the_cluster_tap_starts_late():
    legs = through_proxy(3000, every=8)
    rows = requests(*(leg for leg in legs if leg["tap"] == "edge" or leg["seq"] >= 2000))
    assert len(rows) == 3000
    assert sum(row["replica"] == REPLICA for row in rows) >= 990


def test_one_request_id_on_many_requests_loses_none():
    rows = requests(*(row | {"request_id": 7} for row in through_proxy(30)))
    assert held_by_port(rows) == {n: 5 + n % 7 for n in range(30)}


def test_open_attempts_are_those_at_replicas_and_keep_their_ids():
    legs, pipeline = through_proxy(20, every=1000), Pipeline(Site())
    match, gateway = pipeline.stages[:2]
    for batch in [*batches(legs), progress(*legs)]:
        match.feed(batch)
    for batch in match.advance(END):
        if batch.record in gateway.inputs:
            gateway.feed(batch)
    rows = by_record(gateway.advance(END))
    assert {row["replica"] for row in rows["open_attempts"]} == {REPLICA}
    assert sorted(row["id"] for row in rows["open_attempts"]) == sorted(
        row["id"] for row in rows[MATCHED_ATTEMPTS.name]
    )


def test_waiting_legs_and_remembered_endpoints_are_bounded_and_counted(monkeypatch):
    monkeypatch.setattr(gateway_stage, "MAX_LEGS", 10)
    monkeypatch.setattr(memory, "MAX_RECORDS", 20)
    pipeline = Pipeline(Site())
    legs = [exchange("edge", n, seq=n, server_port=n + 1) for n in range(25)]
    early = pipeline.step(batches(legs), at(2000))
    assert pipeline.counters["legs_closed_for_room"] == 15
    assert pipeline.counters["endpoints_forgotten"] > 0
    assert len(pipeline.stages[1].save()["endpoints"]) <= 20
    assert len(by_record(early + pipeline.step([], END))["requests"]) == 25


def test_site_that_lists_every_gateway_spreads_other_servers_and_keeps_its_rows():
    rng, site = random.Random(3), mapped("proxy")
    listed = site.model_copy(update={"unlisted_gateways": False})
    lone = [
        exchange(
            "cluster", 40 * n, rng.uniform(50, 400), port=3000 + n, seq=5000 + n, server_ip=f"10.0.3.{n % 40}"
        )
        for n in range(200)
    ]
    # Reported too far apart to meet in the match stage.
    twins = [
        exchange("edge", 0, 300, port=9, seq=999, **OTHER),
        exchange("cluster", 4000, 290, port=9, seq=999, **OTHER),
    ]
    seen = [*through_proxy(100), *lone, *twins]
    rows = staged(*seen, site=listed)
    assert len(rows["requests"]) == 301
    assert rows["requests"] == staged(*seen, site=site)["requests"]

    def partitions(site):
        match = MatchStage(site)
        for batch in batches(lone):
            match.feed(batch)
        (legs,) = (batch for batch in match.advance(END) if batch.record is LEGS)
        return set((gateway_stage.GatewayStage(site).keys(legs) % np.uint64(4)).tolist())

    assert (len(partitions(site)), len(partitions(listed))) == (1, 4)
