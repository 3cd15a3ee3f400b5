"""Running programs on one core each, in the namespaces of tests.support.network."""

import os
import shutil
import signal
import subprocess
import sys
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
    """From when it writes `ready` to standard error. It is stopped by SIGTERM, unless it has ended."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while ready not in said:
                if not (line := process.stderr.readline()):
                    raise SystemExit(f"failed: {' '.join(command)}\n{said}")
                said += line
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def cpu_seconds(process: subprocess.Popen[str]) -> float:
    user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
