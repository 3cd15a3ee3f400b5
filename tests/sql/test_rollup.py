import pyarrow as pa

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql.rollup import Rollup
from hoplens_streams.columns import with_columns
from tests.support.traffic import SWITCH_MS, reports, straight_run

_TOTALS = "SELECT service, sum(requests) AS n FROM request_minutes GROUP BY service ORDER BY service"


def requests(count, **options):
    return straight_run(Site(), *(reports(tap, count, **options) for tap in ("edge", "cluster")))[REQUESTS]


def put(store, *tables):
    rollup = Rollup(store.client)
    for table in tables:
        store.insert(Batch(REQUESTS, table))
        rollup.note(Batch(REQUESTS, table))
    rollup.refresh()


def test_requests_stored_again_in_other_batches_count_once(store):
    table = requests(500)
    put(store, table.slice(0, 123))
    put(store, table.slice(123))
    before = store.rows("SELECT * FROM request_minutes ORDER BY minute, node")
    put(store, table.slice(0, 301), table.slice(301))
    assert store.rows("SELECT * FROM request_minutes ORDER BY minute, node") == before
    assert sum(row["requests"] for row in before) == 500
    assert {row["switch_mean_ms"] for row in before} == {SWITCH_MS}
    assert {row["gateway_mean_ms"] for row in before} == {None}


def test_renamed_service_leaves_no_stale_rows(store):
    table = requests(50)
    for name in ("old", "new"):
        put(store, with_columns(table, service=pa.array([name] * 50)))
    assert store.rows(_TOTALS) == [{"service": "new", "n": 50}]


def test_quantiles_and_errors_of_one_minute(store):
    table = requests(100, start_ns=6_000_000 * SECOND, seconds=60)
    same = pa.array(["x"] * 100)
    status = [500] * 3 + [404] * 5 + [None] * 92
    put(store, with_columns(table, service=same, node=same, ttft_ms=list(range(100)), status=status))
    assert store.rows("SELECT errors, ttft_p50_ms, ttft_p95_ms, ttft_p99_ms FROM request_minutes") == [
        {"errors": 3, "ttft_p50_ms": 50, "ttft_p95_ms": 95, "ttft_p99_ms": 99}
    ]


def test_scattered_minutes_are_all_rolled_up(store):
    put(store, with_columns(requests(300, seconds=200_000), service=pa.array(["x"] * 300)))
    assert store.rows(_TOTALS) == [{"service": "x", "n": 300}]
