"""Storage that holds KV cache or weights."""

from collections.abc import Iterator
from typing import Final

from hoplens_schemas.records.host import STORAGE_SAMPLES
from hoplens_schemas.records.storage_ops import STORAGE_OPS
from hoplens_schemas.records.windows import REQUEST_WINDOWS
from hoplens_streams.columns import equals, flags, floats
from hoplens_streams.detect.causes.family import Cause, Family, latency, level, per_request
from hoplens_streams.detect.incidents.scene import Alarm, Finding, Scene
from hoplens_streams.detect.windows.rows import Samples, SignalTable

_CAUSES = (
    Cause(
        "slow_storage",
        10,
        "Check the storage server's load and disks; storage_ops.server_ms shows its own part.",
    ),
)

_SIGNALS = (
    latency(
        "storage_read",
        "storage",
        "slow_storage",
        "storage reads from {subject} take",
        pooled=True,
        floor_ms=2,
    ),
    latency("storage_wait", "storage", "slow_storage", "requests wait for storage for", pooled=True),
    latency(
        "storage_write",
        "storage",
        "slow_storage",
        "storage writes to {subject} take",
        pooled=True,
        floor_ms=2,
    ),
    level("disk_read", "slow_storage", "reads of {subject} take", "ms", 1, "confirms", hop="storage"),
)


def _operations(rows: SignalTable) -> Iterator[Samples]:
    took, size = floats(rows.table, "latency_ms"), floats(rows.table, "bytes")
    for operation in ("read", "write"):
        its = equals(rows.table, "operation", operation)
        yield rows.read(
            f"storage_{operation}", took, its, subject="store", group="store", size=size, at="start"
        )


def _requests(rows: SignalTable) -> Iterator[Samples]:
    stored, size = floats(rows.table, "storage_ms"), floats(rows.table, "storage_bytes")
    wanted = (stored > 0) & ~flags(rows.table, "failed")
    yield per_request(rows, "storage_wait", stored, wanted, size=size, workload="workload")


def _disks(rows: SignalTable) -> Iterator[Samples]:
    yield rows.read("disk_read", floats(rows.table, "read_latency_ms"), subject="device")


def _matters(alarm: Alarm, scene: Scene) -> bool:
    now, usual = alarm.figures()
    return now - usual >= scene.settings.least_wait_share * scene.node(alarm.node).usual_wait_ms


def is_fast(alarm: Alarm, scene: Scene) -> bool:
    """An attempt's wait includes the node's reads, so slow storage looks like slow prefill."""
    return not scene.on(alarm.node, "storage_wait", "storage_read")


def _refine(finding: Finding, scene: Scene) -> bool:
    for alarm in scene.on(finding.node, "prefill", "whole") if finding.hop == "storage" else ():
        alarm.muted |= alarm.subject not in scene.blamed
    return True


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {STORAGE_OPS: _operations, REQUEST_WINDOWS: _requests, STORAGE_SAMPLES: _disks},
    {"storage_read": _matters, "storage_write": _matters},
    refine=_refine,
    columns="operation store start latency_ms bytes device read_latency_ms",
)
