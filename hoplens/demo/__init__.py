"""The real recording that ships in the package, and the simulated cluster that is shown beside it."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hoplens.simulator import Scenario

RECORDING = Path(__file__).parent.parent / "recording"
SITE_FILE = RECORDING / "site.toml"
TAPS = {tap: str(RECORDING / f"{tap}.pcap.zst") for tap in ("edge", "cluster", "storage")}

DESCRIPTION = (
    "A real recording: 32 chat requests to llama.cpp over TLS, read without keys at three taps.\n"
    "Half way through, the KV-cache store begins to answer 300 ms late.\n"
)

SIMULATED_DESCRIPTION = (
    "SIMULATED: 15 minutes of a four-node cluster under rising load, with all seven "
    "workloads. Its services and\n"
    "nodes are named sim-*. RDMA writes are refused, its storage slows, senders collide at a port,\n"
    "a GPU throttles, a job starts, a GPU fails, and a spare node's collector is cut off from Kafka.\n"
)


def scenario() -> "Scenario":
    """The simulated cluster. It ends a little before the recording begins."""
    from hoplens.simulator import Fault, Scenario

    return Scenario(
        seed=1,
        duration_s=900,
        start=datetime(2026, 12, 25, 8, tzinfo=UTC),
        sessions_per_minute=30,
        swing=0.7,
        swing_period_s=1800,
        replica_weights=(4, 2, 1),
        misplaced=("sim-gpu-3",),
        fabric=True,
        faults=(
            Fault("rdma_access_errors", 200, 20, node="sim-gpu-3"),
            Fault("slow_storage", 300, 60, node="sim-gpu-1"),
            Fault("incast", 450, 30, node="sim-gpu-2"),
            Fault("gpu_throttling", 570, 60, node="sim-gpu-2"),
            Fault("job_started", 720, 90, node="sim-gpu-3"),
            Fault("xid", 840, 60, node="sim-media"),
        ),
    )
