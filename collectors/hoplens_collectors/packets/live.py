"""Capturing from interfaces until told to stop."""

import logging
import select
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

import pyarrow as pa

from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.live_metrics import count_frames
from hoplens_collectors.packets.live_ring import RETIRE_MS, Ring, compile_ring
from hoplens_collectors.packets.live_share import Share
from hoplens_collectors.service import SET_BACK_NS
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

    def __init__(self, rings: Sequence[Ring], collectors: Sequence[PacketCollector]) -> None:
        self._collectors = dict(zip(rings, collectors, strict=True))
        self._watermarks = dict.fromkeys(rings, BEGINNING)
        self._tables: dict[Record, list[pa.Table]] = defaultdict(list)
        self._latest_ns = 0

    @property
    def set_back_ns(self) -> int:
        """How far the clock is behind the latest time that it has shown."""
        return self._latest_ns - time.time_ns()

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
        self._latest_ns = max(self._latest_ns, now_ns)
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
    """A few reports a second for all taps together. The last closes what is still open.

    So does one where the clock was set far back. The watermark then falls: what follows is a new source's.
    """

    def new_collectors() -> list[PacketCollector]:
        return [PacketCollector(tap, site) for tap in interfaces]

    with ExitStack() as opened:
        # A ring of one block finds a missing right or a wrong filter before the engine is compiled.
        for interface in interfaces.values():
            Ring(interface, 1, expression, share).close()
        compile_ring()
        collectors = new_collectors()
        rings = [
            opened.enter_context(closing(Ring(i, megabytes, expression, share))) for i in interfaces.values()
        ]
        taps = _Taps(rings, collectors)
        # Else the first engines would outlive a step of the clock.
        del collectors
        log.info("capturing on %s", ", ".join(interfaces.values()))
        gone: list[str] = []
        while not (stop.is_set() or gone):
            taps.read_for(_REPORT_S)
            taps.tick()
            if taps.set_back_ns > SET_BACK_NS:
                log.warning("the clock was set back by %.0f s", taps.set_back_ns / SECOND)
                # The frames that still bear the old time go to the old engines.
                taps.read_for(_IN_KERNEL_NS / SECOND)
                taps.finish()
                yield taps.take()
                taps = _Taps(rings, new_collectors())
            else:
                yield taps.take()
            gone = [ring.interface for ring in rings if not ring.exists()]
        taps.read_for(_IN_KERNEL_NS / SECOND)
    taps.finish()
    yield taps.take()
    if gone:
        raise InputError(f"{gone[0]}: the interface was removed")
