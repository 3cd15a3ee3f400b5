"""Each model's health in each period, which the first screen and several sections start from."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from hoplens.explain.table import Row
from hoplens.prose import model_name, share
from hoplens.report import words
from hoplens.report.extent import Extent, Period
from hoplens.report.incidents import Incident, Incidents
from hoplens_sql.terms import ANSWERED

MOST_LISTED = 24
MOST_DRAWN = 8
_MOST_READ = 10_000
_COLUMNS = (
    "*, toUnixTimestamp64Nano(first_request) AS first_ns, toUnixTimestamp64Nano(last_request) AS last_ns"
)
TONES = {
    "not served": "bad",
    "degraded": "bad",
    "some fail": "warn",
    "objective missed": "warn",
    "cannot tell": "unknown",
    "served": "good",
}
"""The verdicts of the query `model_health`, the worst first."""


@dataclass(frozen=True)
class Model:
    """A model, or a service whose model is unknown."""

    extent: Extent
    whole: Period
    health: Row
    """Its row of `model_health`."""
    whole_services: list[str]
    """The services that have no other model, so that all their requests count for it."""

    @property
    def name(self) -> str:
        return model_name(self.health)

    @property
    def key(self) -> str:
        return f"{self.whole.start_ns} {self.name}"

    @property
    def services(self) -> list[str]:
        return list(self.health["services"])

    @property
    def tone(self) -> str:
        return TONES[self.health["verdict"]]

    @property
    def simulated(self) -> bool:
        return words.is_simulated(*self.services)

    @property
    def streams(self) -> bool:
        """Whether it is judged by its streams. A whole answer's wait includes its generation."""
        return bool(self.health["streams"] and self.health["streams"] >= self.health["answered"] / 10)

    @property
    def estimated(self) -> bool:
        return (self.health["share_of_waits_inferred"] or 0) > 0.5

    @property
    def measure(self) -> str:
        return "time to first token" if self.streams else "wait for an answer"

    @property
    def noun(self) -> str:
        return "stream" if self.streams else "request"

    @property
    def names(self) -> Row:
        """The parameters of `own` and `timed`."""
        return {"model": self.health["model"] or "", "services": self.services, "whole": self.whole_services}

    @property
    def own(self) -> str:
        """The condition for its requests, or its attempts."""
        return (
            f"{self.whole.holds('start')} AND kind != 'probe' AND service IN {{services:Array(String)}} "
            "AND (ifNull(model, '') = {model:String} OR service IN {whole:Array(String)})"
        )

    @property
    def timed(self) -> str:
        """The condition for the requests whose times it is judged by."""
        return f"{self.own} AND {ANSWERED}" + " AND kind = 'stream'" * self.streams

    @property
    def period(self) -> Period:
        """A model that was seen for only a small part of a period gets a shorter axis."""
        own = replace(self.whole, start_ns=self.health["first_ns"], end_ns=self.health["last_ns"] + 1)
        return (
            own if own.end_ns - own.start_ns < (self.whole.end_ns - self.whole.start_ns) / 10 else self.whole
        )

    @property
    def outcomes(self) -> str:
        """Such as "2% failed, 30 unknown"."""
        failed, unknown, total = (self.health[name] for name in ("failed", "unknown", "requests"))
        if unknown == total:
            return "outcomes unknown"
        mark = "≈ " * (self.health["share_of_outcomes_inferred"] > 0.5)
        return f"{mark}{share(failed / (total - unknown))} failed" + f", {unknown:,} unknown" * bool(unknown)

    def wait(self, percentile: int) -> str:
        return words.ms(self.health[f"{'ttft' if self.streams else 'wait'}_p{percentile}_ms"], self.estimated)

    def suffers(self, incident: Incident) -> bool:
        row = incident.row
        if not incident.within(self.whole):
            return False
        if row["model"] and self.health["model"]:
            return bool(row["model"] == self.health["model"])
        return row["service"] in self.services or str(row["id"]) in self.health["incidents"]


def find_models(extent: Extent, incidents: Incidents) -> list[Model]:
    """Real ones before simulated ones, and of those the worst first."""
    found: list[Model] = []
    for period in extent.periods:
        rows = extent.answer("model_health", period, _COLUMNS, _MOST_READ)
        models = Counter(service for row in rows for service in row["services"])
        found += [Model(extent, period, row, [s for s in row["services"] if models[s] == 1]) for row in rows]

    def rank(model: Model) -> tuple[float, ...]:
        first = next((one.number for one in incidents.listed if model.suffers(one)), math.inf)
        return model.simulated, [*TONES].index(model.health["verdict"]), first, -model.health["requests"]

    return sorted(found, key=rank)
