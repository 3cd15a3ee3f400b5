"""The compose stack's passwords. There is no Docker engine, so its scripts run on a folder."""

import os
import subprocess
from xml.etree import ElementTree

import pytest
import yaml

from tests.support import needs

DEPLOY = needs.ROOT / "deploy"
SERVICES = yaml.safe_load((needs.ROOT / "docker-compose.yml").read_text())["services"]
ACCOUNTS = ("hoplens", "reader", "admin")


def mounted(service):
    volumes = " ".join(SERVICES[service].get("volumes", ()))
    return {account for account in ACCOUNTS if f"{account}-password:/passwords/{account}" in volumes}


@pytest.fixture
def run(tmp_path):
    """Runs a service's entry point, with `command` in place of its image's."""
    for account in ACCOUNTS:
        (tmp_path / account).mkdir()

    def run(service, *command, **env):
        shell, script, *_ = SERVICES[service]["entrypoint"]
        env |= {"PASSWORDS": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        line = [shell, f"{DEPLOY}{script}", *command]
        return subprocess.run(line, env=env, check=True, capture_output=True, text=True).stdout

    return run


def shown(run, **env):
    return dict(line.split(": ") for line in run("passwords", "show", **env).splitlines())


def test_passwords_are_made_once_and_not_logged(run):
    assert run("passwords") == ""
    first = shown(run)
    assert len(set(first.values())) == 3
    assert all(len(bytes.fromhex(password)) == 16 for password in first.values())
    assert shown(run) == first
    assert shown(run, READER_PASSWORD="my own") == first | {"reader": "my own"}


def test_no_password_has_a_default_and_each_container_gets_only_those_that_it_needs():
    settings = [item for service in SERVICES.values() for item in service.get("environment", {}).items()]
    assert all(value == f"${{{name}:-}}" for name, value in settings if name.endswith("PASSWORD"))
    assert {service: mounted(service) for service in SERVICES if mounted(service)} == {
        "passwords": set(ACCOUNTS),
        "clickhouse": {"hoplens", "reader"},
        "grafana": {"admin", "reader"},
        "worker": {"hoplens"},
        "mitigate": {"hoplens"},
    }


def test_grafana_logs_in_as_the_account_that_clickhouse_is_given(run, tmp_path):
    passwords = shown(run)
    provisioned = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/clickhouse.yaml").read_text())
    (source,) = provisioned["datasources"]
    account = ElementTree.parse(DEPLOY / "clickhouse/reader.xml").find(
        "users/" + source["jsonData"]["username"]
    )
    served = run("clickhouse", "printenv", account.find("password").get("from_env"), "CLICKHOUSE_PASSWORD")
    assert served.split() == [passwords["reader"], passwords["hoplens"]]
    sent = run("grafana", "printenv", source["secureJsonData"]["password"][1:], GF_PATHS_DATA=str(tmp_path))
    assert sent.strip() == passwords["reader"]
    assert SERVICES["grafana"]["environment"]["GF_PLUGINS_PREINSTALL_SYNC"].startswith(source["type"] + "@")


def test_existing_grafana_volume_gets_the_new_password_once(run, tmp_path):
    (tmp_path / "grafana.db").touch()
    (tmp_path / "grafana").write_text("#!/bin/sh\ncat\n")
    (tmp_path / "grafana").chmod(0o755)
    paths = dict.fromkeys(("GF_PATHS_DATA", "GF_PATHS_HOME", "GF_PATHS_CONFIG"), str(tmp_path))
    password = shown(run)["admin"]
    assert [run("grafana", "true", **paths).strip() for _ in range(2)] == [password, ""]
