"""Sets of everything that a release stores or sends, kept so that later releases are tested against them.

    python -m tests.formats.sets NAME

makes tests/formats/NAME.tar.xz from the code as it is. Never make an existing set again. Each holds:

| database/     | A simulated cluster's rows, one row of every other record, and the workers' checkpoints |
| messages/     | TOPIC/PARTITION/OFFSET: what the workers had yet to read at those checkpoints |
| incidents/    | The messages of hoplens.incidents |
| spool/        | A collector's spool, with one row of every record that collectors send |
| rows.hoplens  | The same rows, as --out writes them |
| expected.json | What the release that wrote all this read back |

3-every-log is set 3, run a little further by the release that made it, until every stage had rows unread.
"""

import hashlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa

from hoplens.simulator import Fault, Scenario, simulate
from hoplens_collectors.merge import merge
from hoplens_collectors.packets.collector import collect_frames
from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.publish import Publisher, open_publisher
from hoplens_collectors.publish.spool import Spool
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas import topics
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records import all_records
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store
from hoplens_streams.worker.messages import COORDINATOR, ROUTERS, Partition
from hoplens_streams.worker.sink import Checkpoint, Sink
from tests.streams.worker.chain import Chain
from tests.support.traffic import START_NS, in_steps

SETS = sorted(Path(__file__).parent.glob("*.tar.xz"))
KAFKA = "kafka:9092"
PIPELINE = "pipeline"
# Rows must not expire while the set is kept.
_RETENTION_DAYS = 20_000


def unpack(archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return Path(folder)


def sample(record):
    """One row with a value in every field."""

    def value(number, name, kind):
        if pa.types.is_list(kind):
            return [value(number, name, kind.value_type)]
        if pa.types.is_string(kind):
            return f"192.0.2.{number}" if name.endswith("_ip") else f"{name} \N{MICRO SIGN}"
        if pa.types.is_timestamp(kind):
            return START_NS + number
        return True if pa.types.is_boolean(kind) else number

    row = {field.name: value(number, field.name, field.type) for number, field in enumerate(record.arrow, 1)}
    return Batch(record, record.from_rows([row]))


def digests(table):
    """A hash of each column's values, in any order of rows."""

    def digest(column):
        values = (column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column).to_pylist()
        return hashlib.sha256("\n".join(sorted(map(json.dumps, values))).encode()).hexdigest()[:8]

    return {name: digest(table[name]) for name in table.column_names}


def stored(store, name):
    return all_records()[name].conform(store.arrow(f"SELECT * FROM {name}"))


def identities(chain):
    """The ids of what came out. Their other values may change with the stages' rules."""
    tables = {record.name: table for record, table in chain.rows.items()}
    return {name: sorted(tables[name]["id"].to_pylist()) for name in ("requests", "sessions", "incidents")}


def make(folder):
    chain = _half_run(folder)
    with Store(folder / "database", retention_days=_RETENTION_DAYS) as store:
        sink, records = (
            Sink(store, PIPELINE, mock.Mock(side_effect=AssertionError)),
            [record for record in all_records().values() if record.stored],
        )
        assert sink.write([*chain.batches, *(sample(r) for r in records if r not in chain.rows)], now=True)
        assert sink.save([Checkpoint(str(at), task.offset, task.save()) for at, task in chain.tasks.items()])
        expected = {"database": {record.name: digests(stored(store, record.name)) for record in records}}
        expected["minutes"] = store.rows("SELECT sum(requests) AS n FROM request_minutes")[0]["n"]

    read = chain.tasks[COORDINATOR].offsets | {at: task.offset for at, task in chain.tasks.items()}
    for partition, log in chain.logs.items():
        name = "incidents" if partition.topic == topics.INCIDENTS else f"messages/{partition}"
        for message in log[read.get(partition, 0) :]:
            _write(folder / name / str(message.offset), message.value)
    chain.batches.clear()
    chain.run()
    expected["resumed"] = identities(chain)

    report = Report([sample(record) for record in all_records().values() if record.topic], START_NS)
    expected["collected"] = {batch.record.name: digests(batch.table) for batch in report.batches}
    with open_publisher("sample", kafka=None, out=folder / "rows.hoplens") as publisher:
        publisher.publish(report)
    with mock.patch.dict(os.environ, HOPLENS_SPOOL_DIR=str(folder / "spool")):
        spool = Spool(KAFKA)
        Publisher("sample@0", mock.Mock(send=spool.add), {}).publish(report)
        spool.close()
    (folder / "expected.json").write_text(json.dumps(expected))


def _half_run(folder):
    """Stopped with requests, sessions and an incident open, and with unread messages in the logs."""
    faults = (Fault("xid", 30, 90, node="sim-gpu-1"),)
    scenario = Scenario(duration_s=120, sessions_per_minute=8, telemetry_interval_s=10, faults=faults)
    with tempfile.TemporaryDirectory() as scratch:
        files = simulate(scratch, scenario)
        (folder / "site.toml").write_text(files.config.read_text())
        site = load_site(files.config)
        taps = [collect_frames(tap, read_capture(str(path)), site) for tap, path in files.taps.items()]
        *early, routed, unread = in_steps(merge([*taps, *read_telemetry([str(files.telemetry)], site)]), 6)
    chain = Chain(site)
    source = chain.source("simulated@0", *files.taps, recorded=True)
    for report in early:
        source.publish(report)
        chain.run()
    source.publish(routed)
    chain.offer()
    for partition in (COORDINATOR, *(Partition(ROUTERS, number) for number in range(chain.partitions))):
        chain.read(partition)
    source.play([unread])
    return chain


def _write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def main(name):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "x:xz") as archive:
            for path in sorted(Path(scratch).iterdir()):
                archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    main(*sys.argv[1:])
