"""The pieces that panels' queries are made of."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hoplens_sql import terms
from hoplens_sql.library import NAMES, named


def chosen(*names: str) -> str:
    """A variable's value is the name in hexadecimal. The plugin escapes nothing, and expands macros."""
    return " AND ".join(f"$__conditionalAll(hex({n}) IN (${{{n}:singlequote}}), ${n})" for n in names)


def any_chosen(name: str) -> str:
    """The same for a column that lists several names."""
    return f"$__conditionalAll(arrayExists(n -> hex(n) IN (${{{name}:singlequote}}), {name}s), ${name})"


SERVICE, NODE, CHOSEN, ANY_NODE = chosen("service"), chosen("node"), chosen(*NAMES), any_chosen("node")
OVERLAPS = "start <= $__toTime AND ifNull(end, $__toTime) >= $__fromTime"
"""For what lasts, and has no `end` while it does."""
LATELY = (
    "greatest($__fromTime, (SELECT toDateTime(max(minute)) - 840 FROM hoplens.request_minutes_data "
    "WHERE minute <= $__toTime))"
)
LATEST = f"BETWEEN {LATELY} AND $__toTime"
"""The last 15 minutes of the range that have requests: for what no rollup can hold."""
LEVELS = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
EVERY = "1"
PER_S = "/ $__interval_s"
_LINES = 20


class Measure(NamedTuple):
    """One aggregate, over requests and over their rollups."""

    raw: str
    rolled: str

    def over(self, divisor: "Measure") -> "Measure":
        return Measure(*(f"{top} / nullIf({bottom}, 0)" for top, bottom in zip(self, divisor, strict=True)))


REQUESTS = Measure("count()", "sum(requests)")
ANSWERED = Measure(f"countIf({terms.ANSWERED})", "sum(answered)")
ERRORS = Measure(terms.FAILURES, "sum(errors)")
UNKNOWN = Measure(terms.UNKNOWNS, "sum(ifNull(unknown, 0))")
KNOWN = Measure("count(failed)", "toUInt64(sum(requests - ifNull(unknown, 0)))")
ABANDONED = Measure("countIf(ifNull(outcome, '') = 'client_left')", "sum(abandoned)")
RETRANSMITS = Measure("sum(retransmits)", "sum(retransmits)")
SECONDS = Measure("$__interval_s", "$__interval_s")


def quantile(level: float, name: str = "wait") -> Measure:
    """All levels come from one aggregate, so a panel with several merges each sketch once."""
    column = "inter_chunk_mean_ms" if name == "inter_chunk" else f"{name}_ms"
    levels = tuple(LEVELS.values())
    merged = f"quantilesBFloat16Merge{levels}({name}_sketch)[{levels.index(level) + 1}]"
    return Measure(f"quantileExact({level})({terms.if_answered(column)})", f"ifNotFinite({merged}, NULL)")


def hop_mean(hop: str) -> Measure:
    """Over all answered requests, so that the hops add up to the wait."""
    return Measure(f"sumIfOrNull({hop}_ms, {terms.ANSWERED})", f"sum({hop}_sum_ms)").over(ANSWERED)


def of_requests(
    measures: Mapping[str, Measure], keys: Mapping[str, str], *, streams: bool = False, timed: bool = True
) -> str:
    """Steps under a minute read the requests, and longer ones a rollup. ClickHouse drops the rest."""
    kind = "kind = 'stream'" if streams else "kind != 'probe'"
    # A quantile for each node, or of several columns, costs too much by the minute from half a day on.
    sketches = {name for measure in measures.values() for name in re.findall(r"\w+_sketch", measure.rolled)}
    hourly = 300 if timed and sketches and (keys or len(sketches) > 1) else 3600
    sources = (
        ("requests", "start", "$__fromTime", "$__interval_s < 60"),
        (
            "request_minute_sketches",
            "minute",
            "toStartOfMinute($__fromTime)",
            f"$__interval_s BETWEEN 60 AND {hourly - 1}",
        ),
        ("request_hour_sketches", "hour", "toStartOfHour($__fromTime)", f"$__interval_s >= {hourly}"),
    )
    branches = []
    for view, time, since, applies in sources:
        groups = ({"t": f"$__timeInterval({time})"} if timed else {}) | dict(keys)
        values = {
            name: f"toFloat64({m.raw if view == 'requests' else m.rolled})" for name, m in measures.items()
        }
        branches.append(
            f"SELECT {_named(groups | values)}\nFROM hoplens.{view}\n"
            f"WHERE {applies} AND {time} BETWEEN {since} AND $__toTime AND {kind} AND {CHOSEN}\n"
            + ("GROUP BY ALL" if groups else "HAVING count() > 0")
        )
    return "SELECT * FROM (\n" + "\nUNION ALL\n".join(branches) + "\n) AS sources"


def request_lines(measures: Mapping[str, Measure], *, streams: bool = False) -> str:
    return f"{of_requests(measures, {}, streams=streams)} ORDER BY t"


def request_lines_by(label: str, measure: Measure, *, streams: bool = False) -> str:
    return highest(
        of_requests({"value": measure}, {"series": f"ifNull(toString({label}), 'unknown')"}, streams=streams)
    )


def lines(view: str, values: Mapping[str, str], where: str = NODE, time: str = "time") -> str:
    columns = {name: f"toFloat64({value})" for name, value in values.items()}
    return (
        f"SELECT $__timeInterval({time}) AS t, {_named(columns)}\nFROM hoplens.{view}\n"
        f"WHERE $__timeFilter({time}) AND {where}\nGROUP BY t ORDER BY t"
    )


def lines_by(view: str, value: str, label: str = "node", where: str = NODE, time: str = "time") -> str:
    return highest(
        f"SELECT t, ifNull(toString({label}), 'unknown') AS series, value FROM (\n"
        f"SELECT $__timeInterval({time}) AS t, {label}, toFloat64({value}) AS value\nFROM hoplens.{view}\n"
        f"WHERE $__timeFilter({time}) AND {where}\nGROUP BY ALL\n) AS steps"
    )


def of_query(name: str, columns: str, where: str, since: str = LATELY) -> str:
    """A named query, so that a panel gives the same answer as `hoplens sql` and the report."""
    statement = named(name).sql({"top": 10_000}, since=since, until="$__toTime")
    bare = re.sub(r"(?m)\s*-- .*$|^--$", "", statement).strip()
    return f"SELECT {columns} FROM (\n{bare}\n) AS answer WHERE {where} LIMIT 100"


def highest(select: str) -> str:
    """A large fleet would draw thousands of lines."""
    return f"{select} WHERE value IS NOT NULL ORDER BY t, value DESC LIMIT {_LINES} BY t"


def _named(columns: Mapping[str, str]) -> str:
    return ", ".join(f'{value} AS "{name}"' for name, value in columns.items())
