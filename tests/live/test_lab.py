"""`hoplens lab up`, as a user runs it."""

import os
import signal
import urllib.error
import urllib.request
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from hoplens import demo
from hoplens.lab.process import is_listening
from hoplens.lab.up import SITE_FILE
from hoplens.simulator import simulate
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store
from tests.live.checks import one_message
from tests.support import needs
from tests.support.cli import query
from tests.support.stack import Command, wait_for


@pytest.fixture
def lab(tmp_path):
    needs.program("java")
    needs.program("mvn")
    folder, started = tmp_path / "my lab é", []

    def up(*flags):
        started.append(Command(tmp_path, "lab", "up", "--dir", folder, *flags))
        return started[-1]

    yield folder, up
    for command in started:
        command.stop()


def settings(folder, command):
    wait_for(lambda: command.alive() and (folder / "lab.env").exists(), "lab.env")
    return dict(line.split("=", 1) for line in (folder / "lab.env").read_text().splitlines())


def test_lab_replays_the_recording_stops_cleanly_and_comes_back_at_the_same_addresses(lab):
    folder, up = lab
    first = up()
    env = settings(folder, first)
    assert (folder / "lab.env").stat().st_mode & 0o077 == 0
    assert "another lab is running" in one_message(up().finish(2))
    count = "SELECT count() AS n, countIf(storage_ms > 250) AS slow FROM requests WHERE service = 'chat'"
    wait_for(
        lambda: first.alive() and query(env["HOPLENS_DB"], count) == [{"n": 32, "slow": 16}], "the requests"
    )
    joined = (
        "SELECT 1 FROM requests WHERE node LIKE 'sim-%' AND switch_ms > 0 AND gpu_utilization > 0 LIMIT 1"
    )
    with Store(env["HOPLENS_DB"], create=False) as store:
        wait_for(lambda: store.rows(joined), "a simulated request with its telemetry")
        assert not store.rows("SELECT stage, record FROM late_records")
    url = urlsplit(env["HOPLENS_DB"])
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{url.port}/?query=SELECT+1"
        )
    ports = url.port, int(env["HOPLENS_KAFKA"].partition(":")[2])
    first.healthy().stop()
    assert first.exit_code == 0
    assert url.password not in first.output
    assert not (folder / "lab.env").exists()
    assert not any(map(is_listening, ports))

    second = up("--services-only")
    assert settings(folder, second) == env
    assert not (folder / "worker.pid").exists()
    os.kill(int((folder / "clickhouse.pid").read_text()), signal.SIGKILL)
    wait_for(
        lambda: second.metric("hoplens_lab_restarts_total") and is_listening(url.port), "ClickHouse's return"
    )
    assert query(env["HOPLENS_DB"], count) == [{"n": 32, "slow": 16}]
    second.stop(signal.SIGKILL)
    wait_for(lambda: not any(map(is_listening, ports)), "the lab's children to end with it")


def test_site_file_names_all_that_is_replayed(tmp_path):
    simulated = load_site(simulate(tmp_path, replace(demo.scenario(), duration_s=10, faults=())).config)
    site, recorded = load_site(SITE_FILE), load_site(demo.SITE_FILE)
    for table in ("services", "nodes", "storage"):
        assert getattr(site, table) == getattr(simulated, table) | getattr(recorded, table)
