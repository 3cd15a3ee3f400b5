"""Rows such as packet collectors send, made from a seed, and what the stages make of them in one process."""

import heapq
import itertools
from collections import defaultdict

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import END, MILLISECOND, SECOND
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.flow_fields import PACKETS_TOPIC
from hoplens_schemas.site.model import Tap
from hoplens_streams.columns import integers
from hoplens_streams.pipeline import Pipeline

START_NS = 1_700_000_000 * SECOND
SWITCH_MS = 8


def exchanges(tap, count, *, seed=0, start_ns=START_NS, seconds=200):
    """One tap's view of `count` requests. Another tap's, with the same seed, shows the same ones."""
    rng = np.random.default_rng(seed)
    inward = (SWITCH_MS // 2) * MILLISECOND * (tap == "cluster")
    start = start_ns + np.sort(rng.integers(0, seconds * SECOND, count))
    first = start + rng.integers(50, 400, count) * MILLISECOND
    end = first + rng.integers(100, 900, count) * MILLISECOND
    clients = rng.integers(0, max(count // 40, 4), count)
    same = {"tap": tap, "role": tap, "server_port": 8000, "protocol": "http1", "kind": "stream"}
    same |= {"ending": "complete", "retransmits": 0, "chunks": 20}
    same |= {field.name: False for field in EXCHANGES.fields if field.type.arrow == pa.bool_()}
    columns = {name: [value] * count for name, value in same.items()} | {
        "time": end - inward,
        "client_ip": [f"10.{seed % 200}.{n // 250}.{n % 250 + 1}" for n in clients.tolist()],
        "client_port": rng.integers(1024, 65536, count),
        "server_ip": [f"10.250.0.{n}" for n in (clients % 8 + 1).tolist()],
        "seq": rng.integers(0, 2**32, count),
        "start": start + inward,
        "request_end": start + inward + MILLISECOND,
        "first_content": first - inward,
        "end": end - inward,
        "request_bytes": rng.integers(200, 5000, count),
        "response_bytes": rng.integers(2000, 50_000, count),
    }
    return EXCHANGES.from_columns(columns).sort_by("time")


def reports(tap, count, *, steps=20, **options):
    table = exchanges(tap, count, **options)
    times = table["time"].cast(pa.int64()).to_numpy()
    cuts = np.linspace(0, count, steps + 1).astype(int)
    return [
        Report([Batch(EXCHANGES, table.slice(first, end - first))], int(times[min(end, count - 1)]))
        for first, end in itertools.pairwise(cuts)
    ]


def in_steps(source, steps):
    """A source's rows as up to this many reports."""
    tables = defaultdict(list)
    for report in source:
        for batch in report.batches:
            tables[batch.record].append(batch.table)
    tables = {record: pa.concat_tables(parts) for record, parts in tables.items()}
    times = {record: integers(table, "time") for record, table in tables.items()}
    every = np.unique(np.concatenate(list(times.values()))).tolist()
    cuts = sorted({every[len(every) * step // steps] for step in range(steps)} | {every[-1] + 1})
    return [
        Report([Batch(r, t.filter((first <= times[r]) & (times[r] < end))) for r, t in tables.items()], end)
        for first, end in itertools.pairwise(cuts)
    ]


def straight_run(site, *sources):
    """What one process stores for these sources' reports, as {record: table}."""
    batches = (batch for source in sources for report in source for batch in report.batches)
    taps = {
        tap for b in batches if b.record.topic == PACKETS_TOPIC for tap in b.table["tap"].unique().to_pylist()
    }
    site = site.model_copy(update={"taps": {tap: site.taps.get(tap, Tap()) for tap in taps}})
    pipeline, stored = Pipeline(site), []
    marks = [0] * len(sources)
    tagged = ([(report.watermark_ns, i, report) for report in source] for i, source in enumerate(sources))
    for _, index, report in heapq.merge(*tagged, key=lambda item: item[:2]):
        marks[index] = report.watermark_ns
        stored += pipeline.step(report.batches, min(marks))
    return latest_rows(stored + pipeline.step([], END))


def apart(site, *recordings):
    """The rows of analyzing each recording by itself. Each is {source: reports}."""
    runs = [straight_run(site, *sources.values()) for sources in recordings]
    return latest_rows(Batch(record, table) for run in runs for record, table in run.items())


def latest_rows(batches):
    """As the views show them: the last row with each key, in the order of the keys."""
    parts = defaultdict(list)
    for batch in batches:
        if len(batch.table):
            parts[batch.record].append(batch.table)
    tables = {}
    for record, pieces in parts.items():
        table = pa.concat_tables(pieces)
        numbered = table.select(record.key).append_column("_row", pa.array(np.arange(len(table))))
        last = numbered.group_by(list(record.key)).aggregate([("_row", "max")])["_row_max"]
        tables[record] = table.take(last).sort_by([(name, "ascending") for name in record.key])
    return tables
