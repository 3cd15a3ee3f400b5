"""The joins that give a request its node's RNIC, storage and host state as of its start."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.host import HOST_SAMPLES, STORAGE_SAMPLES
from hoplens_schemas.records.ports import RNIC_SAMPLES
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import Node
from hoplens_streams.columns import NO_TIME, equals, floats, integers, rows_where, with_columns
from hoplens_streams.enrich.join import Join
from hoplens_streams.enrich.timeline import Found, Keys, Reducer, Timeline, Times
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import State

Columns = Mapping[str, NDArray[np.floating]]


class Layer(Join):
    """Samples pass through to the store. A few measures of each stay, reduced over the node's devices."""

    measures: ClassVar[Mapping[str, Reducer]]
    """A checkpoint keeps them by position, so new ones go last."""

    def __init__(self, site: Site, counters: Counter[str]) -> None:
        super().__init__(site, counters)
        self._max_age_ns = round(site.telemetry.max_age_s * SECOND)
        self._history_ns = round(site.telemetry.history_s * SECOND)
        self._timeline = Timeline(list(self.measures.values()), self._max_age_ns, counters)
        self._fed: list[pa.Table] = []
        self._unsent: list[pa.Table] = []

    @abstractmethod
    def measure(self, samples: pa.Table) -> Columns:
        """Each of `measures`, for each sample."""

    def columns(self, measures: Columns) -> Columns:
        return measures

    def relevant(self, samples: pa.Table) -> pa.Table:
        return samples

    def origins(self, samples: pa.Table) -> NDArray[np.integer]:
        """Tells apart the sources that describe one device, since each knows values that the other lacks."""
        return np.zeros(len(samples), np.int64)

    def feed(self, batch: Batch) -> None:
        self._fed.append(batch.table)

    def join(self, requests: pa.Table) -> pa.Table:
        self._absorb()
        if self._timeline.is_empty:
            return requests
        starts, reported = integers(requests, "start"), integers(requests, "time")
        # A request's start is on another tap's clock than its `time`, and may even be after it.
        times = np.clip(starts, reported - self._history_ns, reported)
        found = self._find(requests, times, reported)
        known = (found.sampled != NO_TIME) & (starts >= times)
        if not known.any():
            return requests
        values = np.where(known[:, None], found.values, np.nan)
        columns = self.columns(dict(zip(self.measures, values.T, strict=True)))
        age = pa.array((times - found.sampled) // MILLISECOND * known, mask=~known)
        return with_columns(requests, **columns, **{f"{self.name}_age_ms": age})

    def advance(self, watermark_ns: int) -> list[Batch]:
        self._absorb()
        self._timeline.advance(watermark_ns, self._history_ns)
        unsent, self._unsent = self._unsent, []
        return [Batch(self.inputs[0], pa.concat_tables(unsent))] if unsent else []

    def save(self) -> State:
        self._absorb()
        return {"unsent": pa.concat_tables([self.inputs[0].empty(), *self._unsent]), **self._timeline.save()}

    def restore(self, state: State) -> None:
        self._fed = []
        self._unsent = [self.inputs[0].conform(state["unsent"])] if len(state["unsent"]) else []
        self._timeline.restore(state)

    def _find(self, requests: pa.Table, times: Times, reported: Times) -> Found:
        return self._timeline.at(requests["node_key"].to_numpy(), times)

    def _absorb(self) -> None:
        """Many small batches cost as one."""
        if not self._fed:
            return
        samples, self._fed = pa.concat_tables(self._fed).combine_chunks(), []
        if len(samples):
            self._unsent.append(samples)
        samples = self.relevant(samples)
        if len(samples):
            nodes = hash_text(samples["node"])
            names = (hash_text(samples[name]) for name in self.inputs[0].key[2:])
            measured = self.measure(samples)
            values = np.column_stack([measured[name] for name in self.measures])
            devices = mix(nodes, *names, self.origins(samples))
            self._add(samples, nodes, devices, np.where(np.abs(values) < 1e30, values, np.nan))

    def _add(self, samples: pa.Table, nodes: Keys, devices: Keys, values: NDArray[np.float64]) -> None:
        self._timeline.add(nodes, devices, integers(samples, "time"), values)

    def _serving(self, samples: pa.Table, listed: Callable[[Node], tuple[str, ...]], *names: str) -> pa.Table:
        """Where the site lists a node's devices, only those that one of these columns names."""
        allowed = [(node, device) for node, about in self.site.nodes.items() for device in listed(about)]
        if not allowed:
            return samples
        owners, devices = (hash_text(pa.array(part)) for part in zip(*allowed, strict=True))
        nodes = hash_text(samples["node"])
        keep = ~np.isin(nodes, owners)
        for name in names:
            keep |= np.isin(mix(nodes, hash_text(samples[name])), mix(owners, devices))
        return samples.filter(keep)


class RnicLayer(Layer):
    name = "rnic"
    inputs = (RNIC_SAMPLES,)
    measures: ClassVar[Mapping[str, Reducer]] = {
        "rnic_retransmits_per_s": "sum",
        "rnic_cnps_per_s": "sum",
        "rnic_pauses_per_s": "sum",
    }

    def relevant(self, samples: pa.Table) -> pa.Table:
        return self._serving(samples, lambda node: node.nics, "device")

    def origins(self, samples: pa.Table) -> NDArray[np.integer]:
        """Pause counters that came too late to merge have a row of their own, without the link layer."""
        return hash_text(samples["link_layer"])

    def measure(self, samples: pa.Table) -> Columns:
        seconds = floats(samples, "interval_s")
        seconds = np.where(seconds > 0, seconds, np.nan)
        counts = ("retransmits", "cnps_handled", "rx_pause_frames")
        return {
            name: floats(samples, count) / seconds for name, count in zip(self.measures, counts, strict=True)
        }


class StorageLayer(Layer):
    name = "storage"
    inputs = (STORAGE_SAMPLES,)
    measures: ClassVar[Mapping[str, Reducer]] = {"read_ms": "sum", "reads": "sum", "queue_depth": "max"}

    def relevant(self, samples: pa.Table) -> pa.Table:
        return rows_where(samples, ~equals(samples, "kind", "stacked"))

    def measure(self, samples: pa.Table) -> Columns:
        reads = floats(samples, "read_iops")
        read_ms = reads * floats(samples, "read_latency_ms")
        reads = np.where(np.isnan(read_ms), np.nan, reads)
        return {"read_ms": read_ms, "reads": reads, "queue_depth": floats(samples, "queue_depth")}

    def columns(self, measures: Columns) -> Columns:
        reads = np.where(measures["reads"] > 0, measures["reads"], np.nan)
        return {
            "storage_read_latency_ms": measures["read_ms"] / reads,
            "storage_queue_depth": measures["queue_depth"],
        }


class HostLayer(Layer):
    name = "host"
    inputs = (HOST_SAMPLES,)
    measures: ClassVar[Mapping[str, Reducer]] = {"cpu_busy": "mean", "cpu_pressure": "mean"}

    def origins(self, samples: pa.Table) -> NDArray[np.integer]:
        """Rows from iostat, and those that only name the top interrupt, do not count the CPUs."""
        return np.sign(integers(samples, "cpus"))

    def measure(self, samples: pa.Table) -> Columns:
        return {name: floats(samples, name) for name in self.measures}
