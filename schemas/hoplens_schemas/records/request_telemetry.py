"""The columns of `requests` that come from its node's telemetry, as of the request's start."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.records.sample_fields import gauge, ratio


def _age(layer: str, what: str) -> Field:
    return optional(f"{layer}_age_ms", f.UINT32, f"Age of the oldest sample behind the {what} columns", "ms")


FIELDS = (
    ratio("gpu_utilization", "Share of time in which the node's GPUs ran a kernel, as their mean"),
    ratio("tensor_active", "Share of cycles with a tensor pipe active, as their mean"),
    optional("gpu_throttled", f.BOOL, "Power, heat or a hardware slowdown held any of them down"),
    _age("gpu", "GPU"),
    gauge("rnic_retransmits_per_s", "Retransmissions of the node's RDMA ports", "1/s"),
    gauge("rnic_cnps_per_s", "Congestion notifications that slowed them", "1/s"),
    gauge("rnic_pauses_per_s", "Pause frames that they received", "1/s"),
    _age("rnic", "RNIC"),
    gauge("storage_read_latency_ms", "Mean time of a read on the node's disks and mounts", "ms"),
    gauge("storage_queue_depth", "Queue depth of the busiest of them"),
    _age("storage", "disk and mount"),
    ratio("cpu_busy", "Share of the node's CPU time in use"),
    ratio("cpu_pressure", "Share of time in which some task waited for a CPU"),
    _age("host", "CPU"),
    gauge("engine_running", "Requests that the engine was computing"),
    gauge("engine_waiting", "Requests in its queue"),
    ratio("kv_cache_usage", "Share of its KV cache in use; the fullest, if there are several"),
    _age("engine", "engine"),
    Field("jobs", f.LABELS, "The ids of the jobs and pods running on the node"),
)
