"""Running programs on one core each, and reading what they have used."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HOPLENS = (sys.executable, "-m", "hoplens")


def two_cores(*programs: str) -> tuple[int, int]:
    """It ends the benchmark if those, root or one of the programs are lacking."""
    cores = sorted(os.sched_getaffinity(0))
    if os.geteuid() or len(cores) < 2 or not all(map(shutil.which, ("ip", "taskset", *programs))):
        raise SystemExit(f"this benchmark needs root, two cores, iproute2, {' and '.join(programs)}")
    return cores[0], cores[-1]


def on_core(core: int, *command: object) -> list[str]:
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


@contextmanager
def running(command: list[str], ready: str) -> Iterator[subprocess.Popen[str]]:
    """From when it prints `ready`. It is stopped by SIGTERM, unless it has ended."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            said = ""
            while ready not in said:
                if not (line := process.stdout.readline()):
                    raise SystemExit(f"failed: {' '.join(command)}\n{said}")
                said += line
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            process.send_signal(signal.SIGCONT)
            process.wait()


def cpu_seconds(pid: int) -> float:
    """Of all its threads, from the process's CPU clock, since proc/ rounds to 10 ms."""
    return time.clock_gettime((~pid << 3) | 2)


def peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
