"""The incidents that touch a report's range."""

from dataclasses import dataclass, replace
from functools import cached_property

from hoplens.explain import incident as story
from hoplens.explain.peers import Peers, Question, beside_peers
from hoplens.explain.table import Row, Table
from hoplens.prose import counted, listed
from hoplens.report import words
from hoplens.report.extent import Extent, Period
from hoplens_schemas.clock import SECOND

STEPS_OF_A_REPLICA = 50
"""One replica has few requests, and a median needs several."""
_MOST = 30
_MARGIN_NS = 180 * SECOND
_OF_REPLICAS = ("replica_down", "hung_replica", "slow_replica", "errors", "bad_deploy", "unknown")
"""Other causes are a machine's, and are named after it."""
_STATUS = {
    None: "still open",
    "input_ended": "still open",
    "no_data": "not seen to recover",
    "accepted": "accepted as normal",
}


@dataclass(frozen=True)
class Incident:
    number: int
    """Its place in the report, and its mark on the time axes."""
    row: Row
    extent: Extent
    happenings: list[str]
    peers: Peers | None = None
    """None if it names no replica."""

    @cached_property
    def period(self) -> Period | None:
        return next((period for period in self.extent.periods if self.within(period)), None)

    @cached_property
    def close_up(self) -> Period | None:
        """The part of its period that shows it with the time around it."""
        if (period := self.period) is None:
            return None
        start_ns, end_ns = self.within(period) or period.times_ns
        margin = max(_MARGIN_NS, (end_ns - start_ns) // 4)
        ends = max(start_ns - margin, period.start_ns), min(end_ns + margin, period.end_ns)
        return Period(*ends, period.simulated, STEPS_OF_A_REPLICA)

    @property
    def question(self) -> Question:
        question = story.peers_question(self.row)
        if self.close_up is None:
            return question
        return question._replace(steps_ns=self.close_up.times_ns, step_s=self.close_up.step_s)

    @cached_property
    def comparison(self) -> Table | None:
        return story.comparison(self.extent.store, self.row, self.peers)

    @cached_property
    def commands(self) -> list[tuple[str, str]]:
        return list(story.commands(self.row, ""))

    @property
    def key(self) -> str:
        return f"#{self.number}"

    @property
    def headline(self) -> str:
        row, what = self.row, words.title(self.row["cause"])
        places = [(row["nodes"], "node"), (row["replicas"], "replica")]
        for names, noun in places[::-1] if row["cause"] in _OF_REPLICAS else places:
            if names:
                place = listed(names) if len(names) <= 2 else counted(len(names), noun)
                return f"{what}: {place}" if noun in row["cause"] else f"{what} on {place}"
        whom = row["tenant"] or row["model"] or row["service"]
        return f"{what} for {whom}" if whom else what

    @property
    def status(self) -> str:
        notes = [
            _STATUS.get(
                self.row["resolution"], "ended" if self.row["cause"] == "job_started" else "recovered"
            )
        ]
        notes += ["acknowledged"] * bool(self.row["acknowledged_by"])
        return ", ".join(notes + ["silenced"] * bool(self.row["silenced_until"]))

    @property
    def tiles(self) -> list[tuple[str, str]]:
        """Its figures, as value and meaning."""
        hop = self.row["hop"]
        blamed = hop in words.HOPS and not self.row["replicas"]
        return [*([(words.HOPS[hop].label, "hop at fault")] if blamed else []), *story.figures(self.row)]

    @property
    def when(self) -> str:
        start_ns, end_ns = self.row["start_ns"], self.row["end_ns"]
        if self.row["resolution"] in (None, "input_ended"):
            return f"Since {words.moment(start_ns)} UTC, as of {words.moment(end_ns)}"
        return f"{words.span(start_ns, end_ns)} ({words.duration((end_ns - start_ns) / SECOND)})"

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


def find_incidents(extent: Extent) -> Incidents:
    touches = "1"
    if extent.service is not None:
        served = f"(SELECT groupUniqArray(toString(node)) FROM requests WHERE {extent.served})"
        touches = f"({extent.of_service} OR hasAny(nodes, {served}) OR (service IS NULL AND empty(nodes)))"
    rows = extent.rows(
        f"""
        SELECT *,
            ifNull(resolution, '') NOT IN ('recovered', 'accepted') AS unsettled,
            match(ifNull(service, nodes[1]), {{pattern:String}}) AS simulated,
            count() OVER () AS total, sum(unsettled) OVER () AS all_unsettled
        FROM {story.INCIDENTS}
        WHERE start_ns < {extent.end_ns:d} AND (end IS NULL OR end_ns >= {extent.start_ns:d}) AND {touches}
        ORDER BY simulated, resolution IS NULL DESC, unsettled DESC, scope = 'cluster' DESC,
            affected_requests DESC, start DESC, id
        LIMIT {_MOST}
        """,
        pattern=words.SIMULATED,
    )
    happened = story.happenings(extent.store, rows)
    found = [Incident(at + 1, row, extent, happened[at]) for at, row in enumerate(rows)]
    answers = iter(beside_peers(extent.store, [one.question for one in found if one.row["replicas"]]))
    found = [replace(one, peers=next(answers)) if one.row["replicas"] else one for one in found]
    return Incidents(found, rows[0]["total"], rows[0]["all_unsettled"]) if rows else Incidents([], 0, 0)
