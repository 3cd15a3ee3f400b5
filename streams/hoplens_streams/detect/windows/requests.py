"""Requests become a few samples for each service, node and replica, and counts for each objective."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.records.sessions import UNKNOWN
from hoplens_schemas.records.windows import OBJECTIVE_WINDOWS, REQUEST_WINDOWS
from hoplens_schemas.site import Site
from hoplens_schemas.site.workloads import Objectives
from hoplens_streams.columns import equals, flags, floats, has_column, integers
from hoplens_streams.detect.signals import MAX_SAMPLES, Floats, Ints, Mask, step_of, time_of
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.runs import distinct, heads, order_by, ranks

OBJECTIVES: Final = ("ttft_ms", "chunk_gap_ms", "error_ratio")
BINS_PER_E: Final = 100
"""A latency's bin is its natural logarithm times this, so that bins are 1% wide."""
NO_BIN: Final = -(10**6)

_COPIED = [name for name in REQUEST_WINDOWS.types if name not in ("time", "requests", "prompt_bytes")]
_NO_TEXT = pa.scalar(None, pa.string())


def sample(table: pa.Table) -> tuple[pa.Table, Floats]:
    """Windows from requests, or from windows of several partitions, and how many each row stands for."""
    merged = has_column(table, "requests")
    counts = integers(table, "requests") if merged else np.ones(len(table), np.int64)
    sizes, steps = integers(table, "prompt_bytes" if merged else "request_bytes"), _steps(table)
    names = (hash_text(table[name]) for name in ("service", "node", "replica"))
    window = distinct(mix(steps, *names, equals(table, "kind", "stream")))[1]
    order = order_by(window, mix(table["id"].to_numpy()), integers(table, "start"))
    first = heads(window[order])
    firsts, kept = np.flatnonzero(first), ranks(first) < MAX_SAMPLES
    own = (first.cumsum() - 1)[kept]
    counts, sizes = (np.add.reduceat(column[order], firsts)[own] for column in (counts, sizes))
    columns = {"requests": counts * first[kept], "prompt_bytes": sizes.clip(0) * first[kept]}
    rows = table.select(_COPIED).take(order[kept])
    columns |= dict(zip(_COPIED, rows.columns, strict=True)) | {"time": time_of(steps[order[kept]])}
    if not merged:
        columns["workload"] = pc.if_else(equals(rows, "workload", UNKNOWN), _NO_TEXT, rows["workload"])
    return REQUEST_WINDOWS.from_columns(columns), counts / np.bincount(own)[own]


def promises(site: Site) -> dict[tuple[str, str], Objectives]:
    """By owner and name, the objectives of the services, models and tenants that have any."""
    owners: dict[str, Mapping[str, Any]] = {
        "service": site.services,
        "model": site.models,
        "tenant": site.tenants,
    }
    found = {(owner, name): own.objectives for owner, all_ in owners.items() for name, own in all_.items()}
    return {key: own for key, own in found.items() if any(getattr(own, o) is not None for o in OBJECTIVES)}


def objective_windows(table: pa.Table, site: Site) -> pa.Table:
    steps, parts = _steps(table), [OBJECTIVE_WINDOWS.empty()]
    for (owner, name), objectives in promises(site).items():
        its = equals(table, owner, name)
        for objective, ms, missed, unknown in measures_of(table, objectives) if its.any() else ():
            rows = np.flatnonzero(its & (~np.isnan(ms) | missed | unknown))
            bins = np.where(ms[rows] > 0, np.round(BINS_PER_E * np.log(np.fmax(ms[rows], 1e-3))), NO_BIN)
            columns = _count(steps[rows], bins.astype(np.int64), missed[rows], unknown[rows])
            names = {"owner": owner, "name": name, "objective": objective}
            texts = {column: [text] * len(columns["time"]) for column, text in names.items()}
            parts.append(OBJECTIVE_WINDOWS.from_columns(columns | texts))
    return pa.concat_tables(parts)


def measures_of(table: pa.Table, objectives: Objectives) -> Iterator[tuple[str, Floats, Mask, Mask]]:
    """Each objective with its latencies, which requests missed it, and which cannot be judged."""
    failed, unsure = flags(table, "failed"), table["failed"].is_null().to_numpy()
    if objectives.error_ratio is not None:
        yield "error_ratio", np.where(unsure, np.nan, 0), failed, unsure
    if objectives.ttft_ms is not None:
        # An error that comes at once is no fast first token, and one that never came missed any limit.
        ms = np.where(failed & ~equals(table, "outcome", "cut_off"), np.nan, floats(table, "ttft_ms"))
        waited = np.isnan(ms) & equals(table, "outcome", "timeout") & ~equals(table, "kind", "unary")
        unknown = np.isnan(ms) & unsure & ~equals(table, "kind", "unary")
        yield "ttft_ms", ms, (ms > objectives.ttft_ms) | waited, unknown
    if objectives.chunk_gap_ms is not None:
        ms = floats(table, "inter_chunk_max_ms")
        unknown = np.isnan(ms) & unsure & ~equals(table, "kind", "unary")
        yield "chunk_gap_ms", ms, ms > objectives.chunk_gap_ms, unknown


def _count(steps: Ints, bins: Ints, missed: Mask, unknown: Mask) -> dict[str, Ints]:
    order = order_by(steps, bins)
    firsts = np.flatnonzero(heads(steps[order], bins[order]))
    counts = {"requests": ~unknown, "missed": missed, "unknown": unknown}
    sums = {name: np.add.reduceat(own[order].astype(np.int64), firsts) for name, own in counts.items()}
    return sums | {"time": time_of(steps[order[firsts]]), "bin": bins[order[firsts]]}


def _steps(table: pa.Table) -> Ints:
    return step_of(integers(table, "time"))
