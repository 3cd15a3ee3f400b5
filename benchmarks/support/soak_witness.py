"""Runs a hoplens command for `benchmarks.soak`, with a clock that can be stepped and a copy of all it sends.

    python -m benchmarks.support.soak_witness FOLDER python -m hoplens ...

FOLDER/clock holds the clock's error in nanoseconds. Each message goes to FOLDER/PID.sent as the collector
hands it to the code that spools and delivers.
"""

import mmap
import os
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

CLOCK = struct.Struct("<q")
_HEAD = struct.Struct("<dI")


def sent_messages(path: Path) -> Iterator[tuple[float, bytes]]:
    """Each with its time on the monotonic clock."""
    with path.open("rb") as file:
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            moment, size = _HEAD.unpack(head)
            if len(value := file.read(size)) == size:
                yield moment, value


def main(folder: Path, arguments: list[str]) -> None:
    with (folder / "clock").open("rb") as file:
        error = mmap.mmap(file.fileno(), CLOCK.size, access=mmap.ACCESS_READ)
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + CLOCK.unpack(error)[0]
    time.time = lambda: time.time_ns() / 1e9

    from hoplens import cli
    from hoplens_collectors.publish.sender import Sender

    copy = os.open(folder / f"{os.getpid()}.sent", os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600)
    send = Sender.send

    def send_and_copy(self, letters):
        os.write(copy, b"".join(_HEAD.pack(time.monotonic(), len(one.value)) + one.value for one in letters))
        send(self, letters)

    Sender.send = send_and_copy
    sys.argv = ["hoplens", *arguments]
    cli.main()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[5:])
