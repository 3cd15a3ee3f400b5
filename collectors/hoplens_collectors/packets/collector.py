"""One tap's packet engine: frames in, records and a watermark out."""

import logging
from collections.abc import Iterable, Iterator

import pyarrow as pa

from hoplens_collectors.merge import SET_BACK_NS
from hoplens_collectors.packets.copies import CopyFilter
from hoplens_collectors.packets.frames import CLOCK_STEP, NO_FRAMES, Frames
from hoplens_collectors.packets.jit.octets import view
from hoplens_collectors.packets.jit.structs import attach
from hoplens_collectors.packets.loop import LATEST_TIME, run
from hoplens_collectors.packets.node import Node
from hoplens_collectors.packets.rows import RowMaker, open_exchanges
from hoplens_collectors.packets.slices.ring import HeaderRing
from hoplens_collectors.packets.tables import allocate
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import NODE_TAP
from hoplens_schemas.site.values import Endpoints

log = logging.getLogger(__name__)

_MAX_FAULTS_IN_A_ROW = 3


class PacketCollector:
    """Its rows depend only on the frames, not on how they are cut into blocks."""

    def __init__(
        self, tap: str, site: Site, headers_mb: int = 0, uplinks: Iterable[int] = (), stores: Endpoints = ()
    ) -> None:
        """`uplinks` are the indexes of the machine's physical interfaces, for a node's tap. `stores` are
        storage servers that the site does not name.
        """
        self.tap = tap
        self.faults = 0
        """Frames that made the engine reach out of bounds. Each is a bug, and counts as undecoded."""
        self._engine, self._tables = allocate(
            site.model_copy(update={"storage_servers": (*site.storage_servers, *stores)}), tap
        )
        self._engine["finds_storage"] = not site.storage_endpoints
        self.ring = HeaderRing(self._engine["ring"], headers_mb)
        self._node = Node(uplinks) if tap.startswith(NODE_TAP) else None
        self._copies = CopyFilter(
            self._tables["endpoint_rules"],
            at_edge=site.role_of(tap) == "edge",
            behind_edge=site.role_of(tap) == "cluster"
            and not self._node
            and "edge" in map(site.role_of, site.taps),
        )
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
        if frames is CLOCK_STEP:
            self._end_all()
        if frames.dropped is not None:
            self._rows.drops_known = True
            self._engine["counts"]["reported_drops"] += frames.dropped
        for kept in self._copies.filter(frames):
            self._run(kept, BEGINNING)
        if self._node:
            self._node.learn(self._copies.first_packets)

    def report(self) -> Report:
        """The watermark falls if the frames' clock has been set back by much."""
        batches, self._batches = [*self._batches, *self._rows.take(self._engine, self._tables)], []
        if not 0 <= self._watermark_ns - (now := int(self._engine["now"])) <= SET_BACK_NS:
            self._watermark_ns = now
        return Report(list(map(self._node.own_rows, batches)) if self._node else batches, self._watermark_ns)

    def tick(self, now_ns: int) -> Report:
        """No frame before this time is to come. It lets timers run while an interface is quiet."""
        time = now_ns - int(self._engine["clock_offset"]) + int(self._engine["stamp_offset"])
        for kept in self._copies.release(now_ns):
            self._run(kept, BEGINNING)
        self._run(NO_FRAMES, min(max(time, BEGINNING), LATEST_TIME))
        return self.report()

    def finish(self) -> Report:
        """Report all that is still open."""
        self._end_all()
        return Report(self.report().batches, END)

    def collect(self, blocks: Iterable[Frames], frames_per_report: int = 0) -> Iterator[Report]:
        """Feed all that is left, and finish."""
        count = 0
        for frames in blocks:
            self.absorb(frames)
            count += len(frames)
            if count >= frames_per_report:
                count = 0
                yield self.report()
        yield self.finish()

    def open_exchanges(self) -> pa.Table:
        """The addresses, `seq` and `start` of the requests and operations that have not yet ended."""
        return open_exchanges(self._engine, self._tables)

    def _end_all(self) -> None:
        for kept in self._copies.release():
            self._run(kept, BEGINNING)
        self._run(NO_FRAMES, END)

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
