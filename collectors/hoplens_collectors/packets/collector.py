"""One tap's packet engine: frames in, records and a watermark out."""

import logging
from collections.abc import Iterable, Iterator

from hoplens_collectors.packets.frames import NO_FRAMES, Frames
from hoplens_collectors.packets.jit.octets import view
from hoplens_collectors.packets.jit.structs import attach
from hoplens_collectors.packets.loop import LATEST_TIME, run
from hoplens_collectors.packets.rows import RowMaker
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
        self._watermark_ns = BEGINNING
        # Compile now, before a live capture's buffer starts to fill.
        self._run(NO_FRAMES, BEGINNING)

    def feed(self, frames: Frames) -> Report:
        if frames.dropped is not None:
            self._rows.drops_known = True
            self._engine["counts"]["reported_drops"] += frames.dropped
        return self._run(frames, BEGINNING)

    def tick(self, now_ns: int) -> Report:
        """No frame before this time is to come. It lets timers run while an interface is quiet."""
        time = now_ns - int(self._engine["clock_offset"]) + int(self._engine["stamp_offset"])
        return self._run(NO_FRAMES, min(max(time, BEGINNING), LATEST_TIME))

    def finish(self) -> Report:
        """Report all that is still open."""
        return Report(self._run(NO_FRAMES, END).batches, END)

    def _run(self, frames: Frames, until_ns: int) -> Report:
        engine = self._engine
        attach(engine["frames"], frames.index, count=len(frames.index))
        engine["cursor"] = 0
        batches: list[Batch] = []
        done, stuck = False, 0
        while not done:
            cursor = int(engine["cursor"])
            try:
                done = run(engine, view(frames.data), until_ns)
            except IndexError:
                stuck = stuck + 1 if engine["cursor"] == cursor else 0
                if stuck >= _MAX_FAULTS_IN_A_ROW:
                    raise
                self._note_fault()
                continue
            batches += self._rows.take(engine, self._tables)
        self._watermark_ns = max(self._watermark_ns, int(engine["now"]))
        return Report(batches, self._watermark_ns)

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
    collector = PacketCollector(tap, site)
    yield from map(collector.feed, blocks)
    yield collector.finish()
