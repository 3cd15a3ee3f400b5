"""Who served a request, and for whom."""

import pytest

from hoplens_schemas.record import Batch
from hoplens_schemas.records.discovery import ENDPOINTS
from hoplens_schemas.site import Site
from tests.support.legs import GATEWAY, REFUSED, mapped, requests, staged, through_proxy
from tests.support.packets import pick
from tests.support.rows import NODE, at, exchange

NAMES = "replica", "node", "service", "model", "version", "tenant"


def pods(*rows):
    common = {"start": at(-9000), "time": at(-9000), "port": 0, "state": "ready", "namespace": "serving"}
    return [Batch(ENDPOINTS, ENDPOINTS.from_rows(common | row for row in rows))]


ENGINE = {"address": NODE, "name": "serving/a", "role": "engine", "node": "n1", "service": "serving/chat"}
ENGINE |= {"version": "v1", "model": "atlas"}
CLIENT = {"address": "10.0.1.9", "name": "shop/web", "role": "other", "namespace": "shop"}
FRONT = {"address": GATEWAY["server_ip"], "name": "edge/proxy", "role": "gateway", "service": "edge/proxy"}


def test_site_names_replica_model_and_tenant_and_the_wire_wins_over_it():
    site = Site(
        replicas={"a": {"endpoints": f"{NODE}:8000", "model": "atlas", "version": "7"}},
        tenants={"all": {"networks": "10.0.0.0/8"}, "shop": {"networks": "10.0.1.0/24"}},
    )
    rows = requests(
        exchange("edge", 0), exchange("edge", 9, seq=2, model="atlas-lora", tenant="t"), site=site
    )
    assert [pick(row, "replica", "model", "version", "tenant") for row in rows] == [
        ("a", "atlas", "7", "shop"),
        ("a", "atlas-lora", "7", "t"),
    ]
    assert ["model" in row["estimated"] for row in rows] == [True, False]


@pytest.mark.parametrize(("models", "given"), [(["atlas", "atlas"], "atlas"), (["atlas", "birch"], None)])
def test_failed_request_gets_its_replicas_model_only_if_that_has_no_other(models, given):
    served = [exchange("edge", n, seq=n, model=model) for n, model in enumerate(models)]
    assert requests(*served, exchange("edge", 20_000, **REFUSED))[-1]["model"] == given


def test_discovery_names_both_ends_as_of_the_requests_time():
    successor = ENGINE | {"name": "serving/b", "version": "v2", "start": at(5000), "time": at(5000)}
    legs = exchange("cluster", 0, stream=9000), exchange("cluster", 6000, seq=2)
    rows = requests(*legs, also=pods(ENGINE, CLIENT, successor))
    assert [pick(row, *NAMES) for row in rows] == [
        ("serving/a", "n1", "serving/chat", "atlas", "v1", "shop"),
        ("serving/b", "n1", "serving/chat", "atlas", "v2", "shop"),
    ]


def test_site_file_wins_over_discovery():
    site = Site(
        replicas={"a": {"endpoints": NODE}},
        nodes={"gpu-3": {"addresses": NODE}},
        services={"chat": {"endpoints": NODE}},
    )
    (row,) = requests(exchange("cluster", 0), site=site, also=pods(ENGINE))
    assert pick(row, *NAMES) == ("a", "gpu-3", "chat", "atlas", "v1", None)


def test_discovered_gateway_is_no_replica_and_its_own_failures_count_against_the_service_behind_it():
    own = exchange("edge", 30_000, 1, stream=0, status=503, kind="unary", **GATEWAY)
    rows = requests(*through_proxy(10), own, also=pods(ENGINE, CLIENT, FRONT))
    assert {pick(row, *NAMES) for row in rows[:-1]} == {
        ("serving/a", "n1", "serving/chat", "atlas", "v1", "shop")
    }
    assert pick(rows[-1], "replica", "service", "model", "failed") == (None, "serving/chat", "atlas", True)


def test_gateways_requests_to_a_pod_that_serves_no_inference_are_dropped():
    legs = [leg | {"kind": "unary"} for leg in through_proxy(5)]
    rows = staged(*legs, also=pods(ENGINE | {"role": "other", "model": None}, FRONT))
    assert (rows["requests"], rows["attempts"]) == ([], [])


@pytest.mark.parametrize(("state", "count"), [("ready", 1), ("not_ready", 0)])
@pytest.mark.parametrize("taps", [["cluster"], ["edge", "cluster"]])
def test_refusal_by_a_pod_that_is_starting_is_a_check(state, count, taps):
    legs = [exchange(tap, 0, **REFUSED) for tap in taps]
    assert len(requests(*legs, also=pods(ENGINE | {"state": state}))) == count


@pytest.mark.parametrize(
    ("settings", "client", "tenant"),
    [
        ({}, "10.0.1.9", None),
        ({"trusted": True}, "198.51.100.7", "far"),
        ({"trusted": True, "sources": "10.0.2.2"}, "10.0.1.9", None),
    ],
)
def test_forwarded_client_is_believed_only_from_a_trusted_gateway(settings, client, tenant):
    outside, inside = through_proxy(1)
    tenants = Site(tenants={"far": {"networks": "198.51.100.0/24"}}).tenants
    site = mapped("proxy", **settings).model_copy(update={"tenants": tenants})
    (row,) = requests(
        outside | {"forwarded_for": "6.6.6.6"}, inside | {"forwarded_for": "198.51.100.7"}, site=site
    )
    assert pick(row, "client_id", "tenant") == (client, tenant)
