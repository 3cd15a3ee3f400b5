"""The rows that the earlier stages would make of a simulation's attempts, without the cost of packets."""

from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.support.fleet.cluster import Replica
from benchmarks.support.fleet.traffic import Request
from hoplens_schemas.clock import SECOND
from hoplens_schemas.outcomes import FAILED
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.requests import MATCHED_ATTEMPTS, OPEN_ATTEMPTS

EPOCH_NS = 1_767_571_200 * SECOND
_REPORTED_S, _OPEN_S = 3, 1.5
"""How long the stages hold an attempt that has ended, and one that is open."""


def node(number: int) -> str:
    return f"10.1.{number // 250}.{number % 250 + 1}"


def name(number: int) -> str:
    return f"{node(number)}:8000"


def batches(
    attempts: list[Request], replicas: list[Replica], named: bool, until_s: float, seed: int
) -> list[Batch]:
    """Unless `named`, they are as from one tap of TLS headers: no model, version or service, and no 429."""
    rng, own = np.random.default_rng(seed), _columns(attempts)
    stream, served, outcome = (
        own["stream"].astype(bool),
        own["replica"].astype(int),
        np.array([a.outcome for a in attempts]),
    )
    outcome = outcome if named else np.where(outcome == "rejected", "server_error", outcome)
    start, end, error = own["start_s"], own["end_s"], np.isin(outcome, ("server_error", "rejected"))
    first = np.where(error, end, np.where(stream, own["first_s"], np.where(outcome == "ok", end, np.nan)))
    stream &= ~np.isnan(first) & ~error
    # Each conversation has its own bytes for a token.
    per_token = (
        4
        * np.exp(0.1 * np.random.default_rng(0).standard_normal(1009))[
            (own["session"] // (1 << 20) + own["session"]).astype(np.int64) % 1009
        ]
    )
    names = pa.array([name(number) for number in range(len(replicas))]).take(served)
    gaps = np.where(
        stream & (own["tokens"] > 1),
        1000 * (own["last_s"] - first) / np.maximum(own["tokens"] - 1, 1),
        np.nan,
    )
    common: dict[str, Any] = {
        "id": rng.integers(1 << 63, size=len(attempts), dtype=np.uint64),
        "start": _ns(start),
        "node": pa.array([node(number) for number in range(len(replicas))]).take(served),
        "replica": names,
        "service": pa.repeat("chat", len(attempts)) if named else names,
        "model": pa.repeat(pa.scalar("atlas" if named else None, pa.string()), len(attempts)),
        "version": pa.array([own.version if named else None for own in replicas], pa.string()).take(served),
        "request_bytes": (400 + own["prompt"] * per_token).astype(np.uint64),
    }
    ended = common | {
        "time": _ns(end + _REPORTED_S),
        "outcome": outcome,
        "failed": [FAILED[one] for one in outcome.tolist()],
        "kind": np.where(stream, "stream", np.where(np.isnan(first), "unknown", "unary")),
        "upload_ms": np.zeros(len(attempts)),
        "wait_ms": 1000 * (first - start),
        "duration_ms": 1000 * (end - start),
        "response_bytes": (200 + own["tokens"] * np.where(stream, 240, 4)).astype(np.uint64),
        "chunks": np.where(stream, own["tokens"], 1).astype(np.uint32),
        "inter_chunk_mean_ms": gaps,
    }
    table = pa.table(
        {
            key: pa.array(value, from_pandas=True) if isinstance(value, np.ndarray | list) else value
            for key, value in ended.items()
        }
    )
    requests = table.filter(own["retried"] == 0)
    more = {
        "cluster_ms": requests["wait_ms"],
        "ttft_ms": requests["wait_ms"],
        "ending": pa.repeat("complete", len(requests)),
    }
    more |= {
        "retransmits": np.zeros(len(requests), int),
        "client_id": pa.array(rng.integers(40, size=len(requests))).cast(pa.string()),
    }
    requests = pa.table(dict(zip(requests.column_names, requests.columns, strict=True)) | more)
    opened = _progress(pa.table(common), start, np.where(stream, first, np.nan), own["last_s"], end)
    given = ((MATCHED_ATTEMPTS, table), (OPEN_ATTEMPTS, opened), (REQUEST_TIMINGS, requests))
    tables = [
        (record, record.from_columns({n: own[n] for n in own.column_names if n in record.arrow.names}))
        for record, own in given
    ]
    return [
        Batch(record, own.filter(own["time"].cast(pa.int64()).to_numpy() < EPOCH_NS + until_s * SECOND))
        for record, own in tables
    ]


def _columns(attempts: list[Request]) -> dict[str, Any]:
    names = ("start_s", "first_s", "last_s", "end_s", "prompt", "tokens", "replica", "stream", "retried")
    columns = {name: np.array([getattr(own, name) for own in attempts], float) for name in names}
    return columns | {"session": np.array([own.session for own in attempts], np.int64)}


def _ns(seconds: Any) -> pa.Array:
    return pa.array(EPOCH_NS + (np.nan_to_num(seconds) * SECOND).astype(np.int64), mask=np.isnan(seconds))


def _progress(common: pa.Table, start: Any, first: Any, last: Any, end: Any) -> pa.Table:
    """A row at first content, and one after every 5 s without output."""
    parts, none = [], np.full(len(start), np.nan)
    spans = (
        (start, np.fmin(first, end), none, none),
        (np.where(np.isnan(first), end, last), end, first, last),
    )
    for since, until, shown, latest in spans:
        counts = np.nan_to_num((until - since) // 5).clip(0).astype(int)
        rows = np.repeat(np.arange(len(counts)), counts)
        times = since[rows] + 5 * (1 + np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts))
        parts.append((rows, times, shown[rows], latest[rows]))
    rows = np.flatnonzero(~np.isnan(first))
    rows, times, shown, latest = map(
        np.concatenate, zip(*parts, (rows, first[rows], first[rows], first[rows]), strict=True)
    )
    table = common.take(rows)
    columns = {
        "time": _ns(times + _OPEN_S),
        "request_end": table["start"],
        "first_content": _ns(shown),
        "last_content": _ns(latest),
    }
    return pa.table(
        dict(zip(table.column_names, table.columns, strict=True))
        | columns
        | {"inferred": np.ones(len(rows), bool)}
    )
