"""A switch exporter's metrics as rows of `switch_samples`, through a name map."""

from collections import defaultdict
from collections.abc import Mapping

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.prometheus import Exporter, Scrape
from hoplens_collectors.sampling.rows import Row, Rows, total, whole
from hoplens_schemas.records.ports import SWITCH_SAMPLES
from hoplens_schemas.site.telemetry import SWITCH_LEVELS, Metric, Switch

_KNOWN = (
    # snmp_exporter's if_mib module.
    Switch(
        names={
            "rx_bytes": Metric(metric="ifHCInOctets"),
            "tx_bytes": Metric(metric="ifHCOutOctets"),
            "drops": Metric(metric="ifOutDiscards"),
        },
        port_label="ifName",
    ),
    # sonic-exporter, which types the watermark as a counter although it is a level.
    Switch(
        names={
            "peak_queue_bytes": Metric(
                metric="sonic_queue_watermark_bytes_total", labels={"type": "periodic"}
            ),
            "tx_bytes": Metric(metric="sonic_queue_bytes_total"),
            "drops": Metric(metric="sonic_queue_dropped_packets_total"),
        },
        port_label="device",
    ),
)


class SwitchPorts(Exporter):
    def __init__(self, name: str, switch: Switch) -> None:
        self._name = name
        self._switch = switch
        self.names = frozenset(metric.metric for metric in switch.names.values())
        self._counters = Counters(wrap=True)

    def rows(self, scrape: Scrape) -> Rows:
        self._counters.start_round(scrape.clock)
        rows: Rows = []
        for (name, port, queue), columns in self._gather(scrape).items():
            # Each series wraps on its own, so increases are taken before series are added up.
            readings = {(column, at): v for column, series in columns.items() for at, v in series.items()}
            change = self._counters.change((name, port, queue), readings)
            nodes = self._switch.nodes
            row: Row = {"switch": name, "port": port, "queue": queue, "interval_s": change.seconds}
            row["node"] = nodes.get(f"{name}/{port}", nodes.get(port))
            for column, series in columns.items():
                scale = self._switch.names[column].scale or 1.0
                if column in SWITCH_LEVELS:
                    row[column] = max((v * scale for v in series.values() if v is not None), default=None)
                else:
                    row[column] = whole(total(change.gained.get((column, at)) for at in series), scale)
            rows.append((SWITCH_SAMPLES, row))
        return rows

    def _gather(self, scrape: Scrape) -> dict[tuple[str, str, str], dict[str, dict[object, float | None]]]:
        switch = self._switch
        queues: dict[tuple[str, str, str], dict[str, dict[object, float | None]]] = defaultdict(dict)
        for column, metric in switch.names.items():
            for labels, value in scrape.select(metric):
                name = labels.get(switch.switch_label or "") or self._name
                place = name, labels.get(switch.port_label, ""), labels.get(switch.queue_label, "")
                queues[place].setdefault(column, {})[frozenset(labels.items())] = value
        return queues


def switch_exporters(switches: Mapping[str, Switch], endpoint: str) -> list[SwitchPorts]:
    """The maps that apply to an endpoint or file: the one of its name, or else all the site's and the known.

    A known map gives way to a map of the site that uses any of its metrics.
    """
    own = {endpoint: switches[endpoint]} if endpoint in switches else switches
    exporters = [SwitchPorts(name, switch) for name, switch in own.items()]
    taken = {name for exporter in exporters for name in exporter.names}
    known = (SwitchPorts(endpoint, switch) for switch in _KNOWN)
    return exporters + [exporter for exporter in known if not exporter.names & taken]
