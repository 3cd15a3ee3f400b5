"""SASL_SSL to Kafka and HTTPS to ClickHouse, with throwaway certificates."""

import pytest

from hoplens.lab.database import Database
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from tests.live.checks import assert_same_rows, one_message, publish
from tests.support.traffic import reports, straight_run


@pytest.fixture
def login(stack, certificates, tmp_path):
    (tmp_path / "password").write_text("open-sesame\r\n")
    return {
        "HOPLENS_KAFKA": f"127.0.0.1:{stack.broker.secure_port}",
        "HOPLENS_KAFKA_SASL_MECHANISM": "SCRAM-SHA-512",
        "HOPLENS_KAFKA_USERNAME": "sre",
        "HOPLENS_KAFKA_PASSWORD_FILE": str(tmp_path / "password"),
        "HOPLENS_KAFKA_CA_FILE": str(certificates / "server.crt"),
        "HOPLENS_KAFKA_CERT_FILE": str(certificates / "client.crt"),
        "HOPLENS_KAFKA_KEY_FILE": str(certificates / "client.key"),
    }


@pytest.fixture
def https(certificates, tmp_path):
    database = Database(tmp_path, certificates / "server.pem")
    database.start()
    database.wait_ready()
    yield database
    database.stop()


def test_rows_flow_over_sasl_ssl_and_https(stack, login, https, certificates, monkeypatch):
    url = f"https://127.0.0.1:{https.port}"
    env = login | {"HOPLENS_DB": url, "HOPLENS_DB_USERNAME": "hoplens", "HOPLENS_DB_PASSWORD": https.password}
    assert "Check HOPLENS_DB_CA_FILE" in one_message(stack.run("worker", env=env).finish(2))
    env["HOPLENS_DB_CA_FILE"] = str(certificates / "server.crt")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    worker = stack.run("worker", "--config", stack.site(idle_s=600), env=env).healthy()
    taps = {tap: reports(tap, 200, steps=4) for tap in ("edge", "cluster")}
    for tap, sent in taps.items():
        publish(stack, tap, sent, kafka=login["HOPLENS_KAFKA"])
    expected = straight_run(Site(), *taps.values())
    with Store(url, create=False) as store:
        monkeypatch.setattr(stack, "store", store)
        assert_same_rows(stack, expected, worker)
    assert worker.metric("hoplens_worker_rows_stored_total", '"requests"') == len(expected[REQUESTS])
    worker.stop()
    assert "open-sesame" not in worker.output
    assert https.password not in worker.output


def test_wrong_login_or_certificate_gives_one_message(stack, login, certificates):
    cases = {
        "refused the login of 'sre'": {"HOPLENS_KAFKA_PASSWORD": "hunter2"},
        "certificate was not accepted": {"HOPLENS_KAFKA_CA_FILE": str(certificates / "client.crt")},
        "HOPLENS_KAFKA_CA_FILE: missing.pem: No such file": {"HOPLENS_KAFKA_CA_FILE": "missing.pem"},
        "expected one of PLAIN, SCRAM": {"HOPLENS_KAFKA_SASL_MECHANISM": "kerberos"},
    }
    commands = {expected: stack.run("worker", env=login | wrong) for expected, wrong in cases.items()}
    for expected, command in commands.items():
        assert expected in one_message(command.finish(2))
        assert "hunter2" not in command.output
