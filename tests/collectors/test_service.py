import os
import signal
import urllib.error
import urllib.request

import pytest

from hoplens_collectors.service import run_service
from hoplens_schemas.errors import InputError


def get(service, path):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{service.address}{path}", timeout=30
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_healthz_names_the_problem():
    with run_service("worker", "0") as service:
        assert get(service, "/healthz") == (200, "ok\n")
        service.checks.append(lambda: "Kafka is away")
        assert get(service, "/healthz") == (503, "Kafka is away\n")
        assert "process_cpu_seconds_total" in get(service, "/metrics")[1]
        assert get(service, "/other")[0] == 404


def test_default_ports_do_not_collide_but_a_chosen_one_does():
    with run_service("worker") as first, run_service("worker") as second:
        assert first.address != second.address
        assert second.address.startswith("127.0.0.1:")
        with pytest.raises(InputError, match="already in use"), run_service("worker", first.address):
            pass


def test_sigterm_sets_stop():
    with run_service("worker", "0") as service:
        os.kill(os.getpid(), signal.SIGTERM)
        assert service.stop.wait(30)


@pytest.mark.parametrize("listen", ["host", "1:2:3", "70000"])
def test_wrong_listen_address_is_named(listen):
    with pytest.raises(InputError, match="--listen"), run_service("worker", listen):
        pass
