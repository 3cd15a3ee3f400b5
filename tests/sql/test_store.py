import pyarrow as pa
import pytest

from hoplens_schemas.clock import END
from hoplens_schemas.errors import InputError
from hoplens_schemas.outcomes import FAILED
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql import migrate, terms
from hoplens_sql.store import Store
from hoplens_streams.pipeline import Pipeline
from tests.support.rows import batches, exchange

TWENTY_YEARS_MS = 20 * 365 * 86_400_000


def requests(count, first_ms=0):
    given = batches([exchange("edge", first_ms + n, seq=n) for n in range(count)])
    return next(batch for batch in Pipeline(Site()).step(given, END) if batch.record is REQUESTS)


def count(store, table):
    return store.rows(f"SELECT count() AS n FROM {table}")[0]["n"]


def test_migrations_give_each_record_its_table_and_a_commented_view(store):
    columns = store.rows(
        "SELECT table, name, type, comment, compression_codec FROM system.columns WHERE database = 'hoplens'"
    )
    for record in all_records().values():
        if record.stored:
            table = {
                c["name"]: c["type"]
                for c in columns
                if c["table"] == f"{record.name}_data" and c["compression_codec"]
            }
            view = [(c["name"], c["type"], c["comment"]) for c in columns if c["table"] == record.name]
            assert table == {f.name: f.sql_type for f in record.fields} | {"ingested": "DateTime('UTC')"}
            assert view == [(f.name, f.sql_type, f.comment) for f in record.fields]


def test_tables_replace_rows_by_their_records_key_and_revision(store):
    tables = store.rows("SELECT name, sorting_key, engine_full FROM system.tables WHERE database = 'hoplens'")
    found = {row["name"]: (row["sorting_key"], row["engine_full"].partition(" ")[0]) for row in tables}
    for record in all_records().values():
        if record.stored:
            revision = f"({record.revision})" if record.revision else ""
            assert found[f"{record.name}_data"] == (", ".join(record.key), f"ReplacingMergeTree{revision}")


def test_second_opening_applies_nothing_and_an_older_database_is_brought_up_whole(tmp_path, monkeypatch):
    with Store(tmp_path) as store:
        store.insert(requests(3))
    with Store(tmp_path) as store:
        assert store.applied == []
    real = migrate.sql_files
    later = {"9000_later": ["ALTER TABLE hoplens.requests_data ADD COLUMN IF NOT EXISTS later UInt8"]}
    monkeypatch.setattr(
        migrate, "sql_files", lambda folder: real(folder) | (later if folder == "migrations" else {})
    )
    with Store(tmp_path) as store:
        assert (store.applied, count(store, "requests")) == (["9000_later", "views"], 3)
    monkeypatch.undo()
    with pytest.raises(InputError, match=r"newer hoplens \(migration 9000_later\)"):
        Store(tmp_path)


def test_migration_that_was_cut_off_can_run_again(store):
    store.insert(requests(3))
    store.client.command("TRUNCATE TABLE hoplens.schema_history")
    assert migrate.migrate(store.client) == [*migrate.sql_files("migrations"), "views"]
    assert count(store, "requests") == 3


def test_rows_stored_twice_show_once_however_they_are_cut(store):
    batch = requests(10)
    store.insert(batch)
    store.insert(batch)
    assert count(store, "requests_data") == 10
    store.insert(Batch(REQUESTS, batch.table.slice(3)))
    assert count(store, "requests") == 10


def test_old_capture_does_not_expire_on_arrival(store):
    store.insert(requests(3, -TWENTY_YEARS_MS))
    store.client.command("OPTIMIZE TABLE hoplens.requests_data FINAL")
    assert count(store, "requests") == 3


def test_retention_alters_existing_tables_and_stays_when_unset(tmp_path):
    with Store(tmp_path) as store:
        store.insert(requests(3))
        store.client.command(
            "ALTER TABLE hoplens.requests_data UPDATE ingested = now() - INTERVAL 10 DAY "
            "WHERE client_port > 0 SETTINGS mutations_sync = 1"
        )
        assert count(store, "requests") == 3
    Store(tmp_path, retention_days=7).close()
    with Store(tmp_path) as store:
        engines = store.rows(
            "SELECT engine_full FROM system.tables WHERE database = 'hoplens' AND name LIKE '%\\_data'"
        )
        assert all("ingested + toIntervalDay(7)" in row["engine_full"] for row in engines)
        store.client.command("ALTER TABLE hoplens.requests_data MATERIALIZE TTL SETTINGS mutations_sync = 1")
        assert count(store, "requests") == 0


def test_every_column_of_every_view_has_a_comment_with_its_unit(store):
    columns = store.rows(
        "SELECT table, name, comment FROM system.columns WHERE database = 'hoplens' "
        "AND table IN (SELECT name FROM system.tables WHERE database = 'hoplens' AND engine = 'View')"
    )
    assert {"request_hours", "request_workloads", "packet_loss"} <= {column["table"] for column in columns}
    assert [column for column in columns if not column["comment"]] == []
    units = {"per_s": "/s]", "ms": "[ms]", "us": "[µs]", "s": "[s]", "bytes": "[bytes]", "bps": "[bit/s]"}
    for column in columns:
        if ending := next((ending for ending in units if column["name"].endswith(f"_{ending}")), None):
            assert column["comment"].endswith(units[ending]), column


def test_syntax_error_is_one_short_line_that_names_the_place(store):
    with pytest.raises(InputError, match=r"^the query failed: Syntax error: .*line 1, col 7.{,80}$"):
        list(store.formatted("SELEC 1", "CSV"))


def test_answered_is_the_same_in_sql_and_on_arrow_columns(tmp_path):
    outcomes = [*FAILED.items(), (None, None)]
    rows = [{"outcome": o, "failed": f, "wait_ms": ms} for o, f in outcomes for ms in (None, 5.0)]
    table = pa.Table.from_pylist(rows).append_column("n", pa.array(range(len(rows))))
    with Store(tmp_path / "db") as store:
        columns = "outcome Nullable(String), failed Nullable(Bool), wait_ms Nullable(Float64), n Int64"
        store.client.command(f"CREATE TABLE cases ({columns}) ENGINE = Memory")
        store.insert_table("cases", table)
        found = store.rows(f"SELECT toBool({terms.ANSWERED}) AS answered FROM cases ORDER BY n")
    assert [row["answered"] for row in found] == terms.answered(table).tolist()
    assert terms.answered(table).sum() == 4
