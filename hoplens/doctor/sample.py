"""A short look at one tap."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from hoplens_collectors.packets.collector import collect_frames
from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.live import capture
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Record, Report
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.storage_ops import STORAGE_EXCHANGES
from hoplens_schemas.site import Site

MAX_FRAMES = 2_000_000
_RING_MB = 64


@dataclass(frozen=True)
class Sample:
    captures: pd.DataFrame
    connections: pd.DataFrame
    exchanges: pd.DataFrame
    storage: pd.DataFrame


def is_file(location: str) -> bool:
    return location == "-" or os.path.exists(location)


def take_sample(tap: str, location: str, site: Site, seconds: float) -> Sample:
    """A file's first frames, or what passes an interface in `seconds`."""
    interfaces = [*(name for _, name in socket.if_nameindex()), "any"]
    if is_file(location):
        reports = collect_frames(tap, _first_frames(location), site)
    elif location in interfaces:
        reports = _listen(tap, location, site, seconds)
    else:
        raise InputError(f"{location}: no such file or interface; the interfaces are {', '.join(interfaces)}")
    tables: defaultdict[Record, list[pa.Table]] = defaultdict(list)
    for report in reports:
        for batch in report.batches:
            tables[batch.record].append(batch.table)
    captures, connections, exchanges, storage = (
        pa.concat_tables([record.empty(), *tables[record]]).to_pandas()
        for record in (CAPTURES, CONNECTIONS, EXCHANGES, STORAGE_EXCHANGES)
    )
    return Sample(
        captures, connections.drop_duplicates(list(CONNECTIONS.key), keep="last"), exchanges, storage
    )


def _first_frames(location: str) -> Iterator[Frames]:
    count = 0
    for frames in read_capture(location):
        yield frames
        count += len(frames.index)
        if count >= MAX_FRAMES:
            return


def _listen(tap: str, interface: str, site: Site, seconds: float) -> Iterator[Report]:
    stop, deadline, rows = threading.Event(), None, 0
    for report in capture({tap: interface}, site, stop, _RING_MB, None):
        # The first report may follow a compilation.
        deadline = deadline or time.monotonic() + seconds
        rows += sum(len(batch.table) for batch in report.batches)
        if time.monotonic() >= deadline or rows >= MAX_FRAMES:
            stop.set()
        yield report
