"""A probe's result, how it compares with its twins, and its rows."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass

from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.probes import PROBE_FINDINGS, PROBES

FAULTS = ("slow", "lossy", "failed")


@dataclass
class Result:
    """A row of `probes`, without when and where it was taken."""

    test: str
    target: str
    source: str = ""
    verdict: str = "ok"
    detail: str = ""
    sent: int | None = None
    lost: int | None = None
    connect_ms: float | None = None
    latency_ms: float | None = None
    own_delay_ms: float | None = None
    target_delay_ms: float | None = None
    bytes_per_s: float | None = None
    rated_bytes_per_s: float | None = None

    def blame(self, verdict: str, detail: str) -> None:
        """The first fault that is found stands."""
        if self.verdict == "ok":
            self.verdict, self.detail = verdict, detail

    @property
    def path(self) -> str:
        return f"{self.source} to {self.target}" if self.source else self.target


def twins_median(
    own: Result, twins: Iterable[Result], value: Callable[[Result], float | None]
) -> float | None:
    others = [found for twin in twins if twin is not own and (found := value(twin)) is not None]
    return statistics.median(others) if others else None


def report(
    kind: str, node: str, time_ns: int, results: Sequence[Result], findings: Iterable[tuple[str, str]]
) -> Report:
    """`findings` are each a subject and a sentence."""
    stamp = {"time": time_ns, "kind": kind}
    found = [stamp | {"subject": subject, "text": text} for subject, text in findings]
    rows = {PROBES: [stamp | {"node": node} | asdict(result) for result in results], PROBE_FINDINGS: found}
    return Report([Batch(record, record.from_rows(own)) for record, own in rows.items() if own], time_ns)
