"""Everything that is watched, and what it means when it is not as usual."""

from dataclasses import dataclass
from typing import Final, Literal

from hoplens_schemas.clock import SECOND

TICK_NS: Final = 5 * SECOND
"""Rows are judged in steps of this much event time."""
MINUTE: Final = 60 * SECOND // TICK_NS
HOUR: Final = 60 * MINUTE
"""In steps."""
MAX_SAMPLES: Final = 32
"""Of one series of requests in one step. They are chosen by hash, and each then stands for several."""
MAX_RESENDERS: Final = 1024
"""Connections with a retransmission that are looked at, for each node, tap and step."""

Mode = Literal["latency", "flag", "level", "event", "beat", "fact", "objective"]
Power = Literal["opens", "confirms", "explains", "informs"]


@dataclass(frozen=True)
class Signal:
    """How a signal is judged depends on its mode.

    latency: each request or operation against its baseline. flag: each request is good or bad.
    level: a step's highest value against its baseline. event: a sum over a window, with no baseline.
    beat: a source that should keep reporting. fact and objective: kept, and judged elsewhere.

    One that `opens` is enough for an incident. One that `confirms` opens it together with a latency that is
    only suspect. One that `explains` gives a cause to an incident that something else has opened.
    """

    name: str
    mode: Mode
    hop: str | None = None
    cause: str = "unknown"
    text: str = ""
    """The evidence in words, with {now}, {usual}, {subject} and {note}."""
    unit: str = ""
    power: Power = "opens"
    rise: float = 0
    """The least rise that counts. For a latency it is a share of the usual, for a ratio a share of the way
    from the usual to 1, and else an amount."""
    spread: float = 5
    """And the least in standard deviations, as estimated from the jitter."""
    needs: int = 3
    """The score at which it fires; for an event, the steps in which it must have been seen."""
    gain: int = 1
    """The most that one step adds to the score."""
    window_s: int = 60
    share: float = 0
    """The least share of all packets that an event must be."""

    @property
    def samples(self) -> int:
        """The most that are kept of one step. A single one is the highest."""
        if self.name == "repeats":
            return MAX_RESENDERS
        return MAX_SAMPLES if self.mode in ("latency", "flag", "objective") else 1

    @property
    def learned(self) -> str:
        """The name of what its baselines hold. Each client has its own usual round trip."""
        return "client_rtt_scatter" if self.name == "client_rtt" else self.name

    @property
    def pooled(self) -> bool:
        """Whether it also has a baseline of all nodes together."""
        return self.mode == "latency" and self.hop != "cluster"


def _latency(name: str, hop: str, cause: str, text: str) -> Signal:
    return Signal(
        name, "latency", hop, cause, text + " {now}, usually {usual}", "ms", rise=0.5, needs=5, gain=3
    )


def _served(name: str, text: str, rise: float, needs: int, power: Power = "opens") -> Signal:
    """Queues come and go in a healthy engine, so these must last longer."""
    text += " {now}, usually {usual}"
    return Signal(name, "latency", "cluster", "unknown", text, "ms", power, rise, 2, needs, gain=2)


def _level(
    name: str,
    cause: str,
    text: str,
    unit: str,
    rise: float,
    power: Power = "opens",
    hop: str = "cluster",
    needs: int = 3,
    gain: int = 1,
) -> Signal:
    return Signal(
        name, "level", hop, cause, text + " {now}, usually {usual}", unit, power, rise, needs=needs, gain=gain
    )


def _state(name: str, cause: str, text: str, power: Power = "opens") -> Signal:
    return Signal(name, "level", "cluster", cause, text + ", which is not usual", "ratio", power, rise=0.5)


def _event(name: str, hop: str | None, cause: str, text: str, least: float = 1, needs: int = 1) -> Signal:
    return Signal(name, "event", hop, cause, text, rise=least, needs=needs)


IN_ORDER: Final = (
    Signal("wait", "latency", unit="ms", power="informs"),
    _latency("client_rtt", "client_network", "client_network", "the round trip to clients takes"),
    _latency("switch_time", "switch", "switch_delay", "the way between the edge and cluster taps takes"),
    _latency("gateway_time", "gateway", "gateway", "the gateway takes"),
    _latency("storage_read", "storage", "slow_storage", "storage reads from {subject} take"),
    _latency("storage_wait", "storage", "slow_storage", "requests wait for storage for"),
    _latency("storage_write", "storage", "slow_storage", "storage writes to {subject} take"),
    _served("first_content", "first content inside the node takes", 0.6, 8),
    _served("whole_answer", "whole answers inside the node take", 0.6, 12),
    _served("chunk_gap", "the gap between chunks is", 0.25, 10, "explains"),
    Signal(
        "unanswered", "flag", "cluster", "hung_replica", "{now} of requests get no answer", "ratio", gain=2
    ),
    Signal("failed", "flag", "cluster", "unknown", "{now} of requests fail", "ratio", needs=6, gain=3),
    Signal(
        "resent",
        "flag",
        "switch",
        "unknown",
        "{now} of requests meet loss or a burst",
        "ratio",
        "explains",
        needs=1,
        gain=3,
    ),
    # A connection is reported once a minute, so its window is longer than that.
    Signal(
        "loss",
        "event",
        "switch",
        "switch_loss",
        "{now} segments were lost between the edge and cluster taps",
        rise=3,
        needs=1,
        window_s=75,
        share=0.0005,
    ),
    _event(
        "colliding_senders", "switch", "incast", "{now} senders each lost many segments toward one node", 3
    ),
    _event(
        "incast_overflow", "switch", "incast", "bursts of many senders overflowed a queue: {now} resent", 3
    ),
    _event("burst_overflow", "switch", "microburst", "bursts overflowed a queue: {now} segments resent", 3),
    Signal(
        "burst_queue",
        "level",
        "switch",
        "microburst",
        "bursts queue {now} at the port, usually {usual}",
        "bytes",
        rise=32_000,
    ),
    Signal(
        "incast_bursts",
        "event",
        "switch",
        "incast",
        "{now} bursts came from many senders",
        "",
        "explains",
        2,
        needs=1,
    ),
    _level("switch_drops", "switch_loss", "{subject} drops", "/s", 10, hop="switch"),
    _level("disk_read", "slow_storage", "reads of {subject} take", "ms", 1, "confirms", "storage"),
    _event("xid", "cluster", "xid", "{note}"),
    _state("gpu_slowdown", "gpu_throttling", "heat or a hardware slowdown holds a GPU's clocks down"),
    _state("gpu_throttled", "gpu_throttling", "a GPU is throttled", "confirms"),
    _level("gpu_utilization", "gpu_saturation", "GPU utilization is", "ratio", 0.7, "confirms", needs=4),
    _level("tensor_active", "gpu_saturation", "tensor activity is", "ratio", 0.15, "explains"),
    _level("lanes_lost", "pcie_bottleneck", "the share of PCIe lanes lost is", "ratio", 0.4),
    _level("pcie_errors", "pcie_bottleneck", "PCIe errors and replays are", "/s", 10, "confirms"),
    _level(
        "numa_crossing",
        "numa_bottleneck",
        "the share of RDMA traffic that crosses between NUMA nodes is",
        "ratio",
        0.4,
        "confirms",
    ),
    _level("preemptions", "kv_thrash", "the engine preempts requests at", "/s", 0.05),
    _level("kv_cache", "kv_thrash", "the KV cache's use is", "ratio", 0.5, "confirms"),
    _level("queue_time", "engine_queueing", "requests queue in the engine for", "ms", 50, "explains"),
    _level(
        "queue_share",
        "engine_queueing",
        "the share of a request's time in the queue is",
        "ratio",
        0.45,
        "confirms",
        gain=2,
    ),
    _level("waiting", "engine_queueing", "the engine's queue holds", "", 0.9, "explains"),
    _level("top_client", "noisy_tenant", "client {note} sends", "bytes/s", 1000, "confirms", needs=11),
    _level(
        "cpu_pressure", "cpu_starvation", "the share of time in which tasks wait for a CPU is", "ratio", 0.2
    ),
    _level("cpu_steal", "cpu_starvation", "the hypervisor's share of the CPUs is", "ratio", 0.1, "confirms"),
    _level("cpu_busy", "cpu_starvation", "CPU use is", "ratio", 0.5, "confirms"),
    _level("cnps", "rnic_congestion", "congestion notifications slow an RNIC at", "/s", 500),
    _level("wire_cnps", "rnic_congestion", "congestion notifications on the wire are", "/s", 500),
    _level("paused", "pfc_storm", "the share of time in which an RNIC is paused is", "ratio", 0.05),
    _level("pause_frames", "pfc_storm", "an RNIC receives pause frames at", "/s", 1000),
    _event("wire_pauses", "cluster", "pfc_storm", "{subject} sent {now} pause frames", 60_000, 3),
    _level("link_errors", "link_errors", "an RNIC's link has errors at", "/s", 1),
    _level("rdma_retransmits", "rnic_congestion", "RDMA retransmissions are", "/s", 10, "confirms"),
    _state("port_down", "link_down", "{subject} is down"),
    _event("link_downs", "cluster", "link_down", "the link of {subject} went down; count: {now}"),
    _event("access_errors", "cluster", "rdma_security", "{now} RDMA remote access errors", 3),
    _event("refused_accesses", "cluster", "rdma_security", "{now} RDMA accesses from {note} were refused", 3),
    _event(
        "foreign_packets", "cluster", "rdma_security", "{now} packets from {note} to another's queue pair", 3
    ),
    Signal(
        "tap_loss",
        "event",
        None,
        "lossy_tap",
        "tap {subject} lost {now} frames",
        rise=10,
        window_s=30,
        share=0.001,
    ),
    Signal("samples", "beat", None, "dead_collector", "no {subject} samples for {now}, usually {usual}", "s"),
    Signal(
        "frames", "beat", None, "dead_collector", "tap {subject} is silent for {now}, usually {usual}", "s"
    ),
    Signal(
        "silence",
        "event",
        None,
        "dead_collector",
        "no collector reports any more",
        rise=1,
        needs=1,
        window_s=20,
    ),
    Signal("demand", "fact"),
    Signal("job", "fact"),
    Signal("numa", "fact"),
    Signal("rnic_bytes", "fact"),
    Signal("repeats", "fact"),
    *(Signal(name, "objective") for name in ("ttft_ms", "chunk_gap_ms", "error_ratio")),
)

SIGNALS: Final = {signal.name: signal for signal in IN_ORDER}
RANKS: Final = {name: rank for rank, name in enumerate(SIGNALS)}


def names_of(mode: Mode) -> tuple[str, ...]:
    return tuple(signal.name for signal in IN_ORDER if signal.mode == mode)


def amount(value: float, unit: str) -> str:
    """A value as it stands in a sentence."""
    if unit == "ratio":
        return f"{value:.0%}"
    number = f"{value:,.0f}" if abs(value) >= 10 else f"{round(value, 2):.2g}"
    return f"{number}{unit}" if unit in ("", "/s") else f"{number} {unit}"
