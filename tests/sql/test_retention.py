"""Folders keep their rows until their owner says otherwise. Live stores keep theirs for 30 days."""

import re
import subprocess
import sys

import pytest

from hoplens import demo
from hoplens_sql import migrate
from hoplens_sql.store import Store
from tests.support import needs

AGED = "INSERT INTO {} (ingested) SELECT now() - INTERVAL 400 DAY"


def retentions(store):
    engines = store.rows(
        "SELECT engine_full FROM system.tables WHERE database = 'hoplens' AND name LIKE '%\\_data'"
    )
    return {(re.findall(r"toIntervalDay\((\d+)\)", row["engine_full"]) or [None])[0] for row in engines}


def earlier_release(folder, monkeypatch, *statements, days=None):
    """A folder with the migrations up to 0012, whose tables all have a TTL."""
    files = {name: step for name, step in migrate.sql_files("migrations").items() if name < "0013"}
    with monkeypatch.context() as patch:
        patch.setattr(migrate, "sql_files", lambda _: files)
        patch.setattr(migrate, "view_statements", list)
        with Store(folder, retention_days=days, live=True) as store:
            for statement in ("SYSTEM STOP MERGES", *statements):
                store.client.command(statement)


def merged_count(store, table):
    store.client.command(f"OPTIMIZE TABLE {table} FINAL")
    return store.rows(f"SELECT count() AS n FROM {table}")[0]["n"]


def test_folder_has_no_limit_and_a_live_store_30_days_whoever_opens_them_later(tmp_path):
    for name, live, expected in (("kept", False, None), ("live", True, "30")):
        Store(tmp_path / name, live=live).close()
        with Store(tmp_path / name, create=False) as store:
            assert retentions(store) == {expected}


def test_old_folder_opens_whole_and_keeps_what_a_later_retention_allows(tmp_path, monkeypatch):
    names = ("requests_data", "gpu_samples_data")
    earlier_release(tmp_path, monkeypatch, *map(AGED.format, names))
    with Store(tmp_path, create=False) as store:
        assert ([merged_count(store, name) for name in names], retentions(store)) == ([1, 1], {None})
    with Store(tmp_path, retention_days=500) as store:
        assert ([merged_count(store, name) for name in names], retentions(store)) == ([1, 1], {"500"})
    with Store(tmp_path, retention_days=30):
        pass
    with Store(tmp_path) as store:
        assert ([merged_count(store, name) for name in names], retentions(store)) == ([0, 0], {"30"})


@pytest.mark.parametrize(
    ("days", "statement"), [(7, "SELECT 1"), (30, "INSERT INTO checkpoints (name) SELECT 'a'")]
)
def test_old_folder_of_an_owner_or_a_worker_keeps_its_retention_in_new_tables_too(
    tmp_path, monkeypatch, days, statement
):
    earlier_release(tmp_path, monkeypatch, statement, days=days)
    with Store(tmp_path, create=False) as store:
        assert retentions(store) == {str(days)}


def test_full_disk_is_named_and_the_same_command_succeeds_once_there_is_room(tmp_path):
    needs.root()
    command = f"{sys.executable} -m hoplens analyze {demo.TAPS['edge']} --db {tmp_path}/db"
    script = f"mount -t tmpfs -o size=400k none {tmp_path}; {command}; echo exit $?; "
    script += f"mount -o remount,size=64m {tmp_path}; {command}"
    done = subprocess.run(
        [needs.program("unshare"), "--mount", "sh", "-c", script], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "exit 2"), done.stderr
    assert re.match(r"hoplens: the disk .* is full\. ", done.stderr)
    assert "Requests: 32 stream" in done.stdout


def test_output_to_a_full_disk_is_named():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "hoplens", "sql", "--list"],
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert (done.returncode, done.stderr.count("\n"), " is full" in done.stderr) == (2, 1, True)
