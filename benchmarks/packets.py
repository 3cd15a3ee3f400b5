"""`hoplens analyze` beside tcptrace on the same files, its memory as a file grows, and its start-up.

Run: python -m benchmarks.packets [--packets N] [--rounds N]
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
from dataclasses import dataclass
from pathlib import Path

from benchmarks.captures import SERVER, write_capture

CONNECTIONS = 5000
_COLLECT = (
    "import sys; from hoplens_collectors.packets.collector import collect_frames;"
    "from hoplens_collectors.packets.files import read_capture; from hoplens_schemas.site import Site;"
    "sum(1 for _ in collect_frames('edge', read_capture(sys.argv[1]), Site(link_rate=1e11)))"
)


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
        options = ["--server", SERVER, "--link-rate", "100Gbit", "--db", db]
        return run([sys.executable, "-m", "hoplens", "analyze", str(capture), *options], environment)


TOOLS: dict[str, Callable[[Path], Cost]] = {
    "tcptrace -n -l -r": lambda capture: run(["tcptrace", "-n", "-l", "-r", str(capture)]),
    "hoplens analyze": analyze,
    "its packet collector alone": lambda capture: run([sys.executable, "-c", _COLLECT, str(capture)]),
}


def speed(capture: Path, packets: int, tiny: Path, rounds: int) -> None:
    """Start-up is the cost of a file of one connection, and is taken off."""
    seconds: dict[str, list[float]] = {name: [] for name in TOOLS}
    for _ in range(rounds):
        for name, tool in TOOLS.items():
            # Each finds the file in the page cache, and its own memory as warm as the start-up run does.
            run(["cat", str(capture)])
            tool(tiny)
            seconds[name].append(tool(capture).cpu_s - tool(tiny).cpu_s)
    rates = {name: packets / statistics.median(values) for name, values in seconds.items()}
    for name, rate in rates.items():
        ratio = rate / rates["tcptrace -n -l -r"]
        print(f"  {name:28} {rate / 1e6:5.2f} M packets per CPU-second  {ratio:4.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packets", type=int, default=8_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not shutil.which("tcptrace"):
        raise SystemExit("this benchmark needs tcptrace on PATH")
    with tempfile.TemporaryDirectory() as folder:
        tiny, large = Path(folder, "tiny.pcap"), Path(folder, "large.pcap")
        write_capture(tiny, 1, 200, tls=True)
        print(f"First run, compiling: {analyze(tiny, {'NUMBA_CACHE_DIR': folder}).wall_s:.1f} s")
        analyze(tiny)
        print(f"Small file, new database: {statistics.median(analyze(tiny).wall_s for _ in range(3)):.1f} s")
        for tls in (False, True):
            packets = write_capture(large, CONNECTIONS, args.packets, tls)
            print(f"{packets:,} packets, {CONNECTIONS:,} connections, {'TLS' if tls else 'clear-text SSE'}:")
            speed(large, packets, tiny, args.rounds)
        print("Peak memory of analyze:")
        for share in (0.25, 2.5):
            packets = write_capture(large, CONNECTIONS, int(share * args.packets), tls=True)
            print(f"  {packets:>12,} packets  {analyze(large).peak_mb:5.0f} MB")


if __name__ == "__main__":
    main()
