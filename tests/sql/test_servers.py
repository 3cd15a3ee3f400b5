"""The store on ClickHouse's own listeners, and on the oldest release that is supported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import clickhouse_driver
import pytest

from hoplens.demo import scenario
from hoplens_schemas.errors import InputError
from hoplens_schemas.ipc import write_table
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_sql.library import all_queries
from hoplens_sql.store import Store
from tests.support import clickhouse, grafana, needs

OLDEST = "26.1"
START = int(scenario().start.timestamp())
QUERIES = {name: grafana.expand(sql, START, START + 1200) for name, sql in grafana.all_queries().items()}
QUERIES |= {name: query.sql() for name, query in all_queries().items()}


@pytest.fixture(scope="module")
def sample(demo_db):
    """Some of the demo's rows of each record."""
    with Store(demo_db) as demo:
        return [
            Batch(
                record, record.conform(demo.arrow(f"SELECT * FROM {name} ORDER BY {record.key[0]} LIMIT 500"))
            )
            for name, record in all_records().items()
            if record.stored
        ]


@pytest.fixture(scope="module")
def server(sample, tmp_path_factory):
    with clickhouse.ClickHouse(tmp_path_factory.mktemp("clickhouse")) as started:
        with Store(started.launch().url("hoplens")) as store:
            clickhouse.fill(store, sample + sample[:3])
        yield started


@pytest.fixture
def reader(server):
    """Logs in as Grafana does, on the native port."""
    login = {"user": "reader", "password": server.passwords["reader"], "database": "hoplens"}
    with clickhouse_driver.Client("127.0.0.1", server.native, **login) as client:
        yield client


def test_reader_gets_back_over_http_what_was_stored(server, sample):
    with Store(server.url("reader"), create=False) as store:
        for batch in sample:
            order = [(name, "ascending") for name in batch.record.key]
            stored = batch.record.conform(store.arrow(f"SELECT * FROM {batch.record.name}"))
            assert stored.sort_by(order).equals(batch.table.sort_by(order)), batch.record.name


def test_every_dashboard_and_named_query_runs_as_reader(reader):
    answered = [
        name for name, sql in QUERIES.items() if reader.execute(sql, settings={"max_execution_time": 65})
    ]
    assert len(answered) > len(QUERIES) // 2


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1 SETTINGS max_execution_time = 0",
        "SELECT 1 SETTINGS max_execution_time = 3600",
        "SET max_execution_time = DEFAULT",
        "SET max_memory_usage = 0",
        "SET max_concurrent_queries_for_user = 0",
        "SET readonly = 0",
        "TRUNCATE TABLE requests_data",
        "INSERT INTO requests_data SELECT * FROM requests_data",
        "SELECT * FROM system.users",
    ],
)
def test_reader_can_neither_lift_its_limits_nor_write(reader, statement):
    with pytest.raises(clickhouse_driver.errors.ServerException, match=r"Code: (164|452|497)"):
        reader.execute(statement)


def test_wrong_password_is_named(server):
    with pytest.raises(InputError, match="refused the login of 'reader'"):
        Store(f"http://reader:wrong@127.0.0.1:{server.http}", create=False)


def test_schema_and_every_query_run_on_the_oldest_release(sample, tmp_path):
    engine = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", f"hoplens/clickhouse-{OLDEST}")
    if not engine.is_dir():
        needs.missing("needs the engine that .ci/install/store.sh installs")
    for batch in sample:
        (tmp_path / f"{batch.record.name}.arrow").write_bytes(write_table(batch.table))
    (tmp_path / "queries.json").write_text(json.dumps(QUERIES | {"version": "SELECT version()"}))
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.clickhouse", tmp_path],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": str(engine)},
        cwd=needs.ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout)
    assert answers["version"].startswith(f"{OLDEST}.")
    assert {name: answer for name, answer in answers.items() if answer.startswith("FAILED")} == {}
    assert sum(map(bool, answers.values())) > len(QUERIES) // 2
