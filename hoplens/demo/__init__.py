"""The real recordings that ship in the package, and the simulated cluster that is shown beside one."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hoplens.simulator import Scenario

RECORDING = Path(__file__).parent.parent / "recording"
SITE_FILE = RECORDING / "site.toml"
TAPS = {tap: str(RECORDING / f"{tap}.pcap.zst") for tap in ("edge", "cluster", "storage")}
"""llama.cpp with a KV-cache store, under TLS. `hoplens lab replay` and the guides read it."""

STORY_SITE_FILE = RECORDING / "vllm" / "site.toml"
STORY_TAPS = {tap: str(RECORDING / "vllm" / f"{tap}.pcap.xz") for tap in ("edge", "cluster")}

DESCRIPTION = (
    "A real recording: 768 chat requests through HAProxy to three replicas of vLLM, seen at two taps.\n"
    "After 132 s one replica becomes 2.5 times slower. (vLLM's forward pass was a stub that sleeps.)\n"
)

SIMULATED_DESCRIPTION = (
    "SIMULATED, for the layers that no recording has: 15 minutes of a four-node cluster under rising load,\n"
    "with all seven workloads. Its services and nodes are named sim-*. RDMA writes are refused, its storage\n"
    "slows, senders collide at a port, a GPU throttles, a job starts, and a GPU fails.\n"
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
