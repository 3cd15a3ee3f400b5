"""Live capture of a real client and server, through Kafka to ClickHouse."""

import signal
import statistics
import time

import pytest

from hoplens_schemas.clock import SECOND
from tests.live.checks import one_message
from tests.support import needs
from tests.support.network import CLIENT, SERVER, TOKENS
from tests.support.stack import wait_for

DELAY_MS, THINK_MS = 100, 500
ARGUMENTS = ("collect", "packets", "--tap", "edge=edge", "--tap", "cluster=cluster")


@pytest.fixture
def network(network):
    for name in ("curl", "setpriv"):
        needs.program(name)
    return network


def only(network, capabilities):
    return [*network.prefix("switch"), "setpriv", f"--bounding-set={capabilities}"]


def test_injected_delay_shows_in_the_switch_hop(stack, network):
    network.start(delay_ms=DELAY_MS, think_ms=THINK_MS)
    network.relay(stack.broker.port)
    worker = stack.run("worker")
    host = stack.run("collect", "host", "--node", SERVER)
    collector = stack.run(*ARGUMENTS, "--filter", "tcp", prefix=only(network, "-all,+net_raw"))
    wait_for(lambda: collector.alive() and "capturing on" in collector.output, "the capture")
    ports = [network.ask() for _ in range(7)]
    wait_for(lambda: worker.alive() and collector.alive() and stack.count("requests") == 7, "the requests")
    rows = stack.store.rows("SELECT * EXCEPT (start, end, time) FROM requests ORDER BY start")
    assert [(r["client_ip"], r["client_port"], r["kind"], r["chunks"], r["taps"]) for r in rows] == [
        (CLIENT, port, "stream", TOKENS, ["edge", "cluster"]) for port in ports
    ]
    # A busy machine can only add to a delay, so the least of each is the one that was injected.
    assert 2 * DELAY_MS - 1 < min(row["switch_ms"] for row in rows) < 2 * DELAY_MS + 80
    assert THINK_MS - 1 < min(row["cluster_ms"] for row in rows) < THINK_MS + 80
    assert statistics.median(row["client_network_ms"] for row in rows) < DELAY_MS
    wait_for(lambda: stack.count("host_samples"), "the host's samples")
    for command in (collector, host):
        command.stop()
        assert command.exit_code == 0
    closed = "(SELECT 1 FROM connections WHERE transport = 'tcp')"
    wait_for(lambda: stack.count(closed) == 14, "the connections")
    assert stack.store.rows("SELECT max(dropped) AS most FROM captures") == [{"most": 0}]


def test_span_between_a_killed_collector_and_the_next_is_a_gap(stack, network):
    network.relay(stack.broker.port)
    worker = stack.run("worker", "--config", stack.site(idle_s=3)).healthy()
    began_ns, collector = time.time_ns(), stack.run(*ARGUMENTS, prefix=network.prefix("switch"))
    wait_for(lambda: collector.alive() and worker.metric("hoplens_worker_sources", "live"), "its watermark")
    collector.stop(signal.SIGKILL)
    killed_ns = time.time_ns()
    collector = stack.run(*ARGUMENTS, prefix=network.prefix("switch"))
    wait_for(lambda: collector.alive() and "capturing on" in collector.output, "the next capture")
    capturing_ns = time.time_ns()
    query = f"""SELECT toUnixTimestamp64Nano(min(start)) AS first, toUnixTimestamp64Nano(max(end)) AS last
        FROM gaps WHERE cause = 'unwatched' GROUP BY tap HAVING last > {killed_ns} ORDER BY tap"""
    wait_for(lambda: len(stack.store.rows(query)) == 2, "the gaps")
    for gap in stack.store.rows(query):
        assert began_ns < gap["first"] < killed_ns
        assert gap["last"] < capturing_ns + 10 * SECOND


def test_missing_right_and_removed_interface_are_named(stack, network, tmp_path):
    refused = stack.run(*ARGUMENTS, "--out", tmp_path / "none", prefix=only(network, "-all"))
    assert one_message(refused.finish(2)) == "hoplens: edge: capturing needs CAP_NET_RAW, or root"
    collector = stack.run(*ARGUMENTS, "--out", tmp_path / "rows", prefix=network.prefix("switch"))
    wait_for(lambda: collector.alive() and "capturing on" in collector.output, "the capture")
    network.ip("switch", "link delete cluster")
    assert collector.finish(2).endswith("hoplens: cluster: the interface was removed\n")
