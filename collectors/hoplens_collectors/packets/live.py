"""Capturing from interfaces until told to stop."""

import logging
import select
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing

import pyarrow as pa

from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.live_metrics import count_frames
from hoplens_collectors.packets.live_ring import RETIRE_MS, Ring, compile_ring
from hoplens_collectors.packets.live_share import Share
from hoplens_schemas.clock import BEGINNING, MILLISECOND, SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.site import Site

_REPORT_S = 0.4
_IN_KERNEL_NS = 4 * RETIRE_MS * MILLISECOND
"""A frame waits up to two of the ring's periods. The rest allows for a late timer."""

log = logging.getLogger(__name__)


class _Taps:
    """Gathers all taps' rows, so that each record takes one message however busy the rings are."""

    def __init__(self, collectors: Mapping[Ring, PacketCollector]) -> None:
        self._collectors = collectors
        self._watermarks = dict.fromkeys(collectors, BEGINNING)
        self._tables: dict[Record, list[pa.Table]] = defaultdict(list)

    def read_for(self, seconds: float) -> None:
        """The last look at the rings comes after that time, however late this process runs."""
        deadline, left = time.monotonic() + seconds, seconds
        while left > 0:
            left = max(deadline - time.monotonic(), 0)
            for ring in select.select(list(self._collectors), [], [], left)[0]:
                collector = self._collectors[ring]
                with ring.take() as frames:
                    collector.absorb(count_frames(collector.tap, frames))

    def tick(self) -> None:
        now_ns = time.time_ns()
        for ring, collector in self._collectors.items():
            self._add(ring, collector.report() if ring.ready else collector.tick(now_ns - _IN_KERNEL_NS))

    def finish(self) -> None:
        for ring, collector in self._collectors.items():
            self._add(ring, collector.finish())

    def take(self) -> Report:
        batches = [Batch(record, pa.concat_tables(tables)) for record, tables in self._tables.items()]
        self._tables.clear()
        return Report(batches, min(self._watermarks.values()))

    def _add(self, ring: Ring, report: Report) -> None:
        self._watermarks[ring] = report.watermark_ns
        for batch in report.batches:
            self._tables[batch.record].append(batch.table)


def capture(
    interfaces: Mapping[str, str],
    site: Site,
    stop: threading.Event,
    megabytes: int,
    expression: str | None,
    share: Share | None = None,
) -> Iterator[Report]:
    """A few reports a second for all taps together. The last closes what is still open."""
    with ExitStack() as opened:
        # A ring of one block finds a missing right or a wrong filter before the engine is compiled.
        for interface in interfaces.values():
            Ring(interface, 1, expression, share).close()
        compile_ring()
        collectors = [PacketCollector(tap, site) for tap in interfaces]
        rings = [
            opened.enter_context(closing(Ring(i, megabytes, expression, share))) for i in interfaces.values()
        ]
        taps = _Taps(dict(zip(rings, collectors, strict=True)))
        log.info("capturing on %s", ", ".join(interfaces.values()))
        gone: list[str] = []
        while not (stop.is_set() or gone):
            taps.read_for(_REPORT_S)
            taps.tick()
            yield taps.take()
            gone = [ring.interface for ring in rings if not ring.exists()]
        taps.read_for(_IN_KERNEL_NS / SECOND)
    taps.finish()
    yield taps.take()
    if gone:
        raise InputError(f"{gone[0]}: the interface was removed")
