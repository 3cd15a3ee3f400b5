"""Run something in a child under a cap on memory and CPU time, to show that a limit holds.

The caps are on resident memory and CPU seconds, so a busy machine changes neither. A cap on address space
would not do: Arrow, Numba and ClickHouse reserve gigabytes that they never touch.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.needs import ROOT

MEMORY_MB = 1000
CPU_S = 120

_CALL = """
import json, runpy, sys
path, name, arguments, result = sys.argv[1:]
value = runpy.run_path(path)[name](*json.loads(arguments))
with open(result, "w") as file:
    json.dump(value, file)
"""


@dataclass(frozen=True)
class Outcome:
    returncode: int
    stdout: str
    stderr: str
    peak_mb: float
    cpu_s: float


def run(command, *, memory_mb=MEMORY_MB, cpu_s=CPU_S, **options):
    """Run a command, and fail the test if it passes a cap. Its own children count for neither."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        child = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, **options)
        try:
            resource.prlimit(child.pid, resource.RLIMIT_CORE, (0, 0))
            resource.prlimit(child.pid, resource.RLIMIT_CPU, (cpu_s, cpu_s + 1))
            peak_mb, usage = _watch(child, memory_mb)
        finally:
            child.kill()
            child.wait()
        out.seek(0), err.seek(0)
        texts = [file.read().decode(errors="replace") for file in (out, err)]
    outcome = Outcome(child.returncode, *texts, peak_mb, usage.ru_utime + usage.ru_stime)
    assert peak_mb <= memory_mb, f"took more than {memory_mb} MB: {outcome}"
    assert child.returncode != -signal.SIGXCPU, f"took more than {cpu_s} s of CPU: {outcome}"
    assert outcome.cpu_s <= cpu_s, f"took more than {cpu_s} s of CPU: {outcome}"
    return outcome


def hoplens(*arguments, **options):
    return run([sys.executable, "-m", "hoplens", *arguments], **options)


def call(function, *arguments, **caps):
    """Call a module's function in a new interpreter, and give its result. It may assert.

    The arguments and the result travel as JSON, and a path arrives as text.
    """
    with tempfile.NamedTemporaryFile("r") as result:
        where = [function.__code__.co_filename, function.__name__]
        command = [sys.executable, "-c", _CALL, *where, json.dumps(arguments, default=os.fspath), result.name]
        outcome = run(command, cwd=ROOT, **caps)
        assert outcome.returncode == 0, f"exit status {outcome.returncode}\n{outcome.stderr}"
        return json.load(result)


def _watch(child, memory_mb):
    # The peak that wait4 reports includes the parent's, from before the exec.
    peak_mb = 0
    while True:
        peak_mb = max(peak_mb, _peak_mb(child.pid))
        if peak_mb > memory_mb:
            os.kill(child.pid, signal.SIGKILL)
        pid, status, usage = os.wait4(child.pid, os.WNOHANG)
        if pid:
            child.returncode = os.waitstatus_to_exitcode(status)
            return peak_mb, usage
        time.sleep(0.01)


def _peak_mb(pid):
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) / 1024
    return 0
