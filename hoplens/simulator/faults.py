"""What can go wrong. A kind of fault is one entry in FAULT_KINDS: how it changes a node's conditions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hoplens_schemas.errors import InputError


@dataclass(frozen=True)
class Conditions:
    """The state of one node and of the way to it. The defaults are healthy. Delays are each way."""

    client_delay_s: float = 0
    switch_delay_s: float = 0
    switch_loss: float = 0
    burst_senders: int = 0
    burst_bytes: float = 0
    gateway_delay_s: float = 0
    storage_delay_s: float = 0
    kv_capacity: float = 1
    batch_slots: float = 1
    gpu_speed: float = 1
    gpu_stolen: float = 0
    throttled: bool = False
    xid: int = 0
    hung: bool = False
    tenant_requests_per_s: float = 0
    job: str = ""
    fabric_delay_s: float = 0
    cnps_per_s: float = 0
    pause_share: float = 0
    link_errors_per_s: float = 0
    link_down: bool = False
    access_errors_per_s: float = 0
    pcie_width: int = 16
    cpu_starvation: float = 0
    far_rnic: bool = False
    tap_loss: float = 0
    silent: bool = False


class Kind(NamedTuple):
    hop: str | None
    """Where it shows. None is a fault of the monitoring, not of the cluster."""
    effect: Callable[[float], dict[str, Any]]
    """The conditions that it sets, given its strength."""


def _bursts(senders: int, strength: float) -> dict[str, Any]:
    loss = min(0.002 * strength, 0.2)
    return {"burst_senders": senders, "burst_bytes": 2e6 * strength / senders, "switch_loss": loss}


FAULT_KINDS: dict[str, Kind] = {
    "client_network": Kind("client_network", lambda s: {"client_delay_s": 0.04 * s}),
    "switch_delay": Kind("switch", lambda s: {"switch_delay_s": 0.04 * s}),
    "switch_loss": Kind("switch", lambda s: {"switch_loss": min(0.03 * s, 0.3)}),
    "microburst": Kind("switch", lambda s: _bursts(1, s)),
    "incast": Kind("switch", lambda s: _bursts(8, s)),
    "gateway": Kind("gateway", lambda s: {"gateway_delay_s": 0.1 * s}),
    "slow_storage": Kind("storage", lambda s: {"storage_delay_s": 0.3 * s}),
    "kv_thrash": Kind("cluster", lambda s: {"kv_capacity": 0.002 / s}),
    "engine_queueing": Kind("cluster", lambda s: {"batch_slots": 0.05 / s}),
    "gpu_saturation": Kind("cluster", lambda s: {"gpu_stolen": s / (s + 0.3)}),
    "gpu_throttling": Kind("cluster", lambda s: {"gpu_speed": 1 / (1 + 1.5 * s), "throttled": True}),
    "xid": Kind("cluster", lambda s: {"xid": 79}),
    "hung_replica": Kind("cluster", lambda s: {"hung": True}),
    "rnic_congestion": Kind("cluster", lambda s: {"fabric_delay_s": 0.15 * s, "cnps_per_s": 5000 * s}),
    "pfc_storm": Kind("cluster", lambda s: {"fabric_delay_s": 0.3 * s, "pause_share": s / (s + 1)}),
    "link_errors": Kind("cluster", lambda s: {"fabric_delay_s": 0.1 * s, "link_errors_per_s": 20 * s}),
    "link_down": Kind("cluster", lambda s: {"fabric_delay_s": 0.4 * s, "link_down": True}),
    "rdma_access_errors": Kind("cluster", lambda s: {"access_errors_per_s": 5 * s}),
    "pcie_degraded": Kind("cluster", lambda s: {"pcie_width": 4 if s <= 1 else 1}),
    "cpu_starvation": Kind("cluster", lambda s: {"cpu_starvation": s / (s + 0.5)}),
    "job_started": Kind("cluster", lambda s: {"job": "finetune", "gpu_stolen": s / (s + 0.5)}),
    "noisy_tenant": Kind("cluster", lambda s: {"tenant_requests_per_s": 2 * s}),
    "lossy_tap": Kind(None, lambda s: {"tap_loss": min(0.05 * s, 0.9)}),
    "dead_collector": Kind(None, lambda s: {"silent": True}),
    "numa_crossing": Kind("cluster", lambda s: {"fabric_delay_s": 0.2 * s, "far_rnic": True}),
}


@dataclass(frozen=True)
class Fault:
    """Strength 1 is plain to see; 0.2 is slight. With no node it strikes them all."""

    kind: str
    start_s: float
    duration_s: float
    strength: float = 1.0
    node: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in FAULT_KINDS:
            raise InputError(f"no fault is called {self.kind!r}; expected one of {', '.join(FAULT_KINDS)}")
        if not (0 <= self.start_s < math.inf and 0 < self.duration_s < math.inf):
            raise InputError(f"fault {self.kind}: expected a start of 0 or more and a duration above 0")
        if not 0.01 <= self.strength <= 20:
            raise InputError(f"fault {self.kind}: expected a strength from 0.01 to 20, got {self.strength:g}")

    @classmethod
    def parse(cls, text: str) -> "Fault":
        """From KIND:START_S:DURATION_S[:STRENGTH[:NODE]]."""
        kind, *parts = text.split(":")
        try:
            start_s, duration_s, *strength = map(float, parts[:3])
            (node,) = parts[3:] or [""]
        except ValueError:
            raise InputError(f"expected KIND:START_S:DURATION_S[:STRENGTH[:NODE]], got {text!r}") from None
        return cls(kind, start_s, duration_s, strength[0] if strength else 1.0, node or None)

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    @property
    def conditions(self) -> Conditions:
        return Conditions(**FAULT_KINDS[self.kind].effect(self.strength))


HEALTHY = Conditions()


def conditions_at(faults: Sequence[Fault], node: str, time_s: float) -> Conditions:
    result = HEALTHY
    for fault in faults:
        if fault.start_s <= time_s < fault.end_s and fault.node in (None, node):
            result = replace(result, **FAULT_KINDS[fault.kind].effect(fault.strength))
    return result
