"""Rows of `requests` from a few numbers each, and running the sessions stage on them."""

import ipaddress

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.records.sessions import SESSIONS
from hoplens_schemas.site import Site
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.sessions.stage import SessionStage

EPOCH = 1_780_000_000 * SECOND


def address(number):
    return str(ipaddress.ip_address("10.64.0.1") + int(number))


def requests(start_s, duration_s=2.0, request_bytes=800, client="10.1.0.1", **columns):
    """One row per start. Every other value is one for all rows, or one for each."""
    start = EPOCH + np.round(np.asarray(start_s, float) * SECOND).astype(np.int64)
    end = start + np.round(np.asarray(duration_s, float) * SECOND).astype(np.int64)
    values = {
        "start": start,
        "end": end,
        "time": end,
        "client_id": client,
        "client_ip": client,
        "service": "chat",
        "node": "gpu-1",
        "client_port": 40000,
        "server_ip": "10.0.2.1",
        "server_port": 443,
        "protocol": "tls",
        "kind": "stream",
        "ending": "complete",
        "chunks": 100,
        "retransmits": 0,
        "request_bytes": np.asarray(request_bytes).astype(np.int64),
        "response_bytes": 20_000,
        "upload_ms": 0.0,
        "wait_ms": 200.0,
        "duration_ms": (end - start) / 1e6,
    } | columns
    values = {name: np.full(len(start), v) if np.ndim(v) == 0 else v for name, v in values.items()}
    values.setdefault("id", mix(hash_text(pa.array(values["client_id"])), start, end, np.arange(len(start))))
    return REQUESTS.from_columns(values)


def site(**workloads):
    return Site.model_validate({"workloads": workloads})


def session_table(batches):
    return pa.concat_tables([SESSIONS.empty(), *(b.table for b in batches if b.record is SESSIONS)])


def sessions(*tables, **workloads):
    """The final rows, in order of their start."""
    stage = SessionStage(site(**workloads))
    for table in tables:
        stage.feed(Batch(REQUESTS, table))
    return session_table(stage.advance(END)).sort_by("start").to_pylist()
