"""The demo's simulated cluster, published at the pace of the wall clock."""

import json
import logging
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens import demo
from hoplens.simulator import Scenario, simulate
from hoplens_collectors.merge import merge
from hoplens_collectors.packets.collector import collect_frames
from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch, Record, Report
from hoplens_schemas.site import load_site
from hoplens_schemas.site.model import ROLES
from hoplens_streams.columns import integers, with_columns

LABELS = {"taps": json.dumps(sorted(ROLES))}
_LEAD_S = 2

log = logging.getLogger(__name__)


def live_reports(stop: threading.Event) -> Iterator[Report]:
    """One stretch after another, each with a new seed. Each is made first, and then moved to the present."""
    for seed in count(1):
        made_s = int(time.time())
        tables = _rows(replace(demo.scenario(), seed=seed, start=datetime.fromtimestamp(made_s, UTC)))
        lag = timedelta(seconds=int(time.time()) + _LEAD_S - made_s)
        tables = {record: _later(table, lag) for record, table in tables.items()}
        log.info("publishing a SIMULATED cluster, from seed %d", seed)
        while any(map(len, tables.values())):
            if stop.wait(1):
                return
            now_ns, batches = time.time_ns(), []
            for record, table in tables.items():
                due = int(np.searchsorted(integers(table, "time"), now_ns))
                batches.append(Batch(record, table.slice(0, due)))
                tables[record] = table.slice(due)
            yield Report(batches, now_ns)


def _later(table: pa.Table, lag: timedelta) -> pa.Table:
    columns = [pc.add(c, pa.scalar(lag)) if pa.types.is_timestamp(c.type) else c for c in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _rows(scenario: Scenario) -> dict[Record, pa.Table]:
    """What the real collectors make of the simulator's files, in order of time."""
    parts: dict[Record, list[pa.Table]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="hoplens-") as folder:
        files = simulate(folder, scenario)
        site = load_site(files.config)
        taps = [collect_frames(tap, read_capture(str(path)), site) for tap, path in files.taps.items()]
        for report in merge([*taps, *read_telemetry([str(files.telemetry)], site)]):
            for batch in report.batches:
                # A job that is already running is reported when the stretch begins.
                times = np.maximum(integers(batch.table, "time"), int(scenario.start.timestamp()) * SECOND)
                parts[batch.record].append(with_columns(batch.table, time=times))
    return {record: pa.concat_tables(tables).sort_by("time") for record, tables in parts.items()}
