"""Reading several sources as one."""

import queue
import threading
from collections.abc import Iterable, Iterator

from hoplens_schemas.clock import BEGINNING, END, SECOND
from hoplens_schemas.record import Report

SET_BACK_NS = 30 * SECOND
"""A collector's watermark waits for a clock that is set back by less. After more, it starts over."""


def merge(sources: Iterable[Iterator[Report]], *, live: bool = False) -> Iterator[Report]:
    """Reports from whichever source is furthest behind, each with the watermark that all have reached.

    It falls only with a `live` source's, whose clock has been set back.
    """
    watermarks = dict.fromkeys(sources, BEGINNING)
    while watermarks:
        source = min(watermarks, key=watermarks.__getitem__)
        report = next(source, None) or Report((), END)
        watermarks[source] = max(BEGINNING if live else watermarks[source], report.watermark_ns)
        if report.watermark_ns == END:
            del watermarks[source]
        yield Report(report.batches, min(watermarks.values(), default=END))


def as_they_come(sources: Iterable[Iterator[Report]]) -> Iterator[Report]:
    """The same for live sources, none of which may wait for one that is quiet or whose clock is behind."""
    watermarks = dict.fromkeys(sources, BEGINNING)
    ready: queue.Queue[tuple[Iterator[Report], Report | Exception]] = queue.Queue(1)

    def read(source: Iterator[Report]) -> None:
        report = Report((), BEGINNING)
        try:
            while report.watermark_ns != END:
                ready.put((source, report := next(source, None) or Report((), END)))
        except Exception as error:  # The main thread raises it.
            ready.put((source, error))

    for source in watermarks:
        threading.Thread(target=read, args=(source,), name="source", daemon=True).start()
    while min(watermarks.values(), default=END) != END:
        source, report = ready.get()
        if isinstance(report, Exception):
            raise report
        watermarks[source] = report.watermark_ns
        yield Report(report.batches, min(watermarks.values()))
