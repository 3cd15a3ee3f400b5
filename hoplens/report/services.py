"""Each service's totals in each period, which the verdict and several sections start from."""

from dataclasses import dataclass, replace

from hoplens.report import words
from hoplens.report.extent import Extent, Period
from hoplens.report.incidents import Incidents
from hoplens.report.model import Row, Table
from hoplens_sql.terms import FAILED

MOST_SERVICES = 8


@dataclass(frozen=True)
class Service:
    name: str
    period: Period
    totals: Row

    @property
    def simulated(self) -> bool:
        return words.is_simulated(self.name)

    @property
    def streams(self) -> bool:
        """Whether it is judged by its streams. A whole answer's wait includes its generation."""
        return bool(self.totals["streams"] and self.totals["streams"] >= self.totals["answered"] / 10)

    @property
    def estimated(self) -> bool:
        return bool(self.totals["estimated_share"] > 0.5)

    @property
    def measure(self) -> str:
        return "time to first token" if self.streams else "wait for an answer"

    @property
    def noun(self) -> str:
        return "stream" if self.streams else "request"

    @property
    def timed(self) -> str:
        """The condition for the requests that it is judged by. It refers to the parameter `name`."""
        known = f"{'ttft_ms' if self.streams else 'wait_ms'} IS NOT NULL AND kind != 'probe'"
        return f"{self.period.holds('start')} AND service = {{name:String}} AND {known}"

    @property
    def unknown_hops(self) -> list[str]:
        """A gateway takes the switch's place, and most sites have none."""
        absent = "switch" if self.totals["gateway_known"] else "gateway"
        return [hop for hop in words.HOPS if hop != absent and not self.totals[f"{hop}_known"]]

    @property
    def blind_spots(self) -> str:
        names = " and ".join(words.HOPS[hop].label.lower() for hop in self.unknown_hops)
        return f" The {names} time is unknown, and counts in the other hops." if names else ""

    @property
    def failed(self) -> str:
        """Under TLS an error looks like any other answer, so only broken answers count."""
        known = self.totals["failed_share"]
        if self.totals["with_status"] >= self.totals["answered"] or known is None:
            return words.share(known)
        return f"≥\N{NO-BREAK SPACE}{words.share(known)}" if known else "none seen"

    def wait(self, percentile: int) -> str:
        prefix = "ttft" if self.streams else "wait"
        return words.ms(self.totals[f"{prefix}_p{percentile}"], self.estimated)


def find_services(extent: Extent, incidents: Incidents) -> tuple[list[Service], int]:
    """Those with incidents, then the busiest; and how many were left out."""
    named = [incident.row["service"] for incident in incidents.listed if incident.row["service"]]
    quantiles = ", ".join(
        f"quantileExactInclusive({p / 100})({name}_ms) AS {name}_p{p}"
        for name in ("ttft", "wait")
        for p in (50, 95)
    )
    known = ", ".join(f"count({hop}_ms) AS {hop}_known" for hop in words.HOPS)
    found, total = [], 0
    for period in extent.periods:
        rows = extent.rows(
            f"""
            SELECT service, count() AS requests, count(ttft_ms) AS streams, count(wait_ms) AS answered,
                uniqExact(node) AS nodes, count(gpu_utilization + ttft_ms) AS with_gpu, {quantiles},
                avg({FAILED}) AS failed_share, count(status) + count(grpc_status) AS with_status,
                countIf(has(estimated, 'wait_ms')) / greatest(answered, 1) AS estimated_share,
                toUnixTimestamp64Nano(min(start)) AS first_ns, toUnixTimestamp64Nano(max(start)) AS last_ns,
                {known}, count() OVER () AS total
            FROM requests WHERE {extent.served} AND {period.holds("start")} GROUP BY service
            ORDER BY nullIf(indexOf({{named:Array(String)}}, service), 0), requests DESC, service
            LIMIT {MOST_SERVICES}
            """,
            named=named,
        )
        total += rows[0]["total"] if rows else 0
        found += [Service(row["service"], _fitted(period, row), row) for row in rows]
    found.sort(
        key=lambda s: (s.simulated, incidents.rank(s.period, "service", s.name), -s.totals["requests"])
    )
    return found[:MOST_SERVICES], max(total - MOST_SERVICES, 0)


def _fitted(period: Period, totals: Row) -> Period:
    """A service that was seen for only a small part of a period gets a shorter axis."""
    own = replace(period, start_ns=totals["first_ns"], end_ns=totals["last_ns"] + 1)
    return own if own.end_ns - own.start_ns < (period.end_ns - period.start_ns) / 10 else period


def service_table(services: list[Service]) -> Table:
    names = words.told_apart([one.name for one in services], [one.period.start_ns for one in services])
    rows = [
        (
            name + " (simulated)" * service.simulated,
            f"{service.totals['requests']:,}",
            "first token" if service.streams else "answer",
            service.wait(50),
            service.wait(95),
            service.failed,
        )
        for name, service in zip(names, services, strict=True)
    ]
    return Table("Services", ("Service", "Requests", "Wait for", "Median", "p95", "Failed"), [*rows])
