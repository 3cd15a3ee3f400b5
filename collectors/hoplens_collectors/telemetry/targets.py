"""From the stored samples of one scrape target, in a file or in Prometheus, back to its scrapes and rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hoplens_collectors.sampling.kernel_files import to_count
from hoplens_collectors.sampling.prometheus import Labels, Scrape, first_of
from hoplens_collectors.sampling.rows import BASELINE, Row
from hoplens_collectors.telemetry.exporters import Exporters
from hoplens_collectors.telemetry.nodes import NodeNames
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.site.telemetry import Telemetry

UNAME = "node_uname_info"
_SPREAD_NS = SECOND // 2
"""How far apart the timestamps of one scrape's samples may be."""
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")

Found = Iterator[tuple[Record, Row]]


class Origin(NamedTuple):
    """What the labels of a series say of where it was scraped."""

    instance: str
    host: str

    @classmethod
    def of(cls, labels: Labels) -> "Origin":
        host = first_of(labels, "Hostname", "hostname", "NodeAddress")
        # In a pod, an exporter that was not told its node gives the pod's name.
        if not host or host == labels.get("pod"):
            host = first_of(labels, "node", "kubernetes_node", "node_name") or host
        return cls(labels.get("instance", ""), host)

    @property
    def address(self) -> str:
        return self.instance.rpartition(":")[0] or self.instance

    def node(self, nodes: NodeNames, uname: str) -> str:
        """Of its names, the one that requests carry, if the site tells. Empty if it has none."""
        names = [
            nodes.resolve(name) for name in (self.host, uname, self.address) if name and name not in _LOOPBACK
        ]
        return next(filter(nodes.is_listed, names), names[0] if names else "")


@dataclass(frozen=True, eq=False)
class Series:
    name: str
    labels: Labels
    origin: Origin


class Target:
    """Takes samples in the order of their times."""

    def __init__(self, settings: Telemetry, node: str, origin: Origin, name: str, instance: str = "") -> None:
        """`name` is that of a switch behind it. `instance` tells it from the node's other engines."""
        port = to_count(origin.instance.rpartition(":")[2]) if ":" in origin.instance else None
        self._exporters = Exporters(settings, name, instance or origin.instance, metrics_port=port)
        self._node = node
        self.replica: str | None = None
        """Its pod, for engines whose labels name none."""
        self.time_ns = 0
        """Of its latest scrape."""
        self._timed = False
        self._samples: dict[Series, float | None] = {}
        self._seen: set[Record] = set()
        self._baselines: dict[Record, list[Row]] = defaultdict(list)

    def add(self, time_ns: int, samples: Mapping[Series, float | None], *, timed: bool = True) -> Found:
        repeated = time_ns > self.time_ns and not self._samples.keys().isdisjoint(samples)
        if repeated or time_ns - self.time_ns > _SPREAD_NS:
            yield from self.flush()
        if not self._samples:
            self.time_ns, self._timed = time_ns, timed
        self._samples.update(samples)

    def flush(self) -> Found:
        """The rows of the scrape so far."""
        scrape = Scrape(self.time_ns / SECOND if self._timed else None)
        for series, value in self._samples.items():
            scrape.add(series.name, series.labels, value)
        self._samples = {}
        rows = self._exporters.rows(scrape)
        for record, row in rows:
            row["time"] = self.time_ns
            row.setdefault("node", self._node)
            if record is ENGINE_SAMPLES:
                row["replica"] = row["replica"] or self.replica
            if record in self._seen:
                self._baselines.pop(record, None)
            if not row.get(BASELINE):
                yield record, row
            elif record not in self._seen:
                self._baselines[record].append(row)
        self._seen.update(record for record, _ in rows)

    def close(self) -> Found:
        """Counters that were read only once still show that their device is there."""
        yield from self.flush()
        yield from ((record, row) for record, rows in self._baselines.items() for row in rows)
