"""Probing replicas, from the command line and from the mitigator."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from hoplens import probe_targets
from hoplens.cli import build_app
from hoplens_collectors.probes.replica import Replica, compare, probe
from hoplens_collectors.probes.results import Result
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.discovery import ENDPOINTS
from hoplens_schemas.site import Site
from tests.support.incidents import Bench


class Engine(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"data": [{"id": "atlas"}]})

    def do_POST(self):
        self.server.asked.append(
            (self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        )
        self.answer({"choices": self.server.choices})

    def answer(self, body):
        self.server.agents.add(self.headers["User-Agent"])
        self.send_response(self.server.statuses.get(self.path, 200))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        server.asked, server.agents, server.statuses, server.choices = [], set(), {}, [{"text": "Hello"}]
        server.name = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_command_asks_for_one_token_and_records_a_dead_replica(engine, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"dead=127.0.0.1:{unused.getsockname()[1]}"
        words = ["probe", "replica", engine.name, dead, "--node=gpu-1", f"--out={tmp_path}/probes"]
        done = CliRunner().invoke(build_app(), words, env={"HOPLENS_KAFKA": None}, catch_exceptions=False)
    assert (done.exit_code, engine.agents) == (1, {"hoplens-probe"})
    assert engine.asked == [("/v1/completions", {"model": "atlas", "max_tokens": 1, "prompt": "Hi"})]
    (reports,) = read_telemetry([f"{tmp_path}/probes"], Site())
    rows = {batch.record.name: batch.table.to_pylist() for report in reports for batch in report.batches}
    assert [(row["target"], row["verdict"]) for row in rows["probes"]] == [
        (engine.name, "ok"),
        ("dead", "failed"),
    ]
    assert [row["subject"] for row in rows["probe_findings"]] == ["dead"]
    assert "no connection" in done.output


@pytest.mark.parametrize(
    ("statuses", "choices", "verdict"),
    [
        ({"/v1/completions": 404}, [{}], "ok"),
        ({"/v1/completions": 500}, [{}], "failed"),
        ({"/v1/models": 401}, [{}], "skipped"),
        ({}, [], "failed"),
    ],
)
def test_verdict_follows_the_answer(engine, statuses, choices, verdict):
    engine.statuses, engine.choices = statuses, choices
    assert probe(Replica("a", f"http://{engine.name}"), 30).verdict == verdict


def test_a_replica_is_slow_only_against_its_own_model():
    times = {"a": 40, "b": 45, "c": 400, "large": 900}
    results = [Result("token", name, latency_ms=ms) for name, ms in times.items()]
    replicas = [Replica(name, "", "large" if name == "large" else "small") for name in times]
    assert [subject for subject, _ in compare(results, replicas)] == ["c"]


def test_a_network_is_no_target():
    for spec in ("10.0.0.0/24", "a=:9746", "a=gpu-1"):
        with pytest.raises(InputError, match="one IP address"):
            probe_targets.node_addresses([spec], 9746)


def test_mitigator_returns_a_discovered_pod_only_once_it_answers(store, engine):
    now_ns = time.time_ns()
    pod = {
        "start": now_ns,
        "time": now_ns,
        "expires": now_ns + 3600 * SECOND,
        "role": "engine",
        "state": "ready",
    }
    pod |= {"address": "127.0.0.1", "port": engine.server_port, "name": "ns/a"}
    store.insert(Batch(ENDPOINTS, ENDPOINTS.from_rows([pod, pod | {"name": "ns/gone", "end": now_ns}])))
    assert probe_targets.discovered_replicas(store) == {"ns/a": engine.name}
    rule = {"run": ["/bin/echo", "{replica}"], "undo": ["/bin/true"], "causes": "errors", "probe": {}}
    engine.statuses = {"/v1/completions": 500}
    run = Bench(store, command={"pool": rule | {"timeout_s": 60}})
    run.send(cause="errors", replicas=["ns/a"], peers=["ns/b"], peers_load=0.5).after(121).after(1).after(30)
    assert (run.states()[-1], len(engine.asked)) == ("done", 2)
    assert "its probe failed" in run.rows()[-1]["detail"]
    engine.statuses = {}
    assert run.after(30).states()[-1] == "on_trial"
