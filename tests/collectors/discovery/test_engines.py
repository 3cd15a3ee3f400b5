"""Engines that discovery finds are scraped."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hoplens_collectors.discovery.engines import Engines
from hoplens_collectors.discovery.objects import pod_of
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.site.telemetry import Telemetry
from tests.support.pods import pod, ready
from tests.support.stack import wait_for

METRICS = b'vllm:num_requests_waiting{model_name="m"} 7\nDCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-a"} 99\n'


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(METRICS)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as started:
        started.asked = []
        threading.Thread(target=started.serve_forever, args=(0.05,), daemon=True).start()
        yield started
        started.shutdown()


def test_ready_engine_gives_its_own_rows_and_one_that_fails_is_left_alone_for_a_while(server):
    def engine(name, path, **status):
        notes = {"prometheus.io/port": str(server.server_port), "prometheus.io/path": path}
        return pod_of(pod(name, "127.0.0.1", metadata={"annotations": notes}, **status))

    pods = [
        engine("a", "/metrics"),
        engine("b", "/none"),
        engine("c", "/loading", conditions=ready(False, 0)),
    ]
    engines, rows = Engines(Telemetry(timeout_s=60), 0.01), []
    wait_for(
        lambda: rows.extend(engines.rows(pods)) or (len(rows) > 2 and "/none" in server.asked), "scrapes"
    )
    engines.close()
    assert {(record, row["replica"], row["node"], row["waiting"]) for record, row in rows} == {
        (ENGINE_SAMPLES, "serving/a", "gpu-1", 7)
    }
    assert [path for path in server.asked if path != "/metrics"] == ["/none"]
