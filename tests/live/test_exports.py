"""Real workers, scraped by a real Prometheus and sending spans, through a takeover and its replay."""

import json
import random
import signal
from urllib.parse import quote

from hoplens.lab.process import ports
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_streams.columns import with_columns
from tests.live.checks import publish
from tests.support import needs, story, traffic
from tests.support.otlp import Receiver
from tests.support.stack import wait_for
from tests.support.targets import Servers, ask

COUNT = 400


class Prometheus(Servers):
    def launch(self, targets):
        (port,) = ports(self.folder / "prometheus-port", 1)
        self.url = f"http://127.0.0.1:{port}"
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(needs.ROOT / "deploy/chart/files/alerts.yaml")],
            "scrape_configs": [{"job_name": "workers", "static_configs": [{"targets": targets}]}],
        }
        (self.folder / "config").write_text(json.dumps(config))
        flags = [f"--config.file={self.folder}/config", f"--storage.tsdb.path={self.folder}/data"]
        self.start(
            "prometheus", [needs.program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
        )
        self.wait(lambda: self.value("up"))
        return self

    def value(self, query):
        found = json.loads(ask(f"{self.url}/api/v1/query?query={quote(f'sum({query})')}"))["data"]["result"]
        return float(found[0]["value"][1]) if found else 0


def publish_traced(stack, seed):
    """Half of all the requests. Each has a traceparent, and every other one is sampled."""
    table, rng = traffic.exchanges("cluster", COUNT // 2, seed=seed), random.Random(seed)
    table = with_columns(
        table,
        trace_id=[rng.randbytes(16).hex() for _ in range(len(table))],
        parent_span_id=[7] * len(table),
        trace_sampled=[True, False] * (len(table) // 2),
    )
    publish(stack, "cluster", [Report([Batch(EXCHANGES, table)], 0)], recording=str(seed))


def test_each_request_and_incident_counts_once_whichever_workers_saw_it(stack, tmp_path):
    # With no checkpoint after the first, the worker that takes over does all of the other's work again.
    site = stack.site("[taps.cluster]", checkpoint_s=3600)
    targets = [f"127.0.0.1:{port}" for port in ports(tmp_path / "ports", 2)]
    with Receiver() as receiver, Prometheus(tmp_path) as prometheus:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        workers = [stack.run("worker", "--config", site, "--listen", target, env=env) for target in targets]
        value = prometheus.launch(targets).value

        def until(condition, what):
            wait_for(lambda: all(worker.alive() for worker in workers) and condition(), what)

        def ever(counter):
            return value(f"max_over_time({counter}[1h])")

        def roots():
            return sorted(s.trace_id.hex() for s in receiver.spans if s.parent_span_id == (7).to_bytes(8))

        def counted(count):
            totals = ever("hoplens_requests_total"), ever("hoplens_attempts_total"), 2 * len(roots())
            assert max(totals) <= count
            return min(totals) == count

        until(lambda: value("hoplens_worker_partitions > bool 0") == 2, "both to have partitions")
        story.put(stack.store, "incidents", [(0, {"id": 5, "scope": "cluster", "cause": "errors"})])
        publish_traced(stack, 1)
        until(lambda: counted(COUNT // 2), "the first half")
        until(lambda: value('ALERTS{alertname="HoplensOpenIncident", alertstate="firing"}') == 1, "the alert")
        assert value("sum by (instance) (hoplens_requests_total) > bool 0") == 2
        assert value("hoplens_incident_open") == 1

        (leader,) = (worker for worker in workers if worker.metric("hoplens_incident_open"))
        leader.stop(signal.SIGKILL)
        workers.remove(leader)
        publish_traced(stack, 2)
        until(lambda: counted(COUNT), "the second half")
        until(lambda: (value("up"), value("hoplens_incident_open")) == (1, 1), "the incident on the other")
        assert ever('hoplens_worker_rows_stored_total{record="requests"}') > stack.count("requests") == COUNT
        rows = stack.store.rows("SELECT trace_id FROM requests WHERE trace_sampled ORDER BY trace_id")
        assert (roots(), receiver.last[0]) == ([row["trace_id"] for row in rows], "/v1/traces")

        story.put(stack.store, "incidents", [(0, {"id": 5, "revision": 2, "end": story.T0})])
        until(lambda: value("hoplens_incident_open") == 0, "the incident to end")
