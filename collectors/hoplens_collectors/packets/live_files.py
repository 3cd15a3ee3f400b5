"""Publishing from capture files and pipes."""

import hashlib
import queue
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path

import pyarrow.compute as pc

from hoplens_collectors.packets.files.capture import Capture
from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.live_metrics import count_frames
from hoplens_schemas.clock import END
from hoplens_schemas.record import Report
from hoplens_schemas.site import Site

_LOOK_AHEAD, _MOST_HELD_BYTES = 16, 16 << 20


def recording_name(captures: Mapping[str, Capture], site: Site) -> str:
    """The same for two runs only if they publish the same messages."""
    facts: list[object] = [version("hoplens"), site.model_dump_json(exclude={"worker", "store"})]
    for tap, capture in captures.items():
        files = [Path(file.path).resolve() for file in capture.files]
        facts += [tap, *((str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def counted(tap: str, blocks: Iterator[Frames], stop: threading.Event | None) -> Iterator[Frames]:
    """The same blocks, counted for /metrics. A pipe's end once `stop` is set."""
    return map(partial(count_frames, tap), _until_stopped(blocks, stop) if stop else blocks)


def with_span(reports: Iterator[Report]) -> tuple[Iterator[Report], dict[str, str]]:
    """The same reports, and labels that tell workers which other taps' recordings this one overlaps."""
    ahead, size = [], 0
    for report in islice(reports, _LOOK_AHEAD):
        ahead.append(report)
        size += sum(batch.table.get_total_buffer_size() for batch in report.batches)
        if size > _MOST_HELD_BYTES:
            break
    columns = (batch.table["time"] for report in ahead for batch in report.batches if len(batch.table))
    times = [end.value for column in columns for end in pc.min_max(column).values()]
    labels = {"begins_ns": str(min(times))} if times else {}
    if times and ahead[-1].watermark_ns == END:
        labels["ends_ns"] = str(max(times))
    # A list's iterator lets go of it at its end, which `chain` would not.
    return chain(iter(ahead), reports), labels


def _until_stopped(blocks: Iterator[Frames], stop: threading.Event) -> Iterator[Frames]:
    """A pipe's blocks. They are read in a thread, since a quiet pipe would hold up SIGTERM."""
    handed: queue.Queue[Frames | Exception | None] = queue.Queue()

    def read() -> None:
        try:
            for frames in blocks:
                handed.put(frames)
                # The next block takes this one's memory.
                handed.join()
            handed.put(None)
        except Exception as error:  # The main thread raises it.
            handed.put(error)

    threading.Thread(target=read, name="pipe", daemon=True).start()
    while not stop.is_set():
        try:
            item = handed.get(timeout=0.5)
        except queue.Empty:
            continue
        if item is None:
            return
        if isinstance(item, Exception):
            raise item
        yield item
        handed.task_done()
