"""Cuts the packets of a run's incidents out of its captures, as a live collector cuts them from its ring."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hoplens.analysis.clocks import TapReader
from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.slices.cut import Allowance, Cut
from hoplens_collectors.packets.slices.wanted import wanted_for
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site

# A ring of this size holds one step's headers, however long they are.
_STEP_FRAMES, _RING_MB = 1 << 15, 16
# The engine needs a connection's earlier packets to know a retransmission.
_WARM_UP_NS = 5 * SECOND


def slices_of(incidents: Sequence[Mapping[str, Any]], reader: TapReader, site: Site) -> Iterator[Batch]:
    """Files are read again. A pipe cannot be, so its slices are what its ring holds at the end."""
    if not site.capture.headers_mb:
        return
    wanted = filter(None, (wanted_for(incident, site, reader.tap) for incident in incidents))
    cuts = [Cut(each, site.capture.slice_mb << 20) for each in sorted(wanted, key=lambda w: w.end_ns)]
    allowance = Allowance(reader.tap, site.capture.slices_mb_per_day)
    for cut in _from_ring(cuts, reader.collector) if reader.capture.is_pipe else _from_files(cuts, reader):
        yield from allowance.rows(cut, cut.wanted.end_ns)


def _from_ring(cuts: list[Cut], collector: PacketCollector) -> Iterator[Cut]:
    while cuts:
        for _ in cuts[0].add_from(collector.ring):
            pass
        yield cuts.pop(0)


def _from_files(cuts: list[Cut], reader: TapReader) -> Iterator[Cut]:
    if not cuts:
        return
    collector, done = PacketCollector(reader.tap, reader.site, headers_mb=_RING_MB), 0
    ring = collector.ring
    for frames in _near(cuts, reader, reader.blocks(again=True)):
        report = collector.finish() if frames is None else collector.feed(frames)
        whole = ring.held.stop - (frames is not None)
        for number in range(done, whole):
            first, last = ring.span(number)
            for cut in cuts:
                if first <= cut.wanted.end_ns and last >= cut.wanted.start_ns:
                    cut.add(ring.records(number))
        done = whole
        passed_ns = END if report.watermark_ns == END else ring.span(done)[0] - _WARM_UP_NS
        while cuts and cuts[0].wanted.end_ns < passed_ns:
            yield cuts.pop(0)


def _near(cuts: list[Cut], reader: TapReader, blocks: Iterable[Frames]) -> Iterator[Frames | None]:
    """The frames in or shortly before a slice's time, and then None."""
    settings = reader.site.taps[reader.tap]
    offset_ns = round(settings.clock_offset_s * SECOND)
    spans = np.array([(cut.wanted.start_ns - _WARM_UP_NS, cut.wanted.end_ns) for cut in cuts]) + offset_ns
    starts, ends = np.sort(spans, axis=0).T
    for frames in blocks:
        times = frames.index["time"]
        # A packet broker's stamps may be far from the capture's times.
        if settings.timestamps == "capture":
            if len(times) and times.min() > ends[-1] + _WARM_UP_NS:
                break
            frames = frames[np.searchsorted(starts, times, side="right") > np.searchsorted(ends, times)]
        yield from (frames[at : at + _STEP_FRAMES] for at in range(0, len(frames), _STEP_FRAMES))
    yield None
