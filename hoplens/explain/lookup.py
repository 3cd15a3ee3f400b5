"""Finding requests, and reading what their stories need. Many are read in as few queries as one."""

import re
from collections.abc import Sequence

from hoplens.arguments import as_id
from hoplens.explain.incident import BEFORE_NS, INCIDENTS
from hoplens.explain.request import Request
from hoplens.explain.table import Row
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.request_ids import request_id_hash
from hoplens_sql.store import Store
from hoplens_sql.terms import ANSWERED, PARTS, within

_START_NS = "toUnixTimestamp64Nano(start) AS start_ns"
_TRACE = re.compile(r"(?:[0-9a-f]{2}-)?([0-9a-f]{32})(?:-[0-9a-f]{16}-[0-9a-f]{2})?")
"""A trace id, or the whole traceparent."""
_MOST_FOUND = 20
_LEAST_USUAL = 5
_CLOCK_SKEW_NS = 3600 * SECOND
"""An attempt's times are on another tap's clock than its request's."""
_TIMES = (*PARTS, "queue", "wait")
_COLUMNS = (
    *(f"{name}_ms" for name in (*_TIMES, "duration")),
    *("id", "start", "client_id", "service", "node", "replica", "model", "version", "tenant", "trace_id"),
    *(
        "protocol",
        "kind",
        "method",
        "route",
        "status",
        "grpc_status",
        "ending",
        "outcome",
        "failed",
        "attempts",
    ),
    *("request_bytes", "response_bytes", "output_tokens", "retransmits", "microburst", "jobs", "estimated"),
)


def find_requests(store: Store, text: str) -> list[Row]:
    """The `id` and `start_ns` of those with this id, X-Request-Id or trace id, the worst first."""
    tests = [f"x_request_id_hash = {request_id_hash(text.encode(errors='replace').decode()):d}"]
    if (number := as_id(text)) is not None:
        tests.append(f"id = {number:d}")
    if trace := _TRACE.fullmatch(text.lower()):
        tests.append(f"trace_id = '{trace[1]}'")
    return store.rows(
        f"SELECT id, start, {_START_NS}, outcome, count() OVER () AS total FROM requests "
        f"WHERE {' OR '.join(tests)} ORDER BY ifNull(failed, false) DESC, wait_ms DESC, id "
        f"LIMIT {_MOST_FOUND}"
    )


def load_requests(store: Store, keys: Sequence[Row], more_columns: Sequence[str] = ()) -> list[Request]:
    """Each key has a request's `id` and `start_ns`."""
    if not keys:
        return []
    ids = ", ".join(f"{key['id']:d}" for key in keys)
    found = store.rows(
        f"SELECT {', '.join((*_COLUMNS, *more_columns))}, {_START_NS} FROM requests "
        f"WHERE {within('start', [(key['start_ns'], key['start_ns'] + 1) for key in keys])} AND id IN ({ids})"
    )
    by_key = {(row["id"], row["start_ns"]): row for row in found}
    rows = [by_key[key["id"], key["start_ns"]] for key in keys]
    ends = [(row["start_ns"], row["start_ns"] + int(row["duration_ms"] * MILLISECOND)) for row in rows]
    near = within(
        "start", [(start_ns - _CLOCK_SKEW_NS, end_ns + _CLOCK_SKEW_NS) for start_ns, end_ns in ends]
    )
    tries = store.rows(
        f"SELECT request_id, replica, outcome, failed, wait_ms, queue_ms, duration_ms, estimated, "
        f"{_START_NS} FROM attempts WHERE (start, id) IN "
        f"(SELECT start, id FROM attempts_data WHERE {near} AND request_id IN ({ids})) ORDER BY start"
    )
    attempts = [[one for one in tries if one["request_id"] == row["id"]] for row in rows]
    incidents = _incidents_around(store, rows, attempts)
    untils = [min(one["start_ns"] for one in (row, *own)) for row, own in zip(rows, incidents, strict=True)]
    return list(map(Request, rows, attempts, incidents, _usual(store, rows, untils)))


def _incidents_around(store: Store, rows: list[Row], attempts: list[list[Row]]) -> list[list[Row]]:
    """An open incident may have gone on for a minute since its last revision."""
    found = store.rows(
        f"SELECT *, end_ns + isNull(end) * {60 * SECOND} AS last_ns, "
        f"arrayFilter(at -> at BETWEEN start_ns - {SECOND} AND last_ns, {{times:Array(Int64)}}) AS covers "
        f"FROM {INCIDENTS} "
        "WHERE scope != 'objective' AND notEmpty(covers) ORDER BY start",
        {"times": [row["start_ns"] for row in rows]},
    )
    return [
        [one for one in found if row["start_ns"] in one["covers"] and _touches(one, row, tries)]
        for row, tries in zip(rows, attempts, strict=True)
    ]


def _touches(incident: Row, row: Row, attempts: list[Row]) -> bool:
    if any(incident[name] and row[name] not in (None, incident[name]) for name in ("model", "tenant")):
        return False
    if incident["replicas"]:
        return any(one["replica"] in incident["replicas"] for one in (row, *attempts))
    return bool(
        row["node"] in incident["nodes"] if incident["nodes"] else row["service"] == incident["service"]
    )


def _usual(store: Store, rows: list[Row], untils_ns: list[int]) -> list[Row]:
    names = ("node", "service", "kind", "model")
    medians = ", ".join(f"medianExactOrNull({name}_ms) AS {name}" for name in _TIMES)
    wanted = ", ".join(f"{{{name}:Array(String)}}[at] AS its_{name}" for name in names)
    found = store.rows(
        f"""
        SELECT at, count() AS n, {medians}
        FROM requests INNER JOIN (
            SELECT number + 1 AS at, {{untils:Array(Int64)}}[at] AS until_ns, {wanted}
            FROM numbers({len(rows)})
        ) AS wanted ON node = its_node AND service = its_service AND kind = its_kind
        WHERE {within("start", [(until - BEFORE_NS, until) for until in untils_ns])}
            AND node IN {{node:Array(String)}}
            AND toUnixTimestamp64Nano(start) BETWEEN until_ns - {BEFORE_NS} AND until_ns - 1
            AND (its_model = '' OR model = its_model) AND {ANSWERED}
        GROUP BY at HAVING n >= {_LEAST_USUAL}
        """,
        {name: [row[name] or "" for row in rows] for name in names} | {"untils": untils_ns},
    )
    by_place = {row["at"]: row for row in found}
    return [by_place.get(at, dict.fromkeys(("n", *_TIMES))) for at in range(1, len(rows) + 1)]
