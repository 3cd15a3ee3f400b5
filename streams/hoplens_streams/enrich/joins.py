"""The joins of the enrich stage, in the order in which they run."""

from hoplens_streams.enrich.jobs import RunningJobs
from hoplens_streams.enrich.join import Join
from hoplens_streams.enrich.layers import EngineLayer, GpuLayer, HostLayer, RnicLayer, StorageLayer

JOINS: tuple[type[Join], ...] = (GpuLayer, RnicLayer, StorageLayer, HostLayer, EngineLayer, RunningJobs)
