"""Who suffered from an incident, and how long they waited. These figures have no other source."""

from dataclasses import dataclass, field
from math import exp, log
from typing import Final

import numpy as np
import pyarrow as pa

from hoplens_streams.columns import flags, floats, integers
from hoplens_streams.detect.signals import Mask

MAX_CLIENTS: Final = 1000
MAX_NAMES: Final = 16
"""Services, models and tenants that one incident tells apart."""

_BINS_PER_E = 200


@dataclass(slots=True)
class Waits:
    """Of one service's streams, or of its whole answers: requests by the logarithm of their waits."""

    observed: dict[int, float] = field(default_factory=dict)
    usual: dict[int, float] = field(default_factory=dict)
    requests: float = 0
    inferred: float = 0
    excess_ms: float = 0

    def add(self, wait_ms: float, usual_ms: float, weight: float, inferred: bool) -> None:
        for bins, ms in ((self.observed, wait_ms), (self.usual, usual_ms)):
            own = round(_BINS_PER_E * log(min(max(ms, 0.01), 1e9)))
            bins[own] = bins.get(own, 0) + weight
        self.requests, self.inferred = self.requests + weight, self.inferred + weight * inferred
        self.excess_ms += weight * (wait_ms - usual_ms)

    def medians(self) -> tuple[float, float]:
        return _median(self.observed), _median(self.usual)


@dataclass(slots=True)
class Impact:
    counted: tuple[int, int] = (0, 0)
    """Requests that were reported up to this time, and began up to this one, have been counted."""
    requests: float = 0
    inferred: float = 0
    clients: dict[str, float] = field(default_factory=dict)
    """Those beyond the limit are counted under an empty name."""
    names: dict[str, dict[str, float]] = field(default_factory=dict)
    """For service, model and tenant: the affected requests of each."""
    streams: dict[str, Waits] = field(default_factory=dict)
    wholes: dict[str, Waits] = field(default_factory=dict)

    def add(self, table: pa.Table, here: Mask, slow: Mask, span: tuple[int, int], now_ns: int) -> None:
        """Count the judged requests of the incident's place that began in its span, each once."""
        times, starts = integers(table, "time"), integers(table, "start")
        here = here & (starts >= span[0]) & (starts <= span[1]) & (times < now_ns)
        rows = np.flatnonzero(here & ((times >= self.counted[0]) | (starts > self.counted[1])))
        self.counted = now_ns, span[1]
        if not len(rows):
            return
        hit, own = (slow | flags(table, "failed"))[rows].tolist(), table.take(rows)
        texts = [own[name].to_pylist() for name in ("client_id", "service", "model", "tenant")]
        numbers = [floats(own, name).tolist() for name in ("wait_ms", "usual_ms", "weight")]
        marks = [
            flags(own, name).tolist() for name in ("stream", "failed", "wait_inferred", "outcome_inferred")
        ]
        for affected, client, *names, wait, usual, weight, stream, failed, rough, guessed in zip(
            hit, *texts, *numbers, *marks, strict=True
        ):
            waits = self.streams if stream else self.wholes
            if wait >= 0 and usual >= 0 and (names[0] in waits or len(waits) < MAX_NAMES):
                waits.setdefault(names[0], Waits()).add(wait, usual, weight, rough)
            if affected:
                self.requests += weight
                self.inferred += weight * (guessed if failed else rough)
                _count(self.clients, client, weight, MAX_CLIENTS)
                for kind, name in zip(("service", "model", "tenant"), names, strict=True):
                    _count(self.names.setdefault(kind, {}), name or "", weight, MAX_NAMES)

    def worst(self) -> tuple[str, Waits] | None:
        """The service whose requests lost the most time."""
        return max(
            sorted((self.streams or self.wholes).items()), key=lambda own: own[1].excess_ms, default=None
        )

    def most(self, kind: str) -> str | None:
        counts = self.names.get(kind, {})
        return max(sorted(counts.keys() - {""}), key=counts.__getitem__, default=None)

    def only(self, kind: str) -> str | None:
        """The one model or tenant that nearly all affected requests belong to."""
        name = self.most(kind)
        return name if name and self.names[kind][name] >= max(0.95 * self.requests, 3) else None


def _count(counts: dict[str, float], name: str, weight: float, most: int) -> None:
    name = name if name in counts or len(counts) < most else ""
    counts[name] = counts.get(name, 0) + weight


def _median(bins: dict[int, float]) -> float:
    half, total, middle = sum(bins.values()) / 2, 0.0, []
    for own in sorted(bins):
        total += bins[own]
        if total >= half - 1e-9:
            middle.append(exp(own / _BINS_PER_E))
            if total > half + 1e-9:
                break
    return sum(middle) / len(middle)
