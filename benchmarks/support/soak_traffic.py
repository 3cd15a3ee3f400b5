"""The requests of `benchmarks.soak`: made-up frames, written to a collector's two pipes as time passes."""

import fcntl
import heapq
import itertools
import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tests.support import packets
from tests.support.rows import at

TAPS = ("edge", "cluster")
_PER_SECOND = 5
_CLIENTS = 100
_STEP_S = 0.5
_numbers = itertools.count()


class Traffic(threading.Thread):
    """Each request has a connection, and so a client's address and port, of its own."""

    def __init__(self, folder: Path, seed: int, clock_error_ns: Callable[[], int]) -> None:
        super().__init__(daemon=True)
        self.asked: dict[tuple[str, int], float] = {}
        """When each request began, on the monotonic clock."""
        self.paths = {tap: folder / f"{tap}-{seed}.pipe" for tap in TAPS}
        self._rng = random.Random(seed)
        self._clock_error_ns = clock_error_ns
        self._asking = self._read = True
        self._unwritten: dict[int, bytes] = {}
        for path in self.paths.values():
            os.mkfifo(path)
            pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
            self._unwritten[pipe] = packets.pcap([])

    def end(self, *, is_read: bool) -> None:
        """Close the pipes. While they are read, the open requests finish first."""
        self._asking, self._read = False, is_read
        self.join()

    def run(self) -> None:
        frames: list[tuple[int, bytes]] = []
        while self._read and (self._asking or frames or any(self._unwritten.values())):
            now_ns, error_ns = time.time_ns(), self._clock_error_ns()
            due = []
            while frames and frames[0][0] <= now_ns:
                time_ns, frame = heapq.heappop(frames)
                due.append((time_ns + error_ns, frame))
            data = packets.pcap(due).removeprefix(packets.pcap([]))
            for pipe in self._unwritten:
                self._unwritten[pipe] += data
                with suppress(BlockingIOError):
                    self._unwritten[pipe] = self._unwritten[pipe][os.write(pipe, self._unwritten[pipe]) :]
            for _ in range(self._rng.randint(0, round(2 * _PER_SECOND * _STEP_S)) if self._asking else 0):
                start_ns = now_ns + self._rng.randrange(50_000_000, 550_000_000)
                for time_ns, frame in self._request():
                    heapq.heappush(frames, (start_ns + time_ns - at(0), frame))
            time.sleep(_STEP_S)
        for pipe in self._unwritten:
            os.close(pipe)

    def _request(self) -> list[tuple[int, bytes]]:
        rng, (round_, port) = self._rng, divmod(next(_numbers), 50_000)
        client = f"10.1.{round_}.{rng.randrange(_CLIENTS) + 1}", 10_000 + port
        self.asked[client] = time.monotonic()
        isn = rng.getrandbits(31), rng.getrandbits(31)
        connection = packets.Connection(client[0], f"10.0.2.{rng.randint(1, 2)}", (client[1], 8000), isn)
        first_ms, tokens = rng.uniform(100, 400), rng.randint(3, 12)
        packets.chat(connection.open(), first=first_ms, tokens=tokens).close(first_ms + 20 * tokens + 50)
        return connection.frames
