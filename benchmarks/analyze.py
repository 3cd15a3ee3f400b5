"""What `hoplens analyze` costs for the same requests over six minutes and over a day, and what the ring of
headers costs the packet collector. The captures are synthetic.

Run: python -m benchmarks.analyze [--rounds N] [--only span|ring]
"""

import argparse
import heapq
import random
import statistics
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.packets import Cost, run
from benchmarks.support.captures import SERVER, write_capture
from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.site import load_site
from tests.support.packets import Connection, chat, pcap

REQUESTS = 17_280
SPANS_S = {"6 minutes": 360, "24 hours": 86_400}
_CLIENTS, _REPLICAS = 200, 4


def write_requests(path: Path, requests: int, span_s: float) -> None:
    """Streamed chats at an even pace, each on a connection of its own."""
    rng, waiting = random.Random(1), list[tuple[int, bytes]]()

    def frames() -> Iterator[tuple[int, bytes]]:
        for number in range(requests):
            ms, first = number * span_s * 1000 / requests, rng.gauss(300, 20)
            ends = f"10.0.1.{1 + number % _CLIENTS}", f"10.0.2.{1 + rng.randrange(_REPLICAS)}"
            ports, isn = (20_000 + number // _CLIENTS, 8000), (rng.getrandbits(32), rng.getrandbits(32))
            own = chat(Connection(*ends, ports, isn).open(ms - 30), ms, first).close(ms + first + 120).frames
            while waiting and waiting[0][0] < own[0][0]:
                yield heapq.heappop(waiting)
            for frame in own:
                heapq.heappush(waiting, frame)
        yield from sorted(waiting)

    with path.open("wb") as file:
        file.write(pcap([]))
        for time_ns, frame in frames():
            file.write(struct.pack("<IIII", *divmod(time_ns, 10**9), len(frame), len(frame)) + frame)


def analyze(capture: Path) -> Cost:
    with tempfile.TemporaryDirectory() as db:
        return run([sys.executable, "-m", "hoplens", "analyze", str(capture), "--db", db])


def span(folder: Path, rounds: int) -> None:
    cases = {f"{REQUESTS:,} requests in {name}": (REQUESTS, seconds) for name, seconds in SPANS_S.items()}
    cases[f"{10 * REQUESTS:,} requests in 10 days"] = 10 * REQUESTS, 10 * 86_400
    paths = {name: folder / f"{number}.pcap" for number, name in enumerate(cases)}
    # A child's peak memory counts from its parent's, so captures are written by another process.
    with ProcessPoolExecutor(1) as writer:
        for name, size in cases.items():
            writer.submit(write_requests, paths[name], *size).result()
    short, long, largest = paths
    analyze(paths[long])
    costs: dict[str, list[Cost]] = {name: [] for name in paths}
    for name in [short, long] * rounds + [largest]:
        costs[name].append(analyze(paths[name]))
    cpu_s = {name: statistics.median(cost.cpu_s for cost in own) for name, own in costs.items()}
    print("| `hoplens analyze` | CPU-seconds | Against the first | Peak MB |\n|---|---|---|---|")
    for name, own in costs.items():
        print(f"| {name} | {cpu_s[name]:.1f} | {cpu_s[name] / cpu_s[short]:.2f} | {own[0].peak_mb:.0f} |")


def ring(folder: Path, rounds: int) -> None:
    """Two collectors read one capture in turns, so both meet the same machine. It fills the ring twice."""
    capture, site = folder / "streams.pcap", load_site(servers=[SERVER], link_rate="100Gbit")
    write_capture(capture, 5000, 6_000_000, tls=True)
    lost, filling_s = [], []
    for _ in range(rounds):
        collectors = [PacketCollector("edge", site, mb) for mb in (0, site.capture.headers_mb)]
        runs = [each.collect(read_capture(str(capture)), 100_000) for each in collectors]
        spent, going = {False: [0.0, 0.0], True: [0.0, 0.0]}, True
        while going:
            full = collectors[1].ring.held.start > 0
            for place, reports in enumerate(runs):
                began = time.process_time()
                going = next(reports, None) is not None
                spent[full][place] += time.process_time() - began
        lost.append(1 - spent[True][0] / spent[True][1])
        filling_s.append(spent[False][1] - spent[False][0])
    print(f"\n| The ring, on 5,000 TLS streams | Median of {rounds} | Least | Most |\n|---|---|---|---|")
    for name, values, form in (
        ("Speed lost once it is full", lost, ".1%"),
        ("CPU-seconds for its first filling, which takes its memory", filling_s, ".2f"),
    ):
        print(f"| {name} |", *(f"{pick(values):{form}} |" for pick in (statistics.median, min, max)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("span", "ring"))
    args = parser.parse_args()
    for part in (span, ring):
        if args.only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder), args.rounds)


if __name__ == "__main__":
    main()
