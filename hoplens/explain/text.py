"""The stories as `hoplens explain` prints them."""

import shlex
from collections.abc import Iterator

from hoplens.arguments import as_id, unquoted
from hoplens.explain import incident
from hoplens.explain.lookup import find_requests, load_requests
from hoplens.explain.peers import beside_peers
from hoplens.explain.request import Request
from hoplens.explain.table import Row
from hoplens.prose import listed, spelt_out
from hoplens_schemas.errors import InputError
from hoplens_schemas.records.requests import REQUESTS
from hoplens_sql.store import Store

_ENDINGS = {
    "recovered": "It recovered.",
    "accepted": "It was accepted as the new normal.",
    "no_data": "Its samples stopped, so whether it recovered is not known.",
    "input_ended": "It had not been seen to recover when the input ended.",
}
_TELEMETRY = (
    *("gpu_utilization", "tensor_active", "gpu_throttled"),
    *("engine_running", "engine_waiting", "kv_cache_usage"),
    *("cpu_busy", "cpu_pressure", "rnic_retransmits_per_s", "rnic_cnps_per_s", "rnic_pauses_per_s"),
    *("storage_read_latency_ms", "storage_queue_depth"),
)


def headline(row: Row) -> str:
    place = f"hop {row['hop']}" if row["hop"] else row["scope"]
    return (
        f"{row['start']:%Y-%m-%d %H:%M:%S} UTC: {place}, cause {row['cause']}, "
        f"confidence {row['confidence']:.2f}, id {row['id']}"
    )


def explain(store: Store, wanted: str | None, db: str | None = None) -> str:
    """`wanted` is an incident or request id, an X-Request-Id or a trace id; None is the newest incident.

    The commands that the story suggests name the database `db`.
    """
    return "\n".join(map(spelt_out, _story(store, wanted, f"--db {shlex.quote(db)} " if db else "")))


def _story(store: Store, wanted: str | None, db_option: str) -> Iterator[str]:
    if wanted is None:
        rows = store.rows(
            f"SELECT * FROM {incident.INCIDENTS} ORDER BY scope = 'objective', start DESC, id LIMIT 1"
        )
        yield from _incident(store, rows[0], db_option) if rows else ["There are no incidents."]
        return
    text = unquoted(wanted)
    number = as_id(text)
    if number is not None and (
        rows := store.rows(f"SELECT * FROM {incident.INCIDENTS} WHERE id = {number:d}")
    ):
        yield from _incident(store, rows[0], db_option)
    elif found := find_requests(store, text):
        yield from _request(load_requests(store, found[:1], _TELEMETRY)[0], db_option)
        if others := found[1:]:
            yield from ("", f"{found[0]['total']:,} requests have this id. The worst is above; the next are:")
            yield from (f"  {one['id']} at {one['start']:%H:%M:%S}: {one['outcome']}" for one in others)
    elif number is not None:
        raise InputError(f"no incident or request has the id {number}; see the column id of those two views")
    else:
        raise InputError(
            f"no request has the X-Request-Id or trace id {text[:200]!r}; those show only on a leg in clear "
            "text. Else give the id of an incident or a request, which is a number"
        )


def _incident(store: Store, row: Row, db_option: str) -> Iterator[str]:
    yield from (f"Incident at {headline(row)}", "", row["summary"], "")
    opened = f"It was opened {(row['opened'] - row['start']).total_seconds():.0f} s after its first sign."
    if row["end"] is None:
        yield f"{opened} It is open, as of {row['time']:%H:%M:%S}."
    else:
        yield f"{opened} Its last sign was at {row['end']:%H:%M:%S}. {_ENDINGS.get(row['resolution'], '')}"
    yield from (f"  {value} {meaning}" for value, meaning in incident.figures(row))
    for name in ("model", "tenant", "service"):
        yield from [f"{name.capitalize()}: {row[name]}"] * bool(row[name])
    for name in ("replicas", "nodes", "clients"):
        yield from [f"{name.capitalize()}: {listed(row[name], 20)}"] * bool(row[name])
    yield f"Causes, the likeliest first: {', '.join(row['causes'])}"
    yield from ("", "Evidence", *(f"  {line}" for line in row["evidence"]))
    peers = beside_peers(store, [incident.peers_question(row)])[0] if row["replicas"] else None
    if table := incident.comparison(store, row, peers):
        yield from ("", *table.lines())
    if worst := incident.worst_requests(store, row, 3):
        yield from ("", "The requests that it hit hardest: " + ", ".join(str(one["id"]) for one in worst))
    if happened := incident.happenings(store, [row])[0]:
        yield from ("", "Meanwhile", *(f"  {line}" for line in happened))
    yield from ("", f"Next: {row['next_step']}")
    yield from (f"{purpose}: {command}" for purpose, command in incident.commands(row, db_option))
    if row["end"] is None:
        yield "`hoplens incident` reaches the workers through --kafka or HOPLENS_KAFKA."


def _request(request: Request, db_option: str) -> Iterator[str]:
    row = request.row
    yield from (request.outcome(), request.wait(), "")
    yield from (f"Request {row['id']} at {row['start']:%Y-%m-%d %H:%M:%S} UTC", *request.facts())
    for table in filter(None, (request.attempts_table(), request.hops_table())):
        yield from ("", *table.lines())
    if row["estimated"]:
        yield f"≈ is inferred, not read: {', '.join(row['estimated'])}"
    if known := [name for name in _TELEMETRY if row[name] is not None]:
        meanings = {field.name: field.comment for field in REQUESTS.fields}
        yield from ("", "Its node when it began", *(f"  {n} {row[n]:.3g}: {meanings[n]}" for n in known))
    for one in request.incidents:
        yield from ("", f"It fell into the incident at {headline(one)}", f"  {one['summary']}")
    yield from (f"{purpose}: {command}" for purpose, command in request.packets(db_option))
