"""Sessions by size against ratio, coloured by workload."""

from hoplens.explain.table import Row, Table
from hoplens.prose import counted, share
from hoplens.report import charts, words
from hoplens.report.extent import Extent
from hoplens.report.sections import Keyed, Section, View
from hoplens.report.subject import Subject
from hoplens_schemas.records.sessions import UNKNOWN, WORKLOADS

_MOST_TYPES = 16
_DOTS_PER_TYPE = 300
_MISSING = "No session is in this range. A session is one client's run of requests, health checks aside."


def sessions(subject: Subject) -> Section:
    views = (_view(subject.extent, simulated) for simulated in (False, True))
    found = sorted((pair for pair in views if pair), key=lambda pair: -pair[0])
    return Section("workloads", "Who sends the requests", [view for _, view in found], _MISSING)


def _view(extent: Extent, simulated: bool) -> tuple[int, View] | None:
    where = (
        f"toUnixTimestamp64Nano(start) < {extent.end_ns:d} "
        f"AND toUnixTimestamp64Nano(end) >= {extent.start_ns:d} "
        f"AND {extent.of_service} AND match(service, {{simulated:String}}) = {simulated:d}"
    )
    types = extent.rows(
        f"""
        SELECT workload, count() AS sessions, sum(requests) AS turns, sum(ingress_bytes) AS sent,
            sum(egress_bytes) AS received, countIf(ingress_ratio > 0) AS drawable,
            sum(sessions) OVER () AS total, sum(turns) OVER () AS all_turns,
            sum(sumIf(requests, actor = 'agent')) OVER () AS agents,
            sum(sumIf(requests, actor = 'user')) OVER () AS users,
            groupArraySortedIf({_DOTS_PER_TYPE})(
                (id, ingress_bytes + egress_bytes, assumeNotNull(ingress_ratio), requests,
                    leftUTF8(client_id, 60)),
                ingress_ratio > 0
            ) AS dots
        FROM sessions WHERE {where} GROUP BY workload ORDER BY sessions DESC, workload LIMIT {_MOST_TYPES}
        """,
        simulated=words.SIMULATED,
    )
    if not types:
        return None
    order = list(WORKLOADS)
    types.sort(key=lambda t: (t["workload"] == UNKNOWN, [*order, t["workload"]].index(t["workload"])))
    total, turns, agents, users = (types[0][name] for name in ("total", "all_turns", "agents", "users"))
    finding = f"{counted(total, 'session')} sent {counted(turns, 'request')}"
    if agents or users:
        finding += f": {share(agents / turns)} from agents and {share(users / turns)} from people."
    else:
        finding += ", and none showed enough of a pattern to be given a type."
    notes = [
        "Each dot is a session. Above the dashed line it sent more than it received. Circles are people's "
        "types and diamonds are agents'. Types are inferred from sizes and pace, and a session that reaches "
        "outside the range counts whole."
    ]
    drawn = sum(len(one["dots"]) for one in types)
    if drawn < sum(one["drawable"] for one in types):
        notes.append(f"The dots are a sample, up to {_DOTS_PER_TYPE} of each type. The table counts all.")
    if silent := sum(one["sessions"] - one["drawable"] for one in types):
        notes.append(f"Not drawn: {counted(silent, 'session')} with no bytes in one direction.")
    if sum(one["sessions"] for one in types) < total:
        notes.append(f"Only the {_MOST_TYPES} commonest types are shown.")
    headings = ("Workload", "Sessions", "Requests", "Sent", "Received")
    figure = charts.figure(
        [_dots(one) for one in reversed(types) if one["dots"]],
        400,
        xaxis=charts.log_axis("Session size, both ways (bytes)", exponentformat="SI"),
        yaxis=charts.log_axis("Bytes sent per byte received", exponentformat="none"),
        shapes=[
            {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": 1, "y1": 1}
            | {"line": {"color": words.GREY, "dash": "dash", "width": 1}}
        ],
    )
    table = Table("Sessions by workload", headings, [_cells(one) for one in types])
    label = "Simulated sessions" if simulated else "Real sessions"
    return total, View(label, finding, figure if drawn else None, table, notes, simulated)


def _cells(row: Row) -> tuple[str | Keyed, ...]:
    sizes = (words.scaled(row[name], "B") for name in ("sent", "received"))
    return Keyed(*words.workload(row["workload"])), f"{row['sessions']:,}", f"{row['turns']:,}", *sizes


def _dots(row: Row) -> charts.Part:
    label, colour = words.workload(row["workload"])
    _, sizes, ratios, turns, clients = zip(*(dot.values() for dot in row["dots"]), strict=True)
    code = row["workload"]
    symbol = "x" if code not in WORKLOADS else "diamond" if code.startswith("A") else "circle"
    return {
        "type": "scatter",
        "mode": "markers",
        "name": charts.literal(label),
        "x": charts.rounded(sizes),
        "y": charts.rounded(ratios),
        "text": [
            f"{charts.literal(client)}<br>{counted(n, 'request')}, {words.scaled(size, 'B')}"
            for client, n, size in zip(clients, turns, sizes, strict=True)
        ],
        "hoverinfo": "text+name",
        "marker": {
            "color": colour,
            "size": 7 if row["total"] > 20 else 11,
            "opacity": 0.75,
            "symbol": symbol,
        },
    }
