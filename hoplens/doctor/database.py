"""The newest rows, and whether they join up."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from hoplens.analysis.run import Outcome
from hoplens.analysis.warnings import warnings_of
from hoplens.doctor.findings import Finding, span
from hoplens.prose import counted, listed
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records import all_records
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES, TELEMETRY_SOURCES
from hoplens_schemas.records.late import LATE_RECORDS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql.connect import is_url, shown
from hoplens_sql.ddl import table_of
from hoplens_sql.store import Store

_found = partial(Finding, "database")
_WINDOW_NS = 900 * SECOND
_STORING_S = 30
"""Allows for inserts to be gathered, on top of the waits that the site sets."""
_MAX_NAMES = 100


def check_database(db: str, site: Site, *, live: bool) -> Iterator[Finding]:
    """With `live`, collectors are known to publish now, so rows must be fresh."""
    with Store(db, create=False) as store:
        newest = _newest(store)
        if not newest:
            how = (
                "Give the workers this --db."
                if is_url(db)
                else "Give `hoplens analyze` or a worker this --db."
            )
            yield _found("fail", f"{shown(db)} holds no row", how)
            return
        age_s = min(row["age_s"] for row in newest.values())
        stored = f"the newest row in {shown(db)} was stored {span(age_s)} ago"
        if age_s <= _STORING_S + site.worker.idle_s + 2 * site.clocks.max_skew_s:
            yield _found("ok", stored)
        elif live:
            advice = "Check that the workers have this --db, and read their /healthz."
            yield _found("fail", f"collectors publish, but {stored}", advice)
        else:
            yield _found("warn" if is_url(db) else "ok", stored)
        yield from _requests(newest)
        # The last quarter of an hour that there is data for, be it now or in an old capture.
        last = next(newest[r.name] for r in (CAPTURES, *all_records().values()) if r.name in newest)[
            "last_ns"
        ]
        window = Outcome(site, [], spans=dict.fromkeys(all_records(), (last - _WINDOW_NS, last + _WINDOW_NS)))
        yield from _taps(store, window)
        yield from _clocks(store, window)
        yield from _telemetry(store, window)
        yield from _losses(store, window)


def _newest(store: Store) -> dict[str, dict[str, Any]]:
    """For each record that has rows, their age and latest time."""
    tables = {row["name"] for row in store.rows("SELECT name FROM system.tables WHERE database = 'hoplens'")}
    selects = [
        f"SELECT '{record.name}' AS name, toInt64(now() - max(ingested)) AS age_s, "
        f"toUnixTimestamp64Nano(max(`{record.key[0]}`)) AS last_ns, "
        f"toString(toDateTime(max(`{record.key[0]}`), 'UTC')) AS last "
        f"FROM {table_of(record)} HAVING count() > 0"
        for record in all_records().values()
        if record.stored and f"{record.name}_data" in tables
    ]
    return {row["name"]: row for row in store.rows(" UNION ALL ".join(selects))} if selects else {}


def _requests(newest: dict[str, dict[str, Any]]) -> Iterator[Finding]:
    requests, captures = newest.get(REQUESTS.name), newest.get(CAPTURES.name)
    advice = "Run `hoplens doctor --tap NAME=INTERFACE` where the packet collector runs, with its site file."
    if requests is None:
        cause = "taps report frames, but no request" if captures else "it holds telemetry, but no packets"
        yield Finding("requests", "fail", cause, advice)
    elif captures and captures["last_ns"] - requests["last_ns"] > _WINDOW_NS:
        text = (
            f"the newest began at {requests['last']} UTC, though taps report frames until {captures['last']}"
        )
        yield Finding("requests", "warn", text, advice)
    else:
        text = f"the newest began at {requests['last']} UTC, and was stored {span(requests['age_s'])} ago"
        yield Finding("requests", "ok", text)


def _taps(store: Store, window: Outcome) -> Iterator[Finding]:
    roles = store.rows(
        f"SELECT tap, any(role) AS role FROM connections WHERE {window.where(CONNECTIONS)} "
        f"GROUP BY tap ORDER BY tap LIMIT {_MAX_NAMES}"
    )
    site = Site.model_validate(dict(window.site) | {"taps": {r["tap"]: {"role": r["role"]} for r in roles}})
    for warning in warnings_of(Outcome(site, list(site.taps), spans=window.spans), store):
        yield Finding("requests", "warn", warning)


def _clocks(store: Store, window: Outcome) -> Iterator[Finding]:
    clocks = window.site.clocks
    for row in store.rows(
        "SELECT tap, reference_tap, argMax(offset_ms, time) AS offset, argMax(error_bound_ms, time) AS bound "
        f"FROM clock_offsets WHERE {window.where(CAPTURES)} GROUP BY ALL ORDER BY ALL LIMIT {_MAX_NAMES}"
    ):
        text = f"tap {row['tap']} is {row['offset']:+.1f} ms from tap {row['reference_tap']}"
        if abs(row["offset"]) > 500 * clocks.max_skew_s:
            advice = (
                "Past clocks.max_skew_s requests stop matching. Run NTP or PTP, or set its clock_offset_s."
            )
            yield Finding("clocks", "warn", text, advice)
        elif clocks.synchronised and abs(row["offset"]) > (row["bound"] or 0) + 1:
            advice = (
                "The site says clocks.synchronised, so one-way latencies are wrong. Check PTP, or unset it."
            )
            yield Finding("clocks", "warn", text, advice)
        else:
            yield Finding("clocks", "ok", text)


def _telemetry(store: Store, window: Outcome) -> Iterator[Finding]:
    def nodes(record: Record) -> set[str]:
        return {
            row["node"]
            for row in store.rows(f"SELECT DISTINCT node FROM {record.name} WHERE {window.where(record)}")
        }

    serving = nodes(REQUESTS)
    reporting = nodes(HOST_SAMPLES) | nodes(GPU_SAMPLES)
    bare, unused = sorted(serving - reporting), sorted(reporting - serving)
    if bare and unused:
        yield Finding(
            "telemetry",
            "warn",
            f"requests go to {listed(bare)}, which has none; "
            f"it comes from {listed(unused)}, which has no requests",
            "If they are the same machines, list each one's addresses under [nodes.NAME] in the site file.",
        )
    elif bare:
        advice = "Run `hoplens collect host` there, or a slow cluster hop gets no cause."
        yield Finding("telemetry", "warn" if reporting else "note", f"none from {listed(bare)}", advice)
    elif reporting:
        yield Finding("telemetry", "ok", f"from {counted(len(reporting), 'node')}")
    failing = store.rows(
        "SELECT node, source, argMax((status, ifNull(error, '')), time) AS last, last.2 AS cause "
        f"FROM telemetry_sources WHERE {window.where(TELEMETRY_SOURCES)} GROUP BY node, source "
        f"HAVING last.1 IN ('failed', 'timeout') ORDER BY node, source LIMIT {_MAX_NAMES}"
    )
    if failing:
        text = listed([f"{row['source']} on {row['node']} ({row['cause']})" for row in failing])
        yield Finding("telemetry", "warn", f"failing: {text}", "Run `hoplens doctor` on that node.")


def _losses(store: Store, window: Outcome) -> Iterator[Finding]:
    for row in store.rows(
        f"SELECT cause, sum(messages) AS lost FROM gaps WHERE {window.where(GAPS)} "
        "GROUP BY cause ORDER BY cause"
    ):
        advice = {
            "expired": "Kafka deleted them unread: raise the topics' retention.ms.",
            "missing": "A spool may have overflowed: raise HOPLENS_SPOOL_MB.",
        }.get(row["cause"], "")
        yield _found("warn", f"the workers never got {counted(row['lost'], 'message')}; see gaps", advice)
    (late,) = store.rows(f"SELECT count() AS rows FROM late_records WHERE {window.where(LATE_RECORDS)}")
    if late["rows"]:
        text = f"{counted(late['rows'], 'row')} came after their window had closed; see late_records"
        yield _found(
            "warn", text, "A collector was silent for over worker.idle_s, or its clock stepped back."
        )
