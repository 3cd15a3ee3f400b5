"""Finds clocks that differ by more than the match window, from the first packets of each file."""

import logging
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.collector import PacketCollector, collect_frames
from hoplens_collectors.packets.frames import Frames
from hoplens_schemas.clock import SECOND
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


def collect_in_step(
    site: Site, taps: Mapping[str, str], read: Callable[[str, str], Iterator[Frames]]
) -> tuple[Site, list[Iterator[Report]]]:
    """Each tap's reports, from the blocks that `read` gives for its name and location.

    The site comes back with `clock_offset_s` set for each tap that is too far from the outermost to be
    matched. Only such a tap is read twice.
    """
    blocks = {tap: read(tap, location) for tap, location in taps.items()}
    sources = {tap: collect_frames(tap, frames, site) for tap, frames in blocks.items()}
    files = [tap for tap, path in taps.items() if Path(path).is_file() or Path(path).is_dir()]
    settled: list[Starts] = []
    for tap in sorted(files if len(files) > 1 else (), key=lambda name: ROLES.index(site.role_of(name))):
        collector = PacketCollector(tap, site)
        first = _first_report(collector, blocks[tap])
        sources[tap] = chain([first], collector.collect(blocks[tap]))
        keys, starts = _starts(first, collector)
        lags = np.concatenate([np.zeros(0, np.int64), *(_lags((keys, starts), other) for other in settled)])
        seconds = round(float(np.median(lags)) / SECOND) if len(lags) else 0
        if abs(seconds) > site.clocks.max_skew_s / 2:
            log.warning(
                "tap %s: its clock is about %+d s from the outer tap's; its times are corrected by that",
                tap,
                seconds,
            )
            settings = site.taps.get(tap, Tap())
            moved = settings.model_copy(update={"clock_offset_s": settings.clock_offset_s + seconds})
            site = site.model_copy(update={"taps": site.taps | {tap: moved}})
            sources[tap], starts = collect_frames(tap, read(tap, taps[tap]), site), starts - seconds * SECOND
        settled.append((keys, starts))
    return site, list(sources.values())


def _first_report(collector: PacketCollector, blocks: Iterator[Frames]) -> Report:
    for frames in blocks:
        collector.absorb(frames)
        if len(frames.index):
            break
    return collector.report()


def _starts(first: Report, collector: PacketCollector) -> Starts:
    ended = (batch.table for batch in first.batches if batch.record in (EXCHANGES, STORAGE_EXCHANGES))
    tables = [*ended, collector.open_exchanges()]
    keys = [mix(flow_hash(table), integers(table, "seq")) for table in tables]
    return np.concatenate(keys), np.concatenate([integers(table, "start") for table in tables])


def _lags(own: Starts, other: Starts) -> NDArray[np.int64]:
    _, here, there = np.intersect1d(own[0], other[0], return_indices=True)
    return own[1][here] - other[1][there]
