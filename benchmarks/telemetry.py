"""CPU and memory of `hoplens analyze` on long telemetry logs, beside a run on a tiny one.

The logs are made up: 8 GPUs or disks, with random values. `--days 10` reads a folder with a file a day.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

DAY_S = 86_400
START_S = 1_780_000_000
DEVICES = range(8)
_RANDOM = random.Random(1)


def smi(seconds: range) -> Iterator[str]:
    yield "timestamp, index, uuid, utilization.gpu [%], memory.used [MiB], power.draw [W]\n"
    for second in seconds:
        stamp = f"{datetime.fromtimestamp(second, UTC):%Y/%m/%d %T}"
        for gpu in DEVICES:
            busy, used, power = _RANDOM.randrange(101), _RANDOM.randrange(81_000), _RANDOM.uniform(70, 700)
            values = f"{busy} %, {used} MiB, {power:.2f} W"
            yield f"{stamp}.{100 + gpu}, {gpu}, GPU-{gpu:08}-aaaa-bbbb-cccc-000000000000, {values}\n"


def dcgmi(seconds: range) -> Iterator[str]:
    for second in seconds:
        yield f"{second}\n#Entity   GPUTL   TENSO   POWER\nID\n" * (second % 20 == 0 or second == seconds[0])
        for gpu in DEVICES:
            busy, tensor, power = _RANDOM.randrange(101), _RANDOM.random(), _RANDOM.uniform(70, 700)
            yield f"GPU {gpu}   {busy}   {tensor:.3f}   {power:.3f}\n"


def iostat(seconds: range) -> Iterator[str]:
    for second in seconds:
        yield f"{datetime.fromtimestamp(second, UTC):%FT%T%z}\nDevice r/s rkB/s r_await w/s aqu-sz %util\n"
        for disk in DEVICES:
            yield f"nvme{disk}n1 " + " ".join(f"{_RANDOM.uniform(0, 99):.2f}" for _ in range(6)) + "\n"


def prometheus(seconds: range) -> Iterator[str]:
    """Every 15 s, with 15 fields a GPU, of which 5 are read."""
    names = ["GPU_UTIL", "POWER_USAGE", "FB_USED", "GPU_TEMP", "SM_CLOCK", *(f"OTHER_{n}" for n in range(10))]
    for second in seconds[::15]:
        yield f"{second}\n"
        for name in names:
            for gpu in DEVICES:
                labels = (
                    f'gpu="{gpu}",UUID="GPU-{gpu:08}-aaaa-bbbb-cccc-000000000000",modelName="NVIDIA H100"'
                )
                yield f"DCGM_FI_DEV_{name}{{{labels}}} {_RANDOM.randrange(100)}\n"


KINDS: dict[str, Callable[[range], Iterator[str]]] = {
    "nvidia-smi": smi,
    "dcgmi": dcgmi,
    "iostat": iostat,
    "prometheus": prometheus,
}


def measure(kind: str, seconds: int) -> tuple[int, float, float]:
    """Lines, CPU seconds and peak MB."""
    with tempfile.TemporaryDirectory() as name:
        (logs := Path(name, "logs")).mkdir()
        lines = 0
        for start in range(START_S, START_S + seconds, DAY_S):
            with (logs / f"day-{start}").open("w") as file:
                for text in KINDS[kind](range(start, min(start + DAY_S, START_S + seconds))):
                    lines += text.count("\n")
                    file.write(text)
        command = [sys.executable, "-m", "hoplens", "analyze", "--telemetry", f"10.0.2.5={logs}"]
        process = subprocess.Popen([*command, "--db", f"{name}/db"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"analyze failed on {kind}")
        return lines, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--days", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    # The first run may have to compile.
    tiny = min(measure("nvidia-smi", 2) for _ in range(2))
    print("| Log | Lines | CPU seconds | Times the tiny run | Peak MB |\n|---|---|---|---|---|")
    print(f"| Tiny | {tiny[0]} | {tiny[1]:.1f} | 1 | {tiny[2]:.0f} |", flush=True)
    for kind in arguments.kinds:
        for days in arguments.days:
            lines, cpu_s, peak = measure(kind, days * DAY_S)
            row = f"| {kind}, {24 * days} h | {lines:,} | {cpu_s:.1f} | {cpu_s / tiny[1]:.1f} | {peak:.0f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
