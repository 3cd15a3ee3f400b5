"""One tap's packet engine: frames in, records and a watermark out."""

import logging
from collections.abc import Iterable, Iterator

import pyarrow as pa

from hoplens_collectors.packets.frames import NO_FRAMES, Frames
from hoplens_collectors.packets.jit.octets import view
from hoplens_collectors.packets.jit.structs import attach
from hoplens_collectors.packets.loop import LATEST_TIME, run
from hoplens_collectors.packets.rows import RowMaker, open_exchanges
from hoplens_collectors.packets.tables import allocate
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.site import Site

log = logging.getLogger(__name__)

_MAX_FAULTS_IN_A_ROW = 3


class PacketCollector:
    """Its rows depend only on the frames, not on how they are cut into blocks."""

    def __init__(self, tap: str, site: Site) -> None:
        self.tap = tap
        self.faults = 0
        """Frames that made the engine reach out of bounds. Each is a bug, and counts as undecoded."""
        self._engine, self._tables = allocate(site, tap)
        self._rows = RowMaker(tap, site)
        self._batches: list[Batch] = []
        self._watermark_ns = BEGINNING
        # Compile now, before a live capture's buffer starts to fill.
        self._run(NO_FRAMES, BEGINNING)

    def feed(self, frames: Frames) -> Report:
        self.absorb(frames)
        return self.report()

    def absorb(self, frames: Frames) -> None:
        """Leave the rows for `report`. Making tables has a fixed cost, as high as thousands of frames'."""
        if frames.dropped is not None:
            self._rows.drops_known = True
            self._engine["counts"]["reported_drops"] += frames.dropped
        self._run(frames, BEGINNING)

    def report(self) -> Report:
        batches, self._batches = [*self._batches, *self._rows.take(self._engine, self._tables)], []
        self._watermark_ns = max(self._watermark_ns, int(self._engine["now"]))
        return Report(batches, self._watermark_ns)

    def tick(self, now_ns: int) -> Report:
        """No frame before this time is to come. It lets timers run while an interface is quiet."""
        time = now_ns - int(self._engine["clock_offset"]) + int(self._engine["stamp_offset"])
        self._run(NO_FRAMES, min(max(time, BEGINNING), LATEST_TIME))
        return self.report()

    def finish(self) -> Report:
        """Report all that is still open."""
        self._run(NO_FRAMES, END)
        return Report(self.report().batches, END)

    def collect(self, blocks: Iterable[Frames]) -> Iterator[Report]:
        """Feed all that is left, and finish."""
        yield from map(self.feed, blocks)
        yield self.finish()

    def open_exchanges(self) -> pa.Table:
        """The addresses, `seq` and `start` of the requests and operations that have not yet ended."""
        return open_exchanges(self._engine, self._tables)

    def _run(self, frames: Frames, until_ns: int) -> None:
        engine = self._engine
        attach(engine["frames"], frames.index, count=len(frames.index))
        engine["cursor"] = engine["decoded"] = 0
        stuck = 0
        while True:
            progress = int(engine["cursor"] + engine["decoded"])
            try:
                if run(engine, view(frames.data), until_ns):
                    return
            except IndexError:
                stuck = stuck + 1 if engine["cursor"] + engine["decoded"] == progress else 0
                if stuck >= _MAX_FAULTS_IN_A_ROW:
                    raise
                self._note_fault()
                continue
            self._batches += self._rows.take(engine, self._tables)

    def _note_fault(self) -> None:
        if not self.faults:
            log.warning(
                "tap %s: a frame could not be decoded because of a fault in hoplens; skipped", self.tap
            )
        self.faults += 1
        self._engine["counts"]["undecoded"] += 1
        self._engine["in_gap"] = False


def collect_frames(tap: str, blocks: Iterable[Frames], site: Site) -> Iterator[Report]:
    """All that one tap's frames show, ending with the watermark END."""
    yield from PacketCollector(tap, site).collect(blocks)
