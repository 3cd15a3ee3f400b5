"""What the collectors add to a server's latency when they capture on its own interface, from another core.

The servers and their clients share a core, and are joined by two veth pairs, of which one is captured. Short
blocks of requests come in pairs, in random order: one over the captured link while `collect packets` and
`collect host` run, and one over the other while both are stopped. So the machine's drift falls on both alike.
Halfway, the links change roles. The intervals are bootstrapped over the pairs.

Run, as root: python -m benchmarks.overhead [--seconds S] [--placebo]
"""

import argparse
import asyncio
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.support.pinned import HOPLENS, on_core, running, two_cores
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.records.connections import CAPTURES
from hoplens_schemas.records.exchanges import EXCHANGES
from tests.support.network import CLIENT, PORT, SERVER, Network
from tests.support.stack import wait_for

Connect = Callable[[int], socket.socket]
"""Opens a connection to a port of the servers, over one of the links."""
Block = Callable[[Connect], dict[str, list[float]]]
"""Makes a fixed number of requests, and gives their latencies in seconds by what was timed."""

PERCENTILES = (50, 99)
# Each link, with the namespace and the address at its far end.
LINKS = {"edge": ("client", CLIENT), "cluster": ("server", "192.0.2.3")}
NGINX_PORT = PORT + 1
PREFILL_MS = 40
STREAMS = 16
_STAGGER_S = 0.0025
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_RESAMPLES = 1000
_CONFIG = """
daemon off; master_process off; pid {folder}/pid; error_log stderr notice;
events {{}}
http {{
    access_log off; default_type text/plain;
    server {{
        listen {address}; root {folder};
        location /text {{ gzip on; gzip_comp_level 6; gzip_types text/plain; }}
    }}
}}
"""


def from_nginx(name: str, path: str, ending: bytes, count: int, connect: Connect) -> dict[str, list[float]]:
    """One request after another. A connection's first is left out."""
    request = f"GET {path} HTTP/1.1\r\nHost: bench\r\nAccept-Encoding: gzip\r\n\r\n".encode()
    times = []
    with connect(NGINX_PORT) as connection:
        for _ in range(1 + count):
            began, answer = time.perf_counter(), b""
            connection.sendall(request)
            while not answer.endswith(ending):
                answer += (more := connection.recv(1 << 17))
                if not more or not answer.startswith(b"HTTP/1.1 200"):
                    raise SystemExit(f"nginx answered {answer[:200]!r}")
            times.append(time.perf_counter() - began)
    return {name: times[1:]}


def streams(connect: Connect) -> dict[str, list[float]]:
    """Overlapping requests to aiohttp, which waits as for a prefill and then sends 8 tokens 20 ms apart."""

    async def ask(connection: socket.socket, delay_s: float) -> tuple[float, float]:
        reader, writer = await asyncio.open_connection(sock=connection)
        await asyncio.sleep(delay_s)
        began = time.perf_counter()
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: bench\r\nContent-Length: 2\r\n\r\n{}")
        await reader.readuntil(b"data: ")
        first = time.perf_counter()
        await reader.readuntil(_LAST_CHUNK)
        last = time.perf_counter()
        writer.close()
        return first - began, last - began

    async def ask_all() -> list[tuple[float, float]]:
        return await asyncio.gather(*[ask(connect(PORT), n * _STAGGER_S) for n in range(1, STREAMS + 1)])

    firsts, lasts = zip(*asyncio.run(ask_all()), strict=True)
    return {"A stream, to its first token": list(firsts), "A stream, to its end": list(lasts)}


# Each with its share of the time.
WORKLOADS: tuple[tuple[Block, float], ...] = (
    (streams, 0.6),
    (partial(from_nginx, "Compressing 64 KB of text", "/text", _LAST_CHUNK, 4), 0.3),
    (partial(from_nginx, "A file of 1 KB", "/small", b"end", 100), 0.1),
)


@contextmanager
def servers(network: Network, folder: Path) -> Iterator[None]:
    """In the switch's namespace, at one address that both links reach."""
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(3000)]
    (folder / "text").write_text(" ".join(rng.choices(words, k=20_000))[: 64 << 10])
    (folder / "small").write_text("x" * 1021 + "end")
    (folder / "nginx.conf").write_text(_CONFIG.format(folder=folder, address=f"{SERVER}:{NGINX_PORT}"))
    network.ip("switch", f"address add {SERVER}/32 dev lo")
    for link, (role, address) in LINKS.items():
        network.ip(role, "-4 address flush dev eth0")
        network.ip(role, f"address add {address}/24 dev eth0")
        network.ip("switch", f"route add {address} dev {link}")
    inside = network.prefix("switch")
    with (
        running([*inside, "nginx", "-e", "stderr", "-c", f"{folder}/nginx.conf"], "getrlimit"),
        running([*inside, sys.executable, "-m", Network.__module__, "server", str(PREFILL_MS)], "ready"),
    ):
        yield


@contextmanager
def collectors(network: Network, link: str, core: int, folder: Path) -> Iterator[list[subprocess.Popen[str]]]:
    packets, host = folder / f"packets-{link}", folder / f"host-{link}"
    collect = on_core(core, *HOPLENS, "collect")
    capture = ["packets", "--tap", f"edge={link}", "--link-rate", "100Gbit", "--out", str(packets)]
    with (
        running(
            [*collect, "host", "--interval", "1", "--out", str(host), "--listen", "0"], "/healthz"
        ) as one,
        running([*network.prefix("switch"), *collect, *capture], "capturing on") as other,
    ):
        wait_for(lambda: host.exists() and host.stat().st_size > 1000, "the host's first samples")
        yield [one, other]
    batches = [message.batch for message in read_recording(packets) if message.batch]
    drops = (batch.table["reported_drops"].to_pylist() for batch in batches if batch.record is CAPTURES)
    if not any(batch.record is EXCHANGES for batch in batches) or any(map(any, drops)):
        raise SystemExit("the collector saw no request, or lost frames")


def open_over(network: Network, link: str, port: int) -> socket.socket:
    connection: socket.socket = network.inside(LINKS[link][0], socket.socket)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.connect((SERVER, port))
    return connection


def pairs(
    block: Block, ways: list[Connect], processes: list[subprocess.Popen[str]], seconds: float
) -> Iterator[tuple[str, list[list[float]]]]:
    """For each pair of blocks and each thing timed, the latencies without the collectors and with them."""
    rng, deadline = random.Random(1), time.monotonic() + seconds
    while time.monotonic() < deadline:
        halves = {}
        for monitored in rng.sample((False, True), 2):
            for process in processes:
                process.send_signal(signal.SIGCONT if monitored else signal.SIGSTOP)
            halves[monitored] = block(ways[monitored])
        yield from ((name, [times, halves[True][name]]) for name, times in halves[False].items())


def show(name: str, latencies_us: NDArray[np.float64]) -> None:
    """Its axes are the pair, without or with, and the request. Percentiles are over all the pairs."""
    count, rng = len(latencies_us), np.random.default_rng(1)
    samples = (latencies_us[rng.integers(count, size=count)] for _ in range(_RESAMPLES))
    resampled = np.array([np.percentile(sample, PERCENTILES, axis=(0, 2)) for sample in samples])
    lows, highs = np.percentile(resampled[..., 1] / resampled[..., 0] - 1, [2.5, 97.5], axis=0)
    measured = np.percentile(latencies_us, PERCENTILES, axis=(0, 2))
    for percentile, (without, with_them), low, high in zip(PERCENTILES, measured, lows, highs, strict=True):
        cells = (
            f"{without:,.1f} | {with_them:,.1f} | {with_them / without - 1:+.2%} | {low:+.2%} to {high:+.2%}"
        )
        print(f"| {name} | {count:,} | p{percentile} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=200, help="of requests, in all")
    parser.add_argument("--placebo", action="store_true", help="start no collector, to check the method")
    args = parser.parse_args()
    own, other = two_cores("nginx")
    os.sched_setaffinity(0, {own})
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as name, Network() as network, servers(network, Path(name)):
        for plain, captured in (LINKS, reversed(LINKS)):
            ways: list[Connect] = [partial(open_over, network, link) for link in (plain, captured)]
            watching = nullcontext([]) if args.placebo else collectors(network, captured, other, Path(name))
            with watching as processes:
                for block, share in WORKLOADS:
                    # The first requests resolve addresses, and have the programs load their libraries.
                    list(pairs(block, ways, processes, 0.5))
                    for timed, pair in pairs(block, ways, processes, share * args.seconds / 2):
                        results[timed].append(pair)
    print("| Request | Pairs | Latency | Without, µs | With, µs | Change | 95% interval |")
    print("|---|---|---|---|---|---|---|")
    for timed, latencies in results.items():
        show(timed, np.array(latencies) * 1e6)


if __name__ == "__main__":
    main()
