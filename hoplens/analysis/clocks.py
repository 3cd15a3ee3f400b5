"""Reads several taps' captures so that they agree: on the time, and on which servers are storage."""

import logging
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, combinations

import numpy as np

from hoplens.analysis.offsets import Opening, servers_of
from hoplens_collectors.packets.collector import PacketCollector, collect_frames
from hoplens_collectors.packets.files.capture import Capture
from hoplens_collectors.packets.files.steps import SteadyClock
from hoplens_collectors.packets.frames import Frames
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Report
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import ROLES, Tap
from hoplens_schemas.site.values import Endpoint, Endpoints, join_endpoint

log = logging.getLogger(__name__)

MAX_FOUND_STORES = 256
# A report costs as much as 20,000 frames do.
_REPORT_FRAMES = 250_000
_OPENING_FRAMES = 100_000
Wrapper = Callable[[str, Iterator[Frames]], Iterator[Frames]]


class TapReader:
    """One tap's capture, and the reports that the engine makes of it."""

    collector: PacketCollector
    reports: Iterator[Report]
    stores: Endpoints = ()

    def __init__(self, tap: str, capture: Capture, others: list[Capture], site: Site) -> None:
        self.tap, self.capture, self.site = tap, capture, site
        # A packet broker's stamps replace the capture's times.
        stamped = site.taps[tap].timestamps != "capture"
        self.blocks = capture.blocks if stamped else SteadyClock(capture, others, self._say_step).blocks

    def start(self, wrap: Wrapper, headers_mb: int) -> Opening:
        """Begin to read, and return the requests and storage operations of the first frames."""
        collector = self.collector = PacketCollector(
            self.tap, self.site, headers_mb if self.capture.is_pipe else 0, stores=self.stores
        )
        blocks = wrap(self.tap, self.blocks())
        count = 0
        for frames in () if self.capture.is_pipe else blocks:
            collector.absorb(frames)
            if (count := count + len(frames)) >= _OPENING_FRAMES:
                break
        first = collector.report()
        self.reports = chain(
            [first], collector.collect(blocks, 0 if self.capture.is_pipe else _REPORT_FRAMES)
        )
        return Opening.of(first, collector.open_exchanges())

    def _say_step(self, number: int, size_ns: int) -> None:
        log.warning(
            "tap %s: its clock stepped by %+.3f s at packet %d; later times are corrected by that",
            self.tap,
            size_ns / SECOND,
            number + 1,
        )


def read_in_step(
    site: Site, captures: Mapping[str, Capture], wrap: Wrapper = lambda _, blocks: blocks, headers_mb: int = 0
) -> list[TapReader]:
    """A reader for each tap. One whose clock is far from the outermost's gets a `clock_offset_s`."""
    _check_distinct(captures)
    site = site.model_copy(update={"taps": dict.fromkeys(captures, Tap()) | site.taps})
    readers = [
        TapReader(tap, capture, [other for other in captures.values() if other is not capture], site)
        for tap, capture in captures.items()
    ]
    settled: list[Opening] = []
    stores = _stores(readers, site)
    for reader in sorted(readers, key=lambda reader: ROLES.index(site.role_of(reader.tap))):
        opening = reader.start(wrap, headers_mb)
        # A storage tap that sees every server is in the wrong place, and says nothing of them.
        if stores and site.role_of(reader.tap) != "storage" and opening.servers - stores:
            reader.stores = tuple(Endpoint.parse(join_endpoint(*server)) for server in stores)
            opening = reader.start(wrap, headers_mb)
        lags = np.concatenate([np.zeros(0, np.int64), *map(opening.lags_behind, settled)])
        seconds = round(float(np.median(lags)) / SECOND) if len(lags) else 0
        if abs(seconds) > site.clocks.max_skew_s / 2:
            log.warning(
                "tap %s: its clock is about %+d s from the outer tap's; its times are corrected by that",
                reader.tap,
                seconds,
            )
            settings = site.taps[reader.tap]
            moved = settings.model_copy(update={"clock_offset_s": settings.clock_offset_s + seconds})
            reader.site = site.model_copy(update={"taps": site.taps | {reader.tap: moved}})
            opening = reader.start(wrap, headers_mb)
        settled.append(opening)
    return readers


def _check_distinct(captures: Mapping[str, Capture]) -> None:
    files = {
        tap: {f.fingerprint: f.path for f in capture.files if len(f.head)}
        for tap, capture in captures.items()
    }
    for one, other in combinations(files, 2):
        for shared in files[one].keys() & files[other].keys():
            paths = " and ".join(dict.fromkeys((files[one][shared], files[other][shared])))
            raise InputError(
                f"{paths}: the same capture is given for the taps {one} and {other}. "
                "Each tap needs its own; one capture alone needs only one tap"
            )


def _stores(readers: list[TapReader], site: Site) -> set[tuple[str, int]]:
    """With no storage named, the servers behind a storage tap are storage at the other taps too."""
    behind = [r for r in readers if site.role_of(r.tap) == "storage" and not r.capture.is_pipe]
    if site.storage_endpoints or len(behind) == len(readers):
        return set()
    found = {
        server
        for reader in behind
        for report in collect_frames(reader.tap, reader.capture.blocks(again=True), site)
        for batch in report.batches
        if batch.record is STORAGE_EXCHANGES
        for server in servers_of(batch.table)
    }
    return found if len(found) <= MAX_FOUND_STORES else set()
