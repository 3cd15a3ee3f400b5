"""The incidents that touch a report's range."""

from dataclasses import dataclass

from hoplens.prose import counted, listed
from hoplens.report import words
from hoplens.report.extent import Extent, Period
from hoplens.report.model import Row
from hoplens_schemas.clock import SECOND

_MOST = 30
_MARGIN_NS = 300 * SECOND
_STATUS = {
    None: "still open",
    "input_ended": "not seen to recover",
    "no_data": "not seen to recover",
    "accepted": "accepted as normal",
}


@dataclass(frozen=True)
class Incident:
    number: int
    """Its place in the report, and its mark on the time axes."""
    row: Row

    @property
    def headline(self) -> str:
        nodes = self.row["nodes"]
        place = listed(nodes, 2) if len(nodes) <= 2 else counted(len(nodes), "node")
        where = f" on {place}" if nodes else f" for {self.row['service']}" if self.row["service"] else ""
        return words.title(self.row["cause"]) + where

    @property
    def status(self) -> str:
        return _STATUS.get(self.row["resolution"], "recovered")

    @property
    def when(self) -> str:
        start_ns, end_ns = self.row["start_ns"], self.row["end_ns"]
        if self.row["resolution"] is None:
            return f"Since {words.moment(start_ns)} UTC, as of {words.moment(end_ns)}"
        return f"{words.span(start_ns, end_ns)} ({words.duration((end_ns - start_ns) / SECOND)})"

    @property
    def close_up(self) -> str:
        """A value for --range that shows it with the time around it."""
        ends = self.row["start_ns"] - _MARGIN_NS, self.row["end_ns"] + _MARGIN_NS
        return "..".join(words.moment(time_ns).replace(" ", "T") for time_ns in ends)

    def within(self, period: Period) -> tuple[int, int] | None:
        """The part of the period that it covers."""
        end_ns = period.end_ns if self.row["resolution"] is None else min(self.row["end_ns"], period.end_ns)
        start_ns = max(self.row["start_ns"], period.start_ns)
        return (start_ns, end_ns) if start_ns <= end_ns else None


@dataclass(frozen=True)
class Incidents:
    listed: list[Incident]
    """The most pressing first."""
    total: int
    unsettled: int

    def rank(self, period: Period, column: str, name: str) -> int:
        """The number of the first incident in this period that names a service, or one of its `nodes`."""
        for incident in self.listed:
            named = incident.row[column]
            if incident.within(period) and name in (named if isinstance(named, list) else [named]):
                return incident.number
        return _MOST + 1


def find_incidents(extent: Extent) -> Incidents:
    touches = "1"
    if extent.service is not None:
        served = f"(SELECT groupUniqArray(toString(node)) FROM requests WHERE {extent.served})"
        touches = f"({extent.of_service} OR hasAny(nodes, {served}) OR (service IS NULL AND empty(nodes)))"
    rows = extent.rows(
        f"""
        SELECT *, toUnixTimestamp64Nano(start) AS start_ns,
            toUnixTimestamp64Nano(coalesce(end, time)) AS end_ns,
            ifNull(resolution, '') NOT IN ('recovered', 'accepted') AS unsettled,
            match(ifNull(service, nodes[1]), {{pattern:String}}) AS simulated,
            count() OVER () AS total, sum(unsettled) OVER () AS all_unsettled
        FROM incidents
        WHERE start_ns < {extent.end_ns:d} AND (end IS NULL OR end_ns >= {extent.start_ns:d}) AND {touches}
        ORDER BY simulated, resolution IS NULL DESC, unsettled DESC, scope = 'cluster' DESC,
            affected_requests DESC, start DESC, id
        LIMIT {_MOST}
        """,
        pattern=words.SIMULATED,
    )
    listed = [Incident(number, row) for number, row in enumerate(rows, 1)]
    return Incidents(listed, rows[0]["total"], rows[0]["all_unsettled"]) if rows else Incidents([], 0, 0)
