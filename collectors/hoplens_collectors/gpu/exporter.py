"""What the exporters of GPU makers share: a series for each GPU and field, repeated for each job on it."""

from abc import abstractmethod
from collections.abc import Mapping

from hoplens_collectors.gpu.facts import pci_address, throttling
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import to_count
from hoplens_collectors.sampling.prometheus import Exporter, Labels, Scrape, first_of, pod_of
from hoplens_collectors.sampling.rows import Row, Rows, share, total, whole
from hoplens_schemas.records.gpu import GPU_SAMPLES

Values = dict[str, float]
"""By column of `gpu_samples`. Besides: `free` and `reserved` bytes, `reasons`, and the counters below."""

_COUNTERS = {
    "pcie_replays": ["replays"],
    "nvlink_errors": ["flit_crc", "data_crc", "link_replay", "recovery"],
}
_CONVERSIONS = {
    field.name: share if field.unit == "ratio" else float if field.type.sql.startswith("Float") else whole
    for field in GPU_SAMPLES.fields
}


class GpuExporter(Exporter):
    source: str
    labels: Mapping[str, tuple[str, ...]]
    """For each column that names a GPU, and for `job`, the labels that may give it, in lower case."""

    def __init__(self) -> None:
        self._counters = Counters(wrap=False)
        self._pods_renamed = False
        self._labels: dict[int, Labels] = {}
        """Those of the last scrape, by id. The parser gives the same objects again."""
        self._identities: dict[int, tuple[Row, str]] = {}

    @abstractmethod
    def reading(self, metric: str, labels: Labels, value: float) -> tuple[str, float] | None:
        """The name among `Values` and the value in its unit, unless it is no measurement."""

    def rows(self, scrape: Scrape) -> Rows:
        return [(GPU_SAMPLES, row) for row, _ in self.gpus(scrape)]

    def gpus(self, scrape: Scrape) -> list[tuple[Row, Values]]:
        self._counters.start_round(scrape.clock)
        gpus = self._gather(scrape)
        for key, (row, values) in gpus:
            row |= {name: _CONVERSIONS[name](value) for name, value in values.items() if name in _CONVERSIONS}
            row |= _memory(values) | throttling(whole(values.get("reasons")))
            counts = {name: values[name] for names in _COUNTERS.values() for name in names if name in values}
            change = self._counters.change(key, counts)
            for column, names in _COUNTERS.items():
                row[column] = total(change.count(name) for name in names if name in counts)
            row |= {"jobs": sorted(row["jobs"]), "interval_s": change.seconds}
        return [gpu for _, gpu in gpus]

    def _gather(self, scrape: Scrape) -> list[tuple[tuple[str, str], tuple[Row, Values]]]:
        metrics = [(name, series) for name, series in scrape.metrics.items() if name in self.names]
        distinct = {id(labels): labels for _, series in metrics for labels, _ in series}
        if distinct.keys() != self._labels.keys():
            self._pods_renamed |= any("exported_pod" in labels for labels in distinct.values())
            self._labels = distinct
            self._identities = {key: self._identity(labels) for key, labels in distinct.items()}
        gpus: dict[tuple[str, str], tuple[Row, Values]] = {}
        values_of: dict[int, Values] = {}
        for key, (named, job) in self._identities.items():
            if (gpu := (named["uuid"], named["mig_instance"])) not in gpus:
                gpus[gpu] = named | {"jobs": set()}, {}
            row, values_of[key] = gpus[gpu]
            if job:
                row["jobs"].add(job)
        for metric, series in metrics:
            for labels, value in series:
                if value is not None and (reading := self.reading(metric, labels, value)):
                    values = values_of[id(labels)]
                    values[reading[0]] = max(reading[1], values.get(reading[0], 0.0))
        return sorted(gpus.items())

    def _identity(self, given: Labels) -> tuple[Row, str]:
        labels = {name.lower(): value for name, value in given.items()}
        texts = {column: first_of(labels, *names) for column, names in self.labels.items()}
        row: Row = {
            "uuid": texts["uuid"] or f"gpu{texts['gpu_index']}",
            "mig_instance": self.instance(texts["mig_instance"]),
            "mig_profile": texts["mig_profile"] or None,
            "gpu_index": to_count(texts["gpu_index"]),
            "model": texts["model"] or None,
            "pci_address": pci_address(texts["pci_address"]),
            "source": self.source,
        }
        return row, ("" if self._names_own_pod(labels) else pod_of(labels)) or texts["job"]

    def instance(self, label: str) -> str:
        return label

    def _names_own_pod(self, labels: Labels) -> bool:
        """Prometheus adds the exporter's pod, and by default renames the workload's to `exported_pod`."""
        if labels.get("exported_pod") or not (pod := labels.get("pod")):
            return False
        return self._pods_renamed or pod == labels.get("hostname") or "-exporter" in pod


def _memory(values: Values) -> Row:
    used, free, size = map(values.get, ("memory_used_bytes", "free", "memory_total_bytes"))
    if size is None:
        return {"memory_total_bytes": whole(total((used, free, values.get("reserved"))))}
    if used is None and free is not None:
        return {"memory_used_bytes": whole(size - free - values.get("reserved", 0))}
    return {}
