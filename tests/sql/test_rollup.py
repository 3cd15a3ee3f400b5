from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql import migrate
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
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
    failed = [True] * 10 + [None] * 3 + [False] * 87
    named = {"service": same, "node": same, "replica": same}
    put(store, with_columns(table, ttft_ms=list(range(100)), failed=failed, **named))
    assert store.rows("SELECT errors, unknown, ttft_p50_ms, ttft_p99_ms FROM request_minutes") == [
        {"errors": 10, "unknown": 3, "ttft_p50_ms": 55, "ttft_p99_ms": 99}
    ]


def test_scattered_minutes_are_all_rolled_up(store):
    put(store, with_columns(requests(300, seconds=200_000), service=pa.array(["x"] * 300)))
    assert store.rows(_TOTALS) == [{"service": "x", "n": 300}]


def waits(values, start_s, seconds):
    table = requests(len(values), start_ns=start_s * SECOND, seconds=seconds)
    return with_columns(table, wait_ms=values, service=pa.array(["x"] * len(values)))


def merged(store, step):
    (row,) = store.rows(
        "SELECT sum(requests) AS n, quantileBFloat16Merge(0.5)(wait_sketch) AS p50, "
        "quantileBFloat16Merge(0.99)(wait_sketch) AS p99, "
        "isNaN(quantileBFloat16Merge(gateway_sketch)) AS no_gateway, "
        f"sum(switch_sum_ms) / sum(answered) AS switch FROM request_{step}_sketches"
    )
    return row


def stored_hours(store):
    return store.rows("SELECT uniqExact(hour) AS n FROM request_hours_data")[0]["n"]


def test_quantiles_merge_over_nodes_and_hours_and_follow_late_and_repeated_rows(store):
    random = np.random.default_rng(1)
    quick, slow, late = random.lognormal(4, 1, 901), random.lognormal(8, 0.3, 100), np.full(1000, 9e4)

    def check(*parts):
        values = np.concatenate(parts)
        p50, p99 = np.quantile(values, [0.5, 0.99], method="inverted_cdf")
        expected = {"n": len(values), "p50": p50, "p99": p99, "no_gateway": 1, "switch": SWITCH_MS}
        assert merged(store, "minute") == pytest.approx(expected, rel=0.008)
        assert merged(store, "hour") == pytest.approx(merged(store, "minute"))

    put(store, waits(quick, 3600 * 1000, 7000), waits(slow, 3600 * 1002, 1800))
    assert stored_hours(store) == 2
    check(quick, slow)
    put(store, waits(quick, 3600 * 1000, 7000).slice(77, 50))
    check(quick, slow)
    put(store, waits(late, 3600 * 1000 + 7, 100))
    check(quick, slow, late)
    hours = store.rows("SELECT max(wait_p99_ms) AS p99 FROM request_hours GROUP BY hour ORDER BY hour")
    assert [row["p99"] > 8e4 for row in hours] == [True, False, False]


@contextmanager
def earlier_store(folder, before):
    old = {name: statements for name, statements in migrate.sql_files("migrations").items() if name < before}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(migrate, "sql_files", lambda folder: old)
        patch.setattr(migrate, "view_statements", list)
        with Store(folder) as store:
            yield store


def test_minutes_from_before_the_new_names_are_kept_even_without_their_requests(tmp_path):
    with earlier_store(tmp_path, "0013") as store:
        store.client.command(
            "INSERT INTO request_minutes_data (minute, service, version, requests, errors, answered) "
            "VALUES ('2026-01-05 09:30:00', 'x', 1, 40, 3, 37)"
        )
    with Store(tmp_path) as store:
        for statement in migrate.sql_files("migrations")["0016_rollup_dimensions"]:
            store.client.command(statement)
        for view in ("request_minutes", "request_hours"):
            assert store.rows(f"SELECT requests, errors, unknown, model FROM {view}") == [
                {"requests": 40, "errors": 3, "unknown": None, "model": None}
            ]


def test_database_from_before_the_sketches_is_filled(tmp_path):
    with earlier_store(tmp_path, "0010") as store:
        store.client.command(
            "INSERT INTO requests_data (id, start, service, kind, wait_ms, switch_ms) "
            "SELECT number, toDateTime(3600000 + 45 * number), 'x', 'stream', 100, 1 FROM numbers(200)"
        )
        store.client.command(
            "INSERT INTO request_minutes_data (minute, service, node, kind, version, requests) "
            "SELECT toStartOfMinute(start), service, node, kind, 1, count() "
            "FROM requests_data GROUP BY ALL"
        )
    with Store(tmp_path) as store:
        assert merged(store, "hour").items() >= {"n": 200, "p99": 100}.items()
        assert store.rows(_TOTALS) == [{"service": "x", "n": 200}]
        assert stored_hours(store) == 2
