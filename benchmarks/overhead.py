"""What the collectors add to nginx's latency when they capture on its own interface, from another core.

nginx and one client share a core, and talk over a veth pair. Each round measures with and without
`collect packets` and `collect host`, in alternating order. The intervals are bootstrapped over the rounds.

Run, as root: python -m benchmarks.overhead [--rounds N] [--seconds S]
"""

import argparse
import os
import random
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

from benchmarks.support.pinned import HOPLENS, on_core, running, two_cores
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.records.requests import EXCHANGES
from tests.support.network import PORT, SERVER, Network
from tests.support.stack import wait_for

# A path, and how its answer ends.
WORKLOADS = {
    "Compressing 64 KB of text": ("/text", b"\r\n0\r\n\r\n"),
    "A file of 1 KB": ("/small", b"end"),
}
PERCENTILES = (50, 99)
_WARM_UP = 20
_CONFIG = """
daemon off; master_process off; pid {folder}/pid; error_log stderr notice;
events {{}}
http {{
    access_log off; keepalive_requests 100000000; default_type text/plain;
    server {{
        listen {address}; root {folder};
        location /text {{ gzip on; gzip_comp_level 6; gzip_types text/plain; }}
    }}
}}
"""


def prepare(folder: Path) -> None:
    rng = random.Random(1)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(3000)]
    (folder / "text").write_text(" ".join(rng.choices(words, k=20_000))[: 64 << 10])
    (folder / "small").write_text("x" * 1021 + "end")
    (folder / "nginx.conf").write_text(_CONFIG.format(folder=folder, address=f"{SERVER}:{PORT}"))


def latencies_us(network: Network, path: str, ending: bytes, seconds: float) -> list[float]:
    """One request after another on one connection."""
    request = f"GET {path} HTTP/1.1\r\nHost: bench\r\nAccept-Encoding: gzip\r\n\r\n".encode()
    times = []
    with network.inside("client", lambda: socket.create_connection((SERVER, PORT))) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        deadline = time.perf_counter() + seconds
        while (began := time.perf_counter()) < deadline or len(times) < 2 * _WARM_UP:
            connection.sendall(request)
            answer = b""
            while not answer.endswith(ending):
                answer += (more := connection.recv(1 << 17))
                if not more or not answer.startswith(b"HTTP/1.1 200"):
                    raise SystemExit(f"nginx answered {answer[:200]!r}")
            times.append((time.perf_counter() - began) * 1e6)
    return times[_WARM_UP:]


@contextmanager
def collectors(network: Network, core: int, folder: Path) -> Iterator[None]:
    packets, host = folder / "packets", folder / "host"
    capture = [
        *HOPLENS,
        "collect",
        "packets",
        "--tap",
        "edge=edge",
        "--link-rate",
        "100Gbit",
        "--out",
        packets,
    ]
    sample = [*HOPLENS, "collect", "host", "--interval", 1, "--out", host, "--listen", 0]
    with (
        running(on_core(core, *sample), "/healthz"),
        running([*network.prefix("switch"), *on_core(core, *capture)], "capturing on"),
    ):
        wait_for(lambda: host.exists() and host.stat().st_size > 1000, "the host's first samples")
        yield
    batches = (message.batch for message in read_recording(packets) if message.batch)
    if not any(batch.record is EXCHANGES for batch in batches):
        raise SystemExit("the collector saw no request")
    packets.unlink()
    host.unlink()


def show(name: str, percentile: int, without: np.ndarray, with_them: np.ndarray) -> None:
    """The median over the rounds of each round's own difference."""
    changes = (with_them / without - 1) * 100
    resampled = np.median(np.random.default_rng(1).choice(changes, (10_000, len(changes))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    medians = f"{np.median(without):,.1f} | {np.median(with_them):,.1f}"
    print(
        f"| {name} | p{percentile} | {medians} | {np.median(changes):+.2f}% | {low:+.2f}% to {high:+.2f}% |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=2, help="of each workload in each half of a round")
    args = parser.parse_args()
    own, other = two_cores("nginx")
    os.sched_setaffinity(0, {own})
    results = np.zeros((len(WORKLOADS), len(PERCENTILES), 2, args.rounds))
    with tempfile.TemporaryDirectory() as name, Network() as network:
        folder = Path(name)
        prepare(folder)
        network.ip("switch", f"address add {SERVER}/24 dev edge")
        nginx = ["nginx", "-e", "stderr", "-c", f"{folder}/nginx.conf"]
        with running([*network.prefix("switch"), *nginx], "getrlimit"):
            for number in range(args.rounds):
                for monitored in (number % 2, 1 - number % 2):
                    with collectors(network, other, folder) if monitored else nullcontext():
                        for row, workload in zip(results, WORKLOADS.values(), strict=True):
                            times = latencies_us(network, *workload, args.seconds)
                            row[:, monitored, number] = np.percentile(times, PERCENTILES)
    print("| Request | Latency | Without, µs | With, µs | Change | 95% interval |\n|---|---|---|---|---|---|")
    for workload, row in zip(WORKLOADS, results, strict=True):
        for percentile, halves in zip(PERCENTILES, row, strict=True):
            show(workload, percentile, *halves)


if __name__ == "__main__":
    main()
