"""Publishing made-up taps, and comparing what reaches the database with a straight run."""

import json
import time
from contextlib import ExitStack, contextmanager

from hoplens_collectors.publish import open_publisher
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site.model import ROLES
from tests.support.stack import PATIENCE_S, wait_for
from tests.support.traffic import latest_rows

_BY_MINUTE = """SELECT toUInt32(toStartOfMinute(start)) AS m, service, node, kind, count() AS n,
    sum(response_bytes) AS size FROM requests GROUP BY ALL ORDER BY ALL"""
_ROLLUP = """SELECT toUInt32(minute) AS m, service, node, kind, sum(requests) AS n,
    sum(response_bytes) AS size FROM request_minutes GROUP BY ALL ORDER BY ALL"""


def tap_publisher(stack, tap, recording="a", kafka=None):
    labels = {"taps": json.dumps([tap] if tap in ROLES else [])}
    return open_publisher(tap, kafka=kafka or stack.kafka, out=None, recording=recording, labels=labels)


def publish(stack, tap, reports, recording="a", kafka=None):
    with tap_publisher(stack, tap, recording, kafka) as publisher:
        for report in reports:
            publisher.publish(report)


@contextmanager
def feeding(stack, *recordings):
    """Gives `feed(n)`, which publishes the next n reports of every source. The rest follow at the end."""
    with ExitStack() as opened:
        left = {}
        for number, sources in enumerate(recordings):
            for name, reports in sources.items():
                publisher = opened.enter_context(tap_publisher(stack, name, str(number)))
                left[publisher] = list(reports)
                if name not in ROLES:
                    # Workers wait for missing taps, but cannot know of telemetry that has yet to come.
                    for _ in range(2):
                        publisher.publish(left[publisher].pop(0))
                    wait_for(lambda: stack.messages("hoplens.gpu"), "the first telemetry")

        def feed(count):
            for _ in range(count):
                for publisher, reports in left.items():
                    if reports:
                        publisher.publish(reports.pop(0))

        yield feed
        feed(max(map(len, left.values())))


def stored_rows(store):
    records = [record for record in all_records().values() if record.stored and record is not GAPS]
    filled = {r["name"] for r in store.rows("SELECT name FROM system.tables WHERE total_rows > 0")}
    tables = {r: store.arrow(f"SELECT * FROM {r.name}") for r in records if f"{r.name}_data" in filled}
    return latest_rows(Batch(record, record.conform(table)) for record, table in tables.items())


def differences(found, expected):
    def size(tables, record):
        return len(tables.get(record, ()))

    problems = []
    for record in found.keys() | expected.keys():
        if size(found, record) != size(expected, record):
            problems.append(f"{record.name}: {size(found, record)} rows, not {size(expected, record)}")
        elif wrong := [n for n in record.arrow.names if not found[record][n].equals(expected[record][n])]:
            problems.append(f"{record.name}: other values in {wrong}")
    return problems


def one_message(output):
    """What a command that failed said, without the line that names its port."""
    (line,) = [line for line in output.splitlines() if "/healthz" not in line]
    assert line.startswith("hoplens: ")
    return line


def assert_same_rows(stack, expected, *workers):
    """Wait until every view shows exactly `expected`, and the rollup agrees with `requests`."""
    assert len(expected[REQUESTS])
    deadline = time.monotonic() + PATIENCE_S
    while True:
        problems = [f"{stack.count('requests')} requests, not {len(expected[REQUESTS])}"]
        if stack.count("requests") >= len(expected[REQUESTS]):
            problems = differences(stored_rows(stack.store), expected)
        if not problems and stack.store.rows(_ROLLUP) != stack.store.rows(_BY_MINUTE):
            problems = ["request_minutes differs from requests"]
        if not problems:
            return
        assert all(worker.alive() for worker in workers)
        assert time.monotonic() < deadline, problems
        time.sleep(0.5)
