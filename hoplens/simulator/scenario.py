"""What is to be simulated, and the cluster's fixed layout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Final

from hoplens.simulator.faults import Fault
from hoplens_schemas.errors import InputError

TLS_PORT: Final = 443
PLAIN_PORT: Final = 8000
MEDIA_TLS_PORT: Final = 8443
MEDIA_PLAIN_PORT: Final = 8188
STORE: Final = ("10.30.3.7", 9000)
GATEWAY_OUTSIDE: Final = "10.30.1.{}"
GATEWAY_INSIDE: Final = "10.30.2.250"
OFFICE: Final = "10.31.0.1"
PROBER: Final = "10.31.0.2"
TENANT: Final = "10.31.0.3"
PORT_GBIT: Final = 25

_MIX = {"U1": 3.0, "U2": 7.0, "U3": 1.0, "A1": 3.0, "A2": 1.0, "A3": 0.7, "A4": 1.0}


@dataclass(frozen=True)
class Scenario:
    """The same scenario gives the same files, byte for byte. A seed fixes what each client will ask, so two
    scenarios that differ in a fault or in the KV policy can be compared request by request.
    """

    seed: int = 0
    duration_s: float = 600
    start: datetime = datetime(2026, 1, 5, 9, tzinfo=UTC)
    sessions_per_minute: float = 12
    mix: Mapping[str, float] = field(default_factory=_MIX.copy)
    """Relative numbers of sessions, by workload."""
    office_share: float = 0.15
    """The share of chat sessions that come from one shared address."""
    swing: float = 0
    """How far load falls and rises around its mean, as a share of it."""
    swing_period_s: float = 86_400
    replica_weights: tuple[float, ...] = (1, 1, 1)
    """One language model node for each, chosen for a session in this proportion. One more node makes images.
    """
    misplaced: tuple[str, ...] = ()
    """Nodes whose GPU and RDMA NIC are on different NUMA nodes."""
    kv_retention_s: Mapping[str, float] = field(default_factory=dict)
    """How long the GPU keeps a conversation's KV cache after an answer, by workload. The default is 30."""
    kv_offload: bool = True
    """Whether evicted KV cache is read back from storage. If not, it is computed again."""
    gateway: bool = False
    """Whether a proxy stands between the edge and cluster taps."""
    fabric: bool = False
    """Whether to add RoCEv2 and pause frames at the cluster tap, and a switch's counters."""
    faults: tuple[Fault, ...] = ()
    telemetry_interval_s: float = 5
    snaplen: int = 320

    def __post_init__(self) -> None:
        for name, low, high in (
            ("seed", 0, 2**63),
            ("duration_s", 1, 7 * 86_400),
            ("sessions_per_minute", 0.01, 1000),
            ("swing", 0, 1),
            ("telemetry_interval_s", 0.1, 3600),
            ("snaplen", 64, 65_535),
        ):
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"{name}: expected {low} to {high}, got {value}")
        if unknown := (self.mix.keys() | self.kv_retention_s.keys()) - _MIX.keys():
            raise InputError(f"no workload is called {min(unknown)!r}; expected one of {', '.join(_MIX)}")
        if not all(0 <= value < math.inf for value in (*self.mix.values(), *self.kv_retention_s.values())):
            raise InputError("expected 0 or more for each workload's weight and KV retention")
        for fault in self.faults:
            if fault.node not in (None, *self.nodes):
                raise InputError(
                    f"fault {fault.kind}: no node {fault.node!r}; there are {', '.join(self.nodes)}"
                )
            if fault.kind == "gateway" and not self.gateway:
                raise InputError("fault gateway: the scenario has no gateway")

    @property
    def nodes(self) -> dict[str, str]:
        """The address of each node."""
        names = [*(f"sim-gpu-{n + 1}" for n in range(len(self.replica_weights))), "sim-media"]
        return {name: f"10.30.2.{n + 1}" for n, name in enumerate(names)}

    @property
    def start_ns(self) -> int:
        return round(self.start.timestamp() * 1e6) * 1000

    def load_at(self, time_s: float) -> float:
        """The load against its mean. It is lowest at midnight UTC, so stretches can follow each other."""
        return 1 - self.swing * math.cos(
            2 * math.pi * (self.start.timestamp() + time_s) / self.swing_period_s
        )
