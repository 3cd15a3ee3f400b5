"""Finds clocks that differ by more than the match window, from the first packets of each file."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.files import first_frames
from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.requests import EXCHANGES
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import ROLES, Tap
from hoplens_streams.columns import integers
from hoplens_streams.directory import flow_hash
from hoplens_streams.hashing import mix

log = logging.getLogger(__name__)

Starts = tuple[NDArray[np.uint64], NDArray[np.int64]]


def correct_clocks(site: Site, taps: Mapping[str, str]) -> Site:
    """The site, with `clock_offset_s` set for each tap that is too far from the outermost to be matched."""
    files = {tap: path for tap, path in taps.items() if Path(path).is_file() or Path(path).is_dir()}
    if len(files) < 2:
        return site
    settled: list[Starts] = []
    for tap in sorted(files, key=lambda name: ROLES.index(site.role_of(name))):
        keys, starts = _starts(tap, files[tap], site)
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
            site, starts = (
                site.model_copy(update={"taps": site.taps | {tap: moved}}),
                starts - seconds * SECOND,
            )
        settled.append((keys, starts))
    return site


def _starts(tap: str, location: str, site: Site) -> Starts:
    collector = PacketCollector(tap, site)
    reports = collector.feed(first_frames(location)), collector.finish()
    tables = [
        b.table for report in reports for b in report.batches if b.record in (EXCHANGES, STORAGE_EXCHANGES)
    ]
    keys = [mix(flow_hash(table), integers(table, "seq")) for table in tables]
    starts = [integers(table, "start") for table in tables]
    return np.concatenate([np.zeros(0, np.uint64), *keys]), np.concatenate([np.zeros(0, np.int64), *starts])


def _lags(own: Starts, other: Starts) -> NDArray[np.int64]:
    _, here, there = np.intersect1d(own[0], other[0], return_indices=True)
    return own[1][here] - other[1][there]
