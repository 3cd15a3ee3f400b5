"""What requests usually wait. `explain` and the report hold a request against it."""

from typing import Any

from hoplens_schemas.clock import SECOND
from hoplens_sql.store import Store
from hoplens_sql.terms import FAILED, PARTS, between

Row = dict[str, Any]

BEFORE_NS = 900 * SECOND
INCIDENTS = (
    "SELECT *, toUnixTimestamp64Nano(start) AS start_ns, "
    "toUnixTimestamp64Nano(coalesce(end, time)) AS end_ns FROM incidents"
)
_LEAST_PEERS = 5


def medians(store: Store, where: str, parameters: Row) -> Row:
    """The number `n` of good answers, and the median of each part and of the `wait`. An error comes fast."""
    columns = ", ".join(f"quantileExactOrNull(0.5)({part}_ms) AS {part}" for part in (*PARTS, "wait"))
    (row,) = store.rows(
        f"SELECT count() AS n, {columns} FROM requests "
        f"WHERE {where} AND wait_ms IS NOT NULL AND ifNull({FAILED}, 0) = 0",
        parameters,
    )
    return row


def incidents_around(store: Store, request: Row) -> list[Row]:
    """Those on its node when it began. The request needs its `start_ns`."""
    at = f"fromUnixTimestamp64Nano(toInt64({request['start_ns']:d}))"
    return store.rows(
        f"{INCIDENTS} WHERE scope != 'objective' AND has(nodes, {{node:String}}) "
        f"AND {at} BETWEEN start - INTERVAL 1 SECOND AND coalesce(end, time + INTERVAL 1 MINUTE) "
        "ORDER BY start",
        {"node": request["node"]},
    )


def usual_for(store: Store, request: Row, incidents: list[Row]) -> Row:
    """The `medians` of its kind on its node before `until_ns`, which is before it and before its incidents.

    With too few requests, all is None.
    """
    until_ns = min(row["start_ns"] for row in (request, *incidents))
    names = {name: request[name] for name in ("node", "service", "kind")}
    same = " AND ".join(f"{name} = {{{name}:String}}" for name in names)
    usual = medians(store, f"{same} AND {between('start', until_ns - BEFORE_NS, until_ns)}", names)
    usual["until_ns"] = until_ns
    return usual if usual["n"] >= _LEAST_PEERS else dict.fromkeys(usual)


def added_ms(request: Row, usual: Row) -> dict[str, float]:
    """The parts that took notably longer than usual, and by how much. The largest comes first."""
    if request["wait_ms"] is None or usual["wait"] is None:
        return {}
    notable = max((request["wait_ms"] - usual["wait"]) / 5, usual["wait"] / 10)
    known = (part for part in PARTS if None not in (request[f"{part}_ms"], usual[part]))
    added = sorted(((request[f"{part}_ms"] - usual[part], part) for part in known), reverse=True)
    return {part: ms for ms, part in added if ms > notable}
