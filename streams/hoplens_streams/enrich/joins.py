"""The joins of the enrich stage, in the order in which they run."""

from hoplens_streams.enrich.jobs import RunningJobs
from hoplens_streams.enrich.join import Join
from hoplens_streams.enrich.layers import HostLayer, RnicLayer, StorageLayer
from hoplens_streams.enrich.replica_layers import EngineLayer, GpuLayer

JOINS: tuple[type[Join], ...] = (RunningJobs, GpuLayer, RnicLayer, StorageLayer, HostLayer, EngineLayer)
