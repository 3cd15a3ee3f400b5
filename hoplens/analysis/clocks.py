"""Reads captures so that their clocks agree: without steps, and within the match window of each other."""

import logging
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, combinations

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.files.capture import Capture
from hoplens_collectors.packets.files.steps import Step, find_steps, has_jump, without_steps
from hoplens_collectors.packets.frames import NO_FRAMES, Frames, join
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Report
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import ROLES, Tap
from hoplens_streams.columns import integers
from hoplens_streams.directory import flow_hash
from hoplens_streams.hashing import mix

log = logging.getLogger(__name__)

Starts = tuple[NDArray[np.uint64], NDArray[np.int64]]
Wrapper = Callable[[str, Iterator[Frames]], Iterator[Frames]]
_STEPS_SAID = 3


class TapReader:
    """One tap's capture, and the reports that the engine makes of it."""

    collector: PacketCollector
    reports: Iterator[Report]

    def __init__(self, tap: str, capture: Capture, others: list[Capture], site: Site) -> None:
        self.tap, self.capture, self.site = tap, capture, site
        self._others = [other for other in others if not other.is_pipe]
        # A pipe cannot be read ahead, and a packet broker's stamps replace the capture's times.
        self._steps: list[Step] | None = (
            [] if capture.is_pipe or site.taps[tap].timestamps != "capture" else None
        )

    def blocks(self, *, again: bool = False) -> Iterator[Frames]:
        """The search for steps reads the files once more, so it waits for the first sign of one."""
        number, previous_ns = 0, None
        blocks = self.capture.blocks(again=again)
        for frames in blocks if self.capture.is_pipe else _ending_in_no_jump(blocks):
            if self._steps is None and len(frames):
                if has_jump(frames, previous_ns):
                    self._steps = self._find_steps()
                previous_ns = int(frames.index["time"][-1])
            yield without_steps(frames, number, self._steps or ())
            number += len(frames)

    def start(self, wrap: Wrapper, headers_mb: int) -> Starts:
        """Begin to read, and return the requests and storage operations of the first block."""
        collector = self.collector = PacketCollector(
            self.tap, self.site, headers_mb if self.capture.is_pipe else 0
        )
        blocks = wrap(self.tap, self.blocks())
        for frames in () if self.capture.is_pipe else blocks:
            collector.absorb(frames)
            if len(frames):
                break
        first = collector.report()
        self.reports = chain([first], collector.collect(blocks))
        ended = (batch.table for batch in first.batches if batch.record in (EXCHANGES, STORAGE_EXCHANGES))
        tables = [*ended, collector.open_exchanges()]
        keys = [mix(flow_hash(table), integers(table, "seq")) for table in tables]
        return np.concatenate(keys), np.concatenate([integers(table, "start") for table in tables])

    def _find_steps(self) -> list[Step]:
        steps = find_steps(self.capture, self._others)
        for step in steps[:_STEPS_SAID]:
            log.warning(
                "tap %s: its clock stepped by %+.3f s at packet %d; later times are corrected by that",
                self.tap,
                step.size_ns / SECOND,
                step.number + 1,
            )
        return steps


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
    settled: list[Starts] = []
    for reader in sorted(readers, key=lambda reader: ROLES.index(site.role_of(reader.tap))):
        keys, starts = reader.start(wrap, headers_mb)
        lags = np.concatenate([np.zeros(0, np.int64), *(_lags((keys, starts), other) for other in settled)])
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
            keys, starts = reader.start(wrap, headers_mb)
        settled.append((keys, starts))
    return readers


def _ending_in_no_jump(blocks: Iterator[Frames]) -> Iterator[Frames]:
    """The engine tells one wild time from a jump by the frame after it, which must be in the same block."""
    held, previous_ns = NO_FRAMES, None
    for frames in blocks:
        if not len(frames):
            yield frames
            continue
        whole = join([held, frames]) if len(held) else frames
        times = whole.index["time"]
        count = len(whole) - has_jump(whole[-1:], int(times[-2]) if len(whole) > 1 else previous_ns)
        held, previous_ns = join([whole[count:]]), int(times[-1])
        yield whole[:count]
    yield held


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


def _lags(own: Starts, other: Starts) -> NDArray[np.int64]:
    _, here, there = np.intersect1d(own[0], other[0], return_indices=True)
    return own[1][here] - other[1][there]
