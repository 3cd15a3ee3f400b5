"""The joins that give a request the GPUs and the engine of its own replica, of which a node runs several."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_streams.columns import NO_TIME, flags, floats, has_column, integers
from hoplens_streams.enrich.layers import Columns, Layer
from hoplens_streams.enrich.timeline import Found, Keys, Reducer, Times, pairs
from hoplens_streams.hashing import hash_text, mix

Values = NDArray[np.float64]


class _ReplicaLayer(Layer):
    """A sample counts toward its node, and toward each name that it has for a replica there."""

    memory_ns: ClassVar[int] = 0
    """For this long after a replica's samples stop, its requests get NULL rather than its neighbours'."""

    def _add_named(
        self, samples: pa.Table, rows: NDArray[np.intp], names: Keys, of: tuple[Keys, Keys, Values]
    ) -> None:
        if len(rows):
            nodes, devices, values = of[0][rows], of[1][rows], of[2][rows]
            self._timeline.add(
                mix(nodes, names), mix(devices, names), integers(samples, "time")[rows], values
            )

    def _first(self, places: list[Keys], times: Times, reported: Times) -> tuple[Found, NDArray[np.intp]]:
        """For each request, the first of these places that has had samples lately, and which one that is."""
        count, memory_ns = len(times), max(self.memory_ns, self._max_age_ns)
        found = self._timeline.at(np.concatenate(places), np.tile(times, len(places)), memory_ns)
        remembered = np.maximum(times - memory_ns, reported - self._history_ns - self._max_age_ns)
        known = found.changed.reshape(len(places), count) >= np.maximum(remembered, 0)
        known[-1] = True
        chosen = known.argmax(axis=0)
        rows = chosen * count + np.arange(count)
        return Found(found.values[rows], found.sampled[rows], found.changed[rows]), chosen


class GpuLayer(_ReplicaLayer):
    """A replica gets the GPUs that name it or that the site lists. Else its node's, if it may have all."""

    name = "gpu"
    inputs = (GPU_SAMPLES,)
    measures: ClassVar[Mapping[str, Reducer]] = {
        "gpu_utilization": "mean",
        "tensor_active": "mean",
        "gpu_throttled": "max",
        "gpus": "sum",
    }

    def relevant(self, samples: pa.Table) -> pa.Table:
        return self._serving(samples, lambda node: node.gpus, "uuid", "gpu_index")

    def origins(self, samples: pa.Table) -> NDArray[np.integer]:
        return hash_text(samples["source"])

    def measure(self, samples: pa.Table) -> Columns:
        measured = [floats(samples, name) for name in ("utilization", "tensor_active", "throttled")]
        counted = np.where(np.isnan(measured).all(axis=0), np.nan, 1)
        return dict(zip(self.measures, [*measured, counted], strict=True))

    def columns(self, measures: Columns) -> Columns:
        return {name: values for name, values in measures.items() if name != "gpus"}

    def _add(self, samples: pa.Table, nodes: Keys, devices: Keys, values: Values) -> None:
        super()._add(samples, nodes, devices, values)
        jobs = samples["jobs"].combine_chunks()
        if len(names := jobs.flatten()):
            # namespace/name, or a UID. Slurm's ids name no replica.
            pods = pc.match_substring_regex(names, "[/-]").fill_null(False).to_numpy(zero_copy_only=False)
            rows = pc.list_parent_indices(jobs).to_numpy()[pods]
            self._add_named(samples, rows, hash_text(names)[pods], (nodes, devices, values))
        gpus, replicas = self._listed
        for column in ("uuid", "gpu_index") if len(gpus) else ():
            rows, listed = pairs(mix(nodes, hash_text(samples[column])), gpus)
            self._add_named(samples, rows, replicas[listed], (nodes, devices, values))

    @cached_property
    def _listed(self) -> tuple[Keys, Keys]:
        """Each GPU that the site gives to a replica, by node and name and in order, and that replica."""
        listed = [
            (self.site.node_of(str(endpoint.network.network_address), endpoint.port or 0), gpu, name)
            for name, replica in self.site.replicas.items()
            for endpoint in replica.endpoints[:1]
            if endpoint.network
            for gpu in replica.gpus
        ]
        nodes, gpus, replicas = (hash_text(pa.array([row[at] for row in listed])) for at in range(3))
        order = np.argsort(mix(nodes, gpus))
        return mix(nodes, gpus)[order], replicas[order]

    def _find(self, requests: pa.Table, times: Times, reported: Times) -> Found:
        nodes = requests["node_key"].to_numpy()
        places = [mix(nodes, requests["replica_key"].to_numpy()), nodes]
        if not has_column(requests, "pod_uid"):
            return self._first(places, times, reported)[0]
        places.insert(1, mix(nodes, requests["pod_uid"].to_numpy()))
        found, chosen = self._first(places, times, reported)
        held = integers(requests, "pod_gpus")
        shared = _may_be_pod(requests) & (found.values[:, -1] > np.maximum(held, 1))
        return _without(found, shared & (chosen == len(places) - 1))


class EngineLayer(_ReplicaLayer):
    """A request gets the engine that names its replica, else that on its port, else all of the node's."""

    name = "engine"
    inputs = (ENGINE_SAMPLES,)
    memory_ns = 300 * SECOND
    measures: ClassVar[Mapping[str, Reducer]] = {
        "engine_running": "sum",
        "engine_waiting": "sum",
        "kv_cache_usage": "max",
    }

    def measure(self, samples: pa.Table) -> Columns:
        return {name: floats(samples, name.removeprefix("engine_")) for name in self.measures}

    def _add(self, samples: pa.Table, nodes: Keys, devices: Keys, values: Values) -> None:
        super()._add(samples, nodes, devices, values)
        ports, of = integers(samples, "port"), (nodes, devices, values)
        rows = np.flatnonzero(ports > 0)
        self._add_named(samples, rows, ports[rows].view(np.uint64), of)
        rows = np.flatnonzero(samples["replica"].is_valid().to_numpy())
        self._add_named(samples, rows, hash_text(samples["replica"])[rows], of)

    def _find(self, requests: pa.Table, times: Times, reported: Times) -> Found:
        nodes = requests["node_key"].to_numpy()
        places = [mix(nodes, requests["replica_key"].to_numpy()), mix(nodes, _ports(requests)), nodes]
        found, chosen = self._first(places, times, reported)
        if not has_column(requests, "pod_gpus"):
            return found
        # Pods have addresses of their own, so a node's engines may all be on one port.
        crowded = _may_be_pod(requests) & ~flags(requests, "pod_is_alone")
        return _without(found, crowded & (chosen > 0))


def _may_be_pod(requests: pa.Table) -> NDArray[np.bool_]:
    """A pod may serve before its row in `jobs` has come, and an unknown replica may be any pod."""
    unlisted = np.asarray(pc.match_substring(requests["replica"], "/").fill_null(True))
    may: NDArray[np.bool_] = unlisted & ~flags(requests, "pod_is_alone")
    return may | (integers(requests, "pod_gpus") >= 0)


def _ports(requests: pa.Table) -> NDArray[np.int64]:
    """The port in a replica's name. Behind a gateway, `server_port` may be the gateway's."""
    replicas = requests["replica"].combine_chunks().dictionary_encode()
    tails = [name.rpartition(":")[2] for name in replicas.dictionary.to_pylist()]
    ports = np.array([int(tail) if tail.isdecimal() and len(tail) <= 5 else 0 for tail in tails] + [0])
    named = ports[replicas.indices.fill_null(len(tails)).to_numpy()]
    return np.where(named > 0, named, integers(requests, "server_port"))


def _without(found: Found, others: NDArray[np.bool_]) -> Found:
    return found._replace(sampled=np.where(others, NO_TIME, found.sampled))
