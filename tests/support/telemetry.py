"""Reading telemetry back as plain rows, and a server for the collector to ask."""

import os
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest

from hoplens_collectors.sampling.rows import BASELINE
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.clock import END
from hoplens_schemas.site import Site
from tests.support import needs

WRITTEN_S = 1_800_000_000
"""The time of the files that `saved` writes."""


def public(name):
    return needs.shared("public", "telemetry", name)


def saved(path, content, seconds=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    os.utime(path, (WRITTEN_S + seconds,) * 2)
    return path


def rows_of(reports):
    """The rows of each record, with times in seconds. Checks the watermarks' promises on the way."""
    found, promised = defaultdict(list), 0
    for report in reports:
        for batch in report.batches:
            assert batch.table.schema.equals(batch.record.arrow)
            assert batch.record.conform(batch.table).equals(batch.table)
            times = [f.name for f in batch.table.schema if pa.types.is_timestamp(f.type)]
            plain = pa.schema(f.with_type(pa.int64()) if f.name in times else f for f in batch.table.schema)
            for row in batch.table.cast(plain).to_pylist():
                assert row["time"] >= promised
                found[batch.record.name].append(row | {n: row[n] and row[n] / 10**9 for n in times})
        assert report.watermark_ns >= promised
        promised = report.watermark_ns
    return found


def read(*specs, site=None, **telemetry):
    settings = (site or {}) | {"telemetry": telemetry}
    found = defaultdict(list)
    for source in read_telemetry(list(map(str, specs)), Site.model_validate(settings)):
        reports = list(source)
        assert reports[-1].watermark_ns == END
        for name, rows in rows_of(reports).items():
            found[name] += rows
    return found


def take(source, key="device"):
    """One sample of a source, by device. It may set no name that its record lacks."""
    rows = source()
    assert all(row.keys() <= {*record.arrow.names, BASELINE} for record, row in rows)
    return {row.get(key): row for _, row in rows}


def check(row, **expected):
    close = {
        n: pytest.approx(v, rel=1e-6, abs=1e-9) if isinstance(v, float) else v for n, v in expected.items()
    }
    assert {name: row.get(name) for name in expected} == close


@contextmanager
def serving(answer):
    """A server on loopback. `answer(request)` returns the body, or None after answering by itself."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (body := answer(self)) is not None:
                self.send_response(200)
                self.send_header("Content-Length", str(len(body.encode())))
                self.end_headers()
                self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
