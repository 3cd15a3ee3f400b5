"""There is no Docker engine to run these files on, so check all that can be checked without."""

import configparser
import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml

from hoplens.lab.broker import KAFKA_VERSION
from hoplens_schemas.kafka import Kafka
from hoplens_sql.store import Store
from tests.support import needs
from tests.support.cli import hoplens, parse

DEPLOY = needs.ROOT / "deploy"
COMPOSE = yaml.safe_load((needs.ROOT / "docker-compose.yml").read_text())
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
UNITS = sorted(DEPLOY.glob("systemd/*.service"))


def command_lines():
    for service in COMPOSE["services"].values():
        if "build" in service:
            yield service["command"]
    yield from map(json.loads, re.findall(r"(?m)^CMD (.*)", DOCKERFILE))
    for path in UNITS:
        unit = configparser.ConfigParser(interpolation=None)
        unit.read(path)
        yield shlex.split(unit["Service"]["ExecStart"])[1:]


@pytest.mark.parametrize("arguments", list(command_lines()), ids=" ".join)
def test_command_line_is_one_that_hoplens_accepts(arguments):
    parse(arguments)
    with pytest.raises(Exception, match="--wrong"):
        parse([*arguments, "--wrong"])


def test_every_variable_is_one_that_hoplens_reads():
    def names(paths):
        return {name for path in paths for name in re.findall(r"HOPLENS_[A-Z_]+", path.read_text())}

    source = [p for d in ("collectors", "hoplens", "schemas", "sql") for p in (needs.ROOT / d).rglob("*.py")]
    used = names([needs.ROOT / "docker-compose.yml", *(p for p in DEPLOY.rglob("*") if p.is_file())])
    assert len(used) > 10
    assert used <= names(source) | {"HOPLENS_DB_PASSWORD_FILE"}


def test_settings_have_values_that_hoplens_accepts(monkeypatch):
    assert Kafka.at(COMPOSE["services"]["worker"]["environment"]["HOPLENS_KAFKA"]).protocol == "PLAINTEXT"
    example = dict(re.findall(r"(?m)^(\w+)=(.*)$", (DEPLOY / "systemd/hoplens.env").read_text()))
    for name, value in example.items():
        monkeypatch.setenv(name, value)
    assert Kafka.at(example["HOPLENS_KAFKA"]).settings()["sasl.mechanism"] == "SCRAM-SHA-512"


def test_compose_file_is_valid_pinned_and_on_loopback():
    command = [needs.program("docker-compose"), "config", "--format", "json"]
    done = subprocess.run(command, cwd=needs.ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"
    for name, service in services.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert "healthcheck" in service or name in ("replay", "passwords")
        assert all((DEPLOY / v["source"]).exists() for v in service.get("volumes", ()) if v["type"] == "bind")
        if "build" in service:
            assert f" AS {service['build']['target']}\n" in DOCKERFILE
        else:
            assert re.search(r":\d+\.\d+\.\d+", service["image"])
    worker = services["worker"]
    assert (
        worker["environment"]["HOPLENS_KAFKA"]
        in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    )


def test_images_do_not_run_as_root_and_hold_the_whole_package():
    stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE))
    assert all("\nUSER 10001\n" in stages[name] for name in ("host", "full"))
    project = tomllib.loads((needs.ROOT / "pyproject.toml").read_text())
    sent = (needs.ROOT / ".dockerignore").read_text().split()
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        assert "!" + package.partition("/")[0] in sent


def test_systemd_accepts_the_units(tmp_path):
    for path in UNITS:
        (tmp_path / path.name).write_text(
            path.read_text().replace("/opt/hoplens/bin/hoplens", sys.executable)
        )
    command = [
        needs.program("systemd-analyze"),
        "verify",
        "--man=no",
        *(tmp_path / path.name for path in UNITS),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "hoplens" not in done.stderr


def test_cluster_schema_replicates_every_table(store):
    """The embedded engine cannot replicate, so this shows only that it parses it and knows its terms."""
    script = hoplens("schema", "--cluster", "it's").stdout
    for statement in filter(str.strip, script.split(";\n")):
        store.rows("SELECT formatQuery({text:String})", {"text": statement})
    tables = store.rows(
        "SELECT name FROM system.tables WHERE database = 'hoplens' AND engine LIKE '%MergeTree'"
    )
    engines = re.findall(r"ENGINE = (\w*MergeTree)", script)
    assert len(engines) == len(tables)
    known = {
        row["name"] for row in store.rows("SELECT name FROM system.table_engines WHERE supports_replication")
    }
    assert set(engines) <= known
    settings = {row["name"] for row in store.rows("SELECT name FROM system.merge_tree_settings")}
    assert (
        set(re.findall(r"(\w+_deduplication_window)", script))
        == {"replicated_deduplication_window"}
        <= settings
    )


def test_plain_schema_makes_the_same_tables_as_the_migrations(tmp_path):
    listing = "SELECT create_table_query FROM system.tables WHERE database = 'hoplens' ORDER BY name"
    with Store(tmp_path, live=True) as store:
        before = store.rows(listing)
        store.client.database = "default"
        store.client.command("DROP DATABASE hoplens SYNC")
        for statement in filter(str.strip, hoplens("schema").stdout.split(";\n")):
            store.client.command(statement)
        assert store.rows(listing) == before
