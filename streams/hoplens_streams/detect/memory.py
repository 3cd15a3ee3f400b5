"""What the judge keeps from one step to the next, besides baselines."""

from dataclasses import dataclass, field
from typing import Final

from hoplens_streams.detect.demand import Demand
from hoplens_streams.detect.loss import Flow
from hoplens_streams.detect.watch import Watch

MAX_WATCHES: Final = 50_000
MAX_CLIENT_RTTS: Final = 50_000
MAX_SERVICES: Final = 256
MAX_DEVICES: Final = 256
"""Of one node: its services, its GPUs and its RNICs."""


@dataclass(slots=True)
class Node:
    seen: int = 0
    served: int = 0
    """The latest step with an answered request."""
    services: dict[str, int] = field(default_factory=dict)
    job: tuple[int, str] = (0, "")
    """The start and name of its newest job."""
    numa: dict[str, list[int]] = field(default_factory=dict)
    """The NUMA node of each `gpu` and of each `rnic`."""
    rnics: list[str] = field(default_factory=list)
    """Their names, in the same order."""
    demand: Demand = field(default_factory=Demand)


@dataclass(slots=True)
class Beat:
    missed: int = 0
    usual: int = 1
    """The longest recent gap, in steps."""
    beats: int = 0
    last_ns: int = 0


@dataclass
class Memory:
    watches: dict[str, Watch] = field(default_factory=dict)
    """Only of the series that are in a run. Most never need one."""
    nodes: dict[str, Node] = field(default_factory=dict)
    beats: dict[str, Beat] = field(default_factory=dict)
    flows: dict[str, Flow] = field(default_factory=dict)
    clients: dict[str, tuple[int, float]] = field(default_factory=dict)
    """When each was first seen, and its usual round trip."""
    tidied: int = 0
