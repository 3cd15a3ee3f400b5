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

from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.packets.files.window import STDIN
from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.live_metrics import count_frames
from hoplens_schemas.clock import END
from hoplens_schemas.record import Report
from hoplens_schemas.site import Site

_LOOK_AHEAD = 16


def is_pipe(location: str) -> bool:
    path = Path(location)
    return location == STDIN or (path.exists() and not (path.is_file() or path.is_dir()))


def recording_name(taps: Mapping[str, str], site: Site) -> str:
    """The same for two runs only if they publish the same messages."""
    facts: list[object] = [version("hoplens"), site.model_dump_json(exclude={"worker", "store"})]
    for tap, location in taps.items():
        path = Path(location).resolve()
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        facts += [tap, *((str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def read_blocks(tap: str, location: str, stop: threading.Event) -> Iterator[Frames]:
    """A file that is no capture is refused at once."""
    blocks = _until_stopped(location, stop) if is_pipe(location) else read_capture(location)
    return map(partial(count_frames, tap), blocks)


def with_span(reports: Iterator[Report]) -> tuple[Iterator[Report], dict[str, str]]:
    """The same reports, and labels that tell workers which other taps' recordings this one overlaps."""
    ahead = list(islice(reports, _LOOK_AHEAD))
    columns = (batch.table["time"] for report in ahead for batch in report.batches if len(batch.table))
    times = [end.value for column in columns for end in pc.min_max(column).values()]
    labels = {"begins_ns": str(min(times))} if times else {}
    if times and ahead[-1].watermark_ns == END:
        labels["ends_ns"] = str(max(times))
    return chain(ahead, reports), labels


def _until_stopped(location: str, stop: threading.Event) -> Iterator[Frames]:
    """A pipe's blocks. They are read in a thread, since a quiet pipe would hold up SIGTERM."""
    handed: queue.Queue[Frames | Exception | None] = queue.Queue()

    def read() -> None:
        try:
            for frames in read_capture(location):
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
