"""The lab's child processes."""

import ctypes
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hoplens_schemas.errors import InputError

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_START_S = 300
_STOP_S = 40


class Child:
    """A process that writes FOLDER/NAME.log and NAME.pid. Start it from a thread that outlives it."""

    def __init__(self, name: str, folder: Path, command: Sequence[str], env: Mapping[str, str] = {}) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self._command = command
        self._env = env
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HOPLENS_")}
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | dict(self._env),
                # Ctrl-C must reach only the lab, which stops its children in order.
                process_group=0,
                preexec_fn=_end_with_parent() if sys.platform == "linux" else None,
            )
        self.log.with_suffix(".pid").write_text(f"{self.pid}\n")

    @property
    def pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return None if self._process is None else self._process.poll()

    def wait_until(self, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _START_S
        while not ready():
            if not self.running or time.monotonic() > deadline:
                raise InputError(f"{self.name} did not start; see {self.log}")
            time.sleep(0.1)

    def send(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def stop(self, number: int = signal.SIGTERM) -> None:
        if self._process is None:
            return
        self._process.send_signal(number)
        try:
            self._process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self.log.with_suffix(".pid").unlink(missing_ok=True)


class Server(Child):
    port: int

    def wait_ready(self) -> None:
        self.wait_until(lambda: is_listening(self.port))


def ports(record: Path, count: int) -> list[int]:
    """The loopback ports in `record` if they are free, else new ones, so clients outlive a lab's restart."""
    chosen = [int(text) for text in re.findall(r"[0-9]+", record.read_text())] if record.exists() else []
    while len(set(chosen)) != count or not all(map(_is_free, chosen)):
        # Below the range that outgoing connections use, so that they stay free.
        chosen = random.SystemRandom().sample(range(20_000, 32_000), count)
    record.write_text(" ".join(map(str, chosen)) + "\n")
    return chosen


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except (OSError, OverflowError):
            return False
    return True


def write_private(path: Path, text: str) -> None:
    """Write a file that appears whole, and that only its owner can read."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _end_with_parent() -> Callable[[], object]:
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
