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
from hoplens_collectors.packets.copies import compile_filter
from hoplens_collectors.packets.files.steps import LEAST_STEP_NS
from hoplens_collectors.packets.frames import NO_FRAMES
from hoplens_collectors.packets.live_metrics import count_frames
from hoplens_collectors.packets.live_ring import RETIRE_MS, Ring, compile_ring, physical_interfaces
from hoplens_collectors.packets.live_share import Share
from hoplens_collectors.packets.slices.live import Slicer
from hoplens_collectors.packets.slices.ring import unpack
from hoplens_schemas.clock import BEGINNING, MILLISECOND, SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.site import Site

_REPORT_S = 0.4
_IN_KERNEL_NS = 4 * RETIRE_MS * MILLISECOND
"""A frame waits up to two of the ring's periods. The rest allows for a late timer."""

log = logging.getLogger(__name__)


class _Taps:
    """Gathers all taps' rows, so that each record takes one message however busy the rings are."""

    def __init__(
        self, rings: Sequence[Ring], collectors: Sequence[PacketCollector], slicer: Slicer | None
    ) -> None:
        self._collectors = dict(zip(rings, collectors, strict=True))
        self._slicer = slicer
        self._watermarks = dict.fromkeys(rings, BEGINNING)
        self._tables: dict[Record, list[pa.Table]] = defaultdict(list)
        self._boot_ns = _boot_time_ns()

    @property
    def step_ns(self) -> int:
        """How far the clock has been stepped, if that is enough to matter. Slewing does not count."""
        step = _boot_time_ns() - self._boot_ns
        return step if abs(step) > LEAST_STEP_NS else 0

    def read_for(self, seconds: float) -> None:
        """The last look at the rings comes after that time, however late this process runs."""
        deadline, left = time.monotonic() + seconds, seconds
        while left > 0:
            left = max(deadline - time.monotonic(), 0)
            cutting = self._slicer is not None and self._slicer.busy
            ready = select.select(list(self._collectors), [], [], 0 if cutting else left)[0]
            for ring in ready:
                collector = self._collectors[ring]
                with ring.take() as frames:
                    # A request with a frame on each side of a step would get a wrong duration.
                    if self.step_ns:
                        return
                    collector.absorb(count_frames(collector.tap, frames))
            if cutting and not ready:
                self._cut()

    def tick(self) -> None:
        now_ns = time.time_ns()
        if self.step_ns:
            return
        if self._slicer:
            self._slicer.listen()
        self._cut()
        for ring, collector in self._collectors.items():
            self._add(ring, collector.report() if ring.ready else collector.tick(now_ns - _IN_KERNEL_NS))

    def finish(self) -> None:
        for ring, collector in self._collectors.items():
            self._add(ring, collector.finish())

    def take(self) -> Report:
        batches = [Batch(record, pa.concat_tables(tables)) for record, tables in self._tables.items()]
        self._tables.clear()
        return Report(batches, min(self._watermarks.values()))

    def _cut(self) -> None:
        for ring, collector in self._collectors.items():
            if self._slicer:
                watermark_ns = self._watermarks[ring]
                self._add(ring, Report(self._slicer.work(collector, watermark_ns), watermark_ns))

    def _add(self, ring: Ring, report: Report) -> None:
        self._watermarks[ring] = report.watermark_ns
        for batch in report.batches:
            self._tables[batch.record].append(batch.table)


def _boot_time_ns() -> int:
    """By the wall clock, so it moves only when that is stepped. Of two readings one was not interrupted."""
    return max(time.time_ns() - time.monotonic_ns() for _ in range(2))


def capture(
    interfaces: Mapping[str, str],
    site: Site,
    stop: threading.Event,
    megabytes: int,
    expression: str | None,
    share: Share | None = None,
    kafka: str | None = None,
) -> Iterator[Report]:
    """A few reports a second for all taps together. The last closes what is still open.

    So does one where the clock was stepped. The watermark then falls: what follows is a new source's.
    With `kafka`, the packets of the incidents that it announces are kept.
    """
    headers_mb = site.capture.headers_mb if kafka else 0

    def new_collectors() -> list[PacketCollector]:
        return [PacketCollector(tap, site, headers_mb, physical_interfaces()) for tap in interfaces]

    with ExitStack() as opened:
        # A ring of one block finds a missing right or a wrong filter before the engine is compiled.
        for interface in interfaces.values():
            Ring(interface, 1, expression, share).close()
        _compile()
        collectors = new_collectors()
        slicer = None
        if kafka and headers_mb:
            slicer = opened.enter_context(closing(Slicer(Kafka.at(kafka), site, list(interfaces))))
        rings = [
            opened.enter_context(closing(Ring(i, megabytes, expression, share))) for i in interfaces.values()
        ]
        taps = _Taps(rings, collectors, slicer)
        # Else the first engines would outlive a step of the clock.
        del collectors
        log.info("capturing on %s", ", ".join(interfaces.values()))
        gone: list[str] = []
        while not (stop.is_set() or gone):
            taps.read_for(_REPORT_S)
            taps.tick()
            if step_ns := taps.step_ns:
                log.warning(
                    "the clock was set %s by %.0f s",
                    "back" if step_ns < 0 else "forward",
                    abs(step_ns) / SECOND,
                )
                taps.finish()
                yield taps.take()
                _discard_frames(rings)
                taps = _Taps(rings, new_collectors(), slicer)
            else:
                yield taps.take()
            gone = [ring.interface for ring in rings if not ring.exists()]
        taps.read_for(_IN_KERNEL_NS / SECOND)
    taps.finish()
    yield taps.take()
    if gone:
        raise InputError(f"{gone[0]}: the interface was removed")


def _compile() -> None:
    """Now, so that no ring fills meanwhile."""
    compile_ring()
    compile_filter()
    unpack(NO_FRAMES.data)


def _discard_frames(rings: Sequence[Ring]) -> None:
    """Those that the kernel holds may bear either time."""
    time.sleep(_IN_KERNEL_NS / SECOND / 2)
    for ring in rings:
        for _ in range(ring.blocks):
            if ring.ready:
                with ring.take():
                    pass
