"""`tcpdump -i any` and the collector on `any`, on real nodes with a bridge, an overlay and NAT."""

import select
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.packets.frames import join
from hoplens_collectors.packets.live_ring import Ring
from hoplens_collectors.packets.wire.summary import headers_of
from hoplens_schemas.site import Site, load_site
from tests.support import needs
from tests.support.captures import results
from tests.support.network import PORT, SERVER, TOKENS
from tests.support.nodes import NODE_B, POD, PUBLISHED, SERVICE, Nodes
from tests.support.packets import collect_blocks, pick, total

LINK_TYPES = ("LINUX_SLL", "LINUX_SLL2")


def has_ended(blocks, port):
    headers = headers_of(join(blocks))
    return any((headers["destination_port"] == port) & (headers["flags"] & 1 != 0))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Three requests from a pod to the Service, and then three from node a to the published port."""
    needs.root()
    folder, live = tmp_path_factory.mktemp("nodes"), {"a": [], "b": []}
    paths = {(node, kind): folder / f"{node}-{kind}" for node in live for kind in LINK_TYPES}
    with Nodes() as nodes, ExitStack() as captures:
        for (node, kind), path in paths.items():
            captures.enter_context(nodes.tcpdump(node, path, kind))
        rings = {node: nodes.inside(node, lambda: Ring("any", 32)) for node in live}
        ports = []
        for role, endpoint in [("pod", SERVICE)] * 3 + [("a", PUBLISHED)] * 3:
            ports.append(nodes.ask_at(role, endpoint))
            for node, ring in rings.items():
                while not has_ended(live[node], ports[-1]):
                    assert select.select([ring], [], [], 60)[0]
                    with ring.take() as frames:
                        live[node].append(join([frames]))
        for path in paths.values():
            deadline = time.monotonic() + 60
            while not has_ended([join([block]) for block in read_capture(str(path))], ports[-1]):
                assert time.monotonic() < deadline
        for ring in rings.values():
            ring.close()
    return SimpleNamespace(paths={key: str(path) for key, path in paths.items()}, live=live, ports=ports)


def requests_of(rows):
    return [
        pick(row, "client_port", "server_ip", "server_port", "chunks")
        for row in sorted(rows, key=lambda r: r["start"])
    ]


def assert_each_packet_once(rows, connections):
    tcp = [row for row in rows["connections"] if row["transport"] == "tcp"]
    assert len(tcp) == connections
    assert [total(tcp, name) for name in ("duplicates", "missed_bytes", "reordered")] == [0, 0, 0]
    # A busy machine makes real retransmissions, but only a few.
    assert total(tcp, "retransmits") <= 2 * connections
    assert all(20_000 < row["client_bytes"] < 30_000 for row in tcp)
    assert total(rows["captures"], "one_way_frames") == 0


@pytest.mark.parametrize("link_type", LINK_TYPES)
def test_published_port_and_overlay_give_each_request_once(seen, link_type):
    rows = results(Site(), edge=seen.paths["b", link_type])
    assert requests_of(rows["requests"]) == [(port, SERVER, PORT, TOKENS) for port in seen.ports]
    assert_each_packet_once(rows, 6)
    read = sum(map(len, read_capture(seen.paths["b", link_type])))
    assert total(rows["captures"], "frames") == read > total(rows["captures"], "duplicates") > read / 2


@pytest.mark.parametrize("link_type", LINK_TYPES)
def test_request_to_a_service_has_the_pods_addresses(seen, link_type):
    rows = results(Site(), edge=seen.paths["a", link_type])
    assert requests_of(rows["requests"])[:3] == [(port, SERVER, PORT, TOKENS) for port in seen.ports[:3]]
    assert rows["requests"][0]["client_ip"] == POD
    assert_each_packet_once(rows, 6)


def test_server_that_is_named_by_its_published_port_is_found_there(seen):
    rows = results(load_site(servers=[PUBLISHED]), edge=seen.paths["b", "LINUX_SLL2"])
    assert requests_of(rows["requests"]) == [(port, NODE_B, 8080, TOKENS) for port in seen.ports[3:]]


def test_host_behind_an_edge_tap_agrees_with_it_on_the_addresses(seen):
    rows = results(Site(), edge=seen.paths["a", "LINUX_SLL2"], cluster=seen.paths["b", "LINUX_SLL2"])
    assert [pick(row, "client_port", "taps") for row in rows["requests"]] == [
        (port, ["edge", "cluster"]) for port in seen.ports
    ]


def test_rows_do_not_depend_on_where_blocks_end(seen):
    whole = join([join([block]) for block in read_capture(seen.paths["b", "LINUX_SLL2"])])
    assert collect_blocks(whole[at : at + 1] for at in range(len(whole))) == collect_blocks([whole])


def test_taps_on_every_node_report_a_request_once_at_its_server(seen):
    expected = [(port, SERVER, PORT, TOKENS) for port in seen.ports]
    rows = results(Site(), **{f"node.{node}": seen.paths[node, "LINUX_SLL2"] for node in "ab"})
    assert requests_of(rows["requests"]) == expected
    assert {tuple(row["taps"]) for row in rows["requests"]} == {("node.b",)}
    live = {node: collect_blocks(blocks, tap=f"node.{node}") for node, blocks in seen.live.items()}
    assert (requests_of(live["a"]["exchanges"]), requests_of(live["b"]["exchanges"])) == ([], expected)
    for own in live.values():
        assert_each_packet_once(own, 6)
