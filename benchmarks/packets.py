"""`hoplens collect packets` beside its peers on the same files; the memory and start-up of `hoplens analyze`.

It needs tcptrace, tcpdump, tshark, NFStream, ../shared/engines and 4 GB in the temporary folder.

Run: python -m benchmarks.packets [--scale X] [--rounds N] [--only WORD...] [--all-peers]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from benchmarks.support.captures import write_capture, write_joined, write_repeated, write_short

CONNECTIONS = 5000
TSHARK_PACKETS = 300_000
RECORDINGS = sorted((Path(__file__).resolve().parents[2] / "shared" / "engines").glob("*/*.pcap.xz"))
_SITE = ("--link-rate", "100Gbit")
# Each of its meters reads the whole file, so one costs the least.
_NFSTREAM = "import sys, nfstream; assert sum(1 for _ in nfstream.NFStreamer(sys.argv[1], n_meters=1, {}))"


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    wall_s: float
    peak_mb: float


def run(command: list[str], environment: dict[str, str] | None = None) -> Cost:
    began = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet, env=os.environ | (environment or {}))
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - began, usage.ru_maxrss / 1024)


def analyze(capture: Path, environment: dict[str, str] | None = None) -> Cost:
    with tempfile.TemporaryDirectory() as db:
        return run(
            [sys.executable, "-m", "hoplens", "analyze", str(capture), *_SITE, "--db", db], environment
        )


def collect(capture: Path) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        options = ["--tap", f"edge={capture}", *_SITE, "--out", f"{folder}/rows", "--listen", "0"]
        return run([sys.executable, "-m", "hoplens", "collect", "packets", *options])


def peer(command: str) -> Callable[[Path], Cost]:
    return lambda capture: run([*command.split(), str(capture)])


def nfstream(options: str) -> Callable[[Path], Cost]:
    return lambda capture: run([sys.executable, "-c", _NFSTREAM.format(options), str(capture)])


OURS, TSHARK = "`hoplens collect packets`", f"`tshark -q -z conv,tcp`, first {TSHARK_PACKETS:,} packets"
ALWAYS: dict[str, Callable[[Path], Cost]] = {
    OURS: collect,
    "`tcptrace -n -l -r`": peer("tcptrace -n -l -r"),
    "`tcpdump --count`, a bare read": peer("tcpdump --count -r"),
}
NFSTREAM = "NFStream, its defaults"
SLOW: dict[str, Callable[[Path], Cost]] = {
    "`hoplens analyze`": analyze,
    NFSTREAM: nfstream(""),
    "NFStream with statistics": nfstream("statistical_analysis=True"),
    TSHARK: peer(f"tshark -n -q -z conv,tcp -c {TSHARK_PACKETS} -r"),
}
WORKLOADS: dict[str, Callable[[Path, float], int]] = {
    "5,000 TLS streams": lambda path, scale: write_capture(path, CONNECTIONS, int(6e6 * scale), tls=True),
    "5,000 TLS connections joined mid-stream": lambda path, scale: write_joined(
        path, CONNECTIONS, int(6e6 * scale)
    ),
    "Real engines, many at once": lambda path, scale: write_repeated(
        path, RECORDINGS, int(4e6 * scale), at_once=True
    ),
    "Real engines, one after another": lambda path, scale: write_repeated(
        path, RECORDINGS, int(4e6 * scale), at_once=False
    ),
    "5,000 clear-text SSE streams": lambda path, scale: write_capture(
        path, CONNECTIONS, int(4e6 * scale), False
    ),
    "Short connections": lambda path, scale: write_short(path, int(40 * scale) * CONNECTIONS, CONNECTIONS),
    "A million open connections": lambda path, scale: write_short(path, 10**6, 10**5, close=False),
    "5,000 TLS streams, colliding tuples": lambda path, scale: write_capture(
        path, CONNECTIONS, int(3e6 * scale), tls=True, colliding=True
    ),
}


def speed(workload: str, tools: list[str], capture: Path, packets: int, tiny: Path, rounds: int) -> None:
    """Start-up is the cost of a file of one connection, and is taken off. Most slow tools run once."""
    rates: dict[str, list[float]] = {name: [] for name in tools}
    peaks: dict[str, float] = {}
    repeated = [name for name in tools if name in ALWAYS or name == NFSTREAM]
    for number in range(rounds):
        for name in tools if number == rounds // 2 else repeated:
            tool = (ALWAYS | SLOW)[name]
            before, cost, after = tool(tiny), tool(capture), tool(tiny)
            read = min(packets, TSHARK_PACKETS) if name == TSHARK else packets
            # The lesser start-up never flatters a tool.
            rates[name].append(read / (cost.cpu_s - min(before.cpu_s, after.cpu_s)) / 1e6)
            peaks[name] = cost.peak_mb
    for name, values in rates.items():
        rate = statistics.median(values)
        spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
        ratio = f"{statistics.median(rates[OURS]) / rate:.2f}x" if name != OURS else ""
        label = f"{workload}, {packets:,} packets" if name == OURS else ""
        print(f"| {label} | {name} | {rate:.3f}{spread} | {ratio} | {peaks[name]:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the captures' length")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", nargs="+", help="for each word, the first workload that has it; no slow peers"
    )
    parser.add_argument("--all-peers", action="store_true", help="run the slow ones on every workload")
    args = parser.parse_args()
    if missing := [name for name in ("tcptrace", "tcpdump", "tshark") if not shutil.which(name)]:
        raise SystemExit(f"this benchmark needs {' and '.join(missing)} on PATH")
    named = [[name for name in WORKLOADS if word in name][:1] for word in args.only or WORKLOADS]
    chosen = list(chain(*named))
    # A child's peak memory counts from its parent's, so captures are written by another process.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        tiny, large = Path(folder, "tiny.pcap"), Path(folder, "large.pcap")
        write_capture(tiny, 1, 200, tls=True)
        print("| Capture | Tool | Million packets per CPU-second | The collector's lead | Peak MB |")
        print("|---|---|---|---|---|")
        for name in chosen:
            packets = writer.submit(write, name, large, args.scale).result()
            tools = [*ALWAYS, *(SLOW if args.all_peers or (name == chosen[0] and not args.only) else ())]
            speed(name, tools, large, packets, tiny, args.rounds)
        if args.only:
            return
        print("\n| `hoplens analyze` | Result |\n|---|---|")
        small = statistics.median(analyze(tiny).wall_s for _ in range(3))
        print(f"| A small file into a new database | {small:.1f} s |")
        first = analyze(tiny, {"NUMBA_CACHE_DIR": folder})
        print(f"| The same on a first run, which compiles | {first.wall_s:.0f} s |")
        for scale in (0.25, 2.5):
            packets = writer.submit(write, chosen[0], large, scale * args.scale).result()
            print(f"| Peak memory for {packets:,} packets | {analyze(large).peak_mb:.0f} MB |")


def write(workload: str, path: Path, scale: float) -> int:
    packets = WORKLOADS[workload](path, scale)
    # Else the first tool would share the machine with the write-back.
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return packets


if __name__ == "__main__":
    main()
