"""AMD's device-metrics-exporter, by its docs/configuration/metricslist.md."""

from types import MappingProxyType

from hoplens_collectors.gpu.exporter import GpuExporter
from hoplens_collectors.gpu.facts import MIB
from hoplens_collectors.sampling.prometheus import Labels

_FIELDS = {
    "gpu_gfx_activity": ("utilization", 0.01),
    "gpu_umc_activity": ("memory_busy", 0.01),
    "gpu_package_power": ("power_watts", 1),
    "gpu_average_package_power": ("power_watts", 1),
    "gpu_power_usage": ("power_watts", 1),
    "gpu_edge_temperature": ("temperature_c", 1),
    "gpu_junction_temperature": ("temperature_c", 1),
    "gpu_memory_temperature": ("memory_temperature_c", 1),
    "gpu_total_vram": ("memory_total_bytes", MIB),
    "gpu_used_vram": ("memory_used_bytes", MIB),
    "gpu_free_vram": ("free", MIB),
    "gpu_clock": ("clock", 1),
    "gpu_ecc_correct_total": ("ecc_corrected_total", 1),
    "gpu_ecc_uncorrect_total": ("ecc_uncorrected_total", 1),
    "pcie_replay_count": ("replays", 1),
}
# AMD's GPU operator sets this prefix.
_METRICS = {prefix + name: field for name, field in _FIELDS.items() for prefix in ("", "amd_")}
_CLOCKS = {"system": "sm_clock_mhz", "memory": "memory_clock_mhz"}
_NEVER_ZERO = ("power_watts", "temperature_c", "memory_temperature_c")
"""A missing sensor reads 0."""
_OF_THE_WHOLE = ("utilization", "memory_busy", "replays")
"""Only the first partition has these."""
_BLANKS = (2**16 - 1, 2**32 - 1)


class Amd(GpuExporter):
    names = frozenset(_METRICS)
    source = "amd"
    labels = MappingProxyType(
        {
            "uuid": ("gpu_uuid",),
            "gpu_index": ("gpu_id",),
            "mig_instance": ("gpu_partition_id",),
            "mig_profile": (),
            "model": ("card_series", "card_model"),
            "pci_address": ("pcie_bus_id",),
            "job": ("job_id",),
        }
    )

    def instance(self, label: str) -> str:
        """A GPU that is not divided has partition 0, or NA."""
        return label if label.isdigit() and label != "0" else ""

    def reading(self, metric: str, labels: Labels, value: float) -> tuple[str, float] | None:
        name, scale = _METRICS[metric]
        if name == "clock":
            name = _CLOCKS.get(labels.get("clock_type", "").lower().removeprefix("gpu_clock_type_"), "")
        unknown = (value == 0 and name in _NEVER_ZERO) or (value in _BLANKS and scale != MIB)
        if unknown or (name in _OF_THE_WHOLE and self.instance(labels.get("gpu_partition_id", ""))):
            return None
        return name, value * scale
