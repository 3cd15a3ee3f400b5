"""The mesh: on made-up paths, and among eight hosts in network namespaces."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import random
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from hoplens.cli import build_app
from hoplens_collectors.probes import network
from hoplens_collectors.probes.mesh import locate
from hoplens_collectors.probes.pinger import Pinger
from hoplens_collectors.probes.results import Result, report
from hoplens_sql.store import Store
from tests.support import needs

NODES = [f"n{number}" for number in range(8)]


def paths(rng, loss=lambda a, b: 0, delay_ms=lambda a, b: 0, host_ms=lambda b: 0):
    return [
        Result(
            "round_trip",
            b,
            a,
            sent=200,
            lost=sum(rng.random() < loss(a, b) for _ in range(200)),
            latency_ms=rng.uniform(0.02, 0.08) + delay_ms(a, b),
            target_delay_ms=rng.uniform(0.05, 0.4) + host_ms(b),
        )
        for a, b in itertools.permutations(NODES, 2)
    ]


def named(found):
    return [sentence.partition(":")[0] for sentence in locate(found)]


@pytest.mark.parametrize("seed", range(8))
def test_what_the_bad_paths_share_is_named(seed):
    rng = random.Random(seed)
    one, two = sorted(rng.sample(NODES, 2))
    rack = sorted(["n0", *rng.sample(NODES[1:], rng.randint(1, 4))])
    groups = f"[{', '.join(rack)}] and [{', '.join(node for node in NODES if node not in rack)}]"
    assert named(paths(rng)) == []
    assert named(paths(rng, loss=lambda *ends: 0.04 * (one in ends))) == [f"the link of {one}"]
    both = named(paths(rng, delay_ms=lambda *ends: 2 * (one in ends or two in ends)))
    assert both == [f"the link of {one}", f"the link of {two}"]
    assert named(paths(rng, host_ms=lambda b: 80 * (b == one))) == [
        f"the node {one} itself, and not its link"
    ]
    assert named(paths(rng, delay_ms=lambda a, b: 2 * ((a in rack) != (b in rack)))) == [
        f"the link between {groups}"
    ]
    assert named(paths(rng, loss=lambda *_: 0.2)) == ["what all nodes share, such as their switch"]
    (lone,) = named(paths(rng, loss=lambda *ends: 0.2 * (ends == (one, two))))
    assert lone.startswith(f"the path from {one} to {two}")
    dead = [
        replace(path, sent=0) if path.target == one else path for path in paths(rng) if path.source != one
    ]
    assert named(dead) == [f"{one} answers nobody"]


def test_a_large_mesh_probes_every_node_equally_and_within_the_bound():
    names = [f"gpu-{number}" for number in range(300)]
    probed = Counter(peer for name in names for peer in network.chosen_peers(name, names))
    assert probed == dict.fromkeys(names, network.MOST_PEERS)


def test_a_stranger_gets_no_answer_and_a_peer_that_leaves_is_no_loss():
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        a, b, c = ((f"127.0.0.{number}", free.getsockname()[1]) for number in (2, 3, 4))
        prober, answerer, stranger = Pinger(a, {"b": b}), Pinger(b, {"a": a}), Pinger(c, {"b": b})
    for pinger in (prober, stranger):
        pinger.send("b")
    for pinger in (answerer, answerer, prober, stranger):
        pinger.serve(0.05)
    assert [(result.sent, result.lost) for result in prober.take_results()] == [(1, 0)]
    answerer.close()
    prober.send("b")
    prober.serve(2.1)
    assert [result.verdict for own in (prober, stranger) for result in own.take_results()] == ["silent"] * 2
    prober.close()
    stranger.close()


class Hosts(contextlib.ExitStack):
    """Eight hosts on a bridge. The link of n5 passes through a relay, which can lose or delay frames."""

    loss, delay_s = 0, 0
    addresses = {node: (f"192.0.2.{at + 1}", network.PORT) for at, node in enumerate(NODES)}  # noqa: RUF012

    def build(self):
        self.names = {role: f"hoplens-mesh-{role}-{os.getpid()}" for role in ("switch", *NODES)}
        for name in self.names.values():
            subprocess.run(["ip", "netns", "add", name], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", name])
        lines = ["link add bridge up type bridge", "link add near up type veth peer name port"]
        lines += ["link set port up master bridge"]
        for node in NODES:
            lines.append(f"link add {node} up type veth peer name eth0 netns {self.names[node]}")
            lines += [f"link set {node} master bridge"] * (node != "n5")
        self.ip("switch", lines)
        for at, node in enumerate(NODES):
            # With fixed neighbours, the relay loses only probes.
            lines = [
                f"link set eth0 address 02:00:00:00:00:0{at} up",
                f"address add 192.0.2.{at + 1}/24 dev eth0",
            ]
            lines += [
                f"neighbor add 192.0.2.{n + 1} lladdr 02:00:00:00:00:0{n} dev eth0"
                for n in range(8)
                if n != at
            ]
            self.ip(node, lines)
        loop = asyncio.new_event_loop()
        ends = self.inside("switch", lambda: [self.port(name) for name in ("n5", "near")])
        for source, target in (ends, ends[::-1]):
            loop.add_reader(source, self.forward, loop, source, target)
        (relay := threading.Thread(target=loop.run_forever)).start()
        for step in (loop.close, relay.join, lambda: loop.call_soon_threadsafe(loop.stop)):
            self.callback(step)
        return self

    def ip(self, role, lines):
        subprocess.run(
            ["ip", "-n", self.names[role], "-batch", "-"], input="\n".join(lines).encode(), check=True
        )

    def port(self, name):
        port = self.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
        # PACKET_VNET_HDR keeps the note that a checksum was left to the hardware.
        port.setsockopt(263, 15, 1)
        port.bind((name, 3))
        return port

    def forward(self, loop, source, target):
        frame, address = source.recvfrom(2048)
        if address[2] != socket.PACKET_OUTGOING and random.random() >= self.loss:
            loop.call_later(self.delay_s, target.send, frame)

    def inside(self, role, work):
        def enter_and_work():
            with open(f"/run/netns/{self.names[role]}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_work).result()

    def probe(self):
        """Each node's results, once every path has had 30 probes."""
        stop, results = threading.Event(), {node: [] for node in NODES}

        def run(node):
            for found in network.rounds(node, self.addresses, 100, 1, stop):
                results[node] += [found] * bool(found)

        def least_sent():
            sent = Counter()
            for node, rounds in results.items():
                for found in list(rounds):
                    sent.update({(node, result.target): result.sent or 0 for result in found})
            return min(sent.values()) if len(sent) == 56 else 0

        with ThreadPoolExecutor(8) as threads:
            running = [threads.submit(self.inside, node, lambda node=node: run(node)) for node in NODES]
            deadline = time.monotonic() + 120
            while (
                least_sent() < 30 and time.monotonic() < deadline and not any(own.done() for own in running)
            ):
                time.sleep(0.2)
            # Taken now, since a goodbye may be lost too.
            taken = {node: list(rounds) for node, rounds in results.items()}
            stop.set()
        assert [own.result() for own in running] == [None] * 8
        return taken


@pytest.mark.parametrize(("loss", "delay_s", "words"), [(0.25, 0, "probes lost"), (0, 0.02, "on the wire")])
def test_loss_or_delay_on_one_link_among_eight_hosts(tmp_path, loss, delay_s, words):
    needs.root()
    needs.program("ip")
    with Hosts() as hosts:
        hosts.loss, hosts.delay_s = loss, delay_s
        results = hosts.build().probe()
    times = itertools.count(time.time_ns())
    with Store(tmp_path) as store:
        for node, rounds in results.items():
            reports = [report("network", node, next(times), found, ()) for found in rounds]
            for batch in (batch for own in reports for batch in own.batches):
                store.insert(batch)
    done = CliRunner().invoke(build_app(), ["probe", "mesh", f"--db={tmp_path}"], catch_exceptions=False)
    (line,) = done.output.splitlines()
    assert (done.exit_code, line.partition(":")[0], words in line) == (1, "the link of n5", True)
    if delay_s:
        assert min(r.latency_ms for found in results["n5"] for r in found if r.latency_ms) >= 40
        assert "n5" in {subject for found in results["n0"] for subject, _ in network.findings("n0", found)}
