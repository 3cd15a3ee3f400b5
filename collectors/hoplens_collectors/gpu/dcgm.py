"""DCGM's fields, as dcgm-exporter and `dcgmi dmon` give them."""

from collections.abc import Mapping
from types import MappingProxyType

from hoplens_collectors.gpu.exporter import GpuExporter
from hoplens_collectors.gpu.facts import MIB
from hoplens_collectors.gpu.xids import xid_event
from hoplens_collectors.sampling.prometheus import Labels, Scrape
from hoplens_collectors.sampling.rows import Rows, whole
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES

_NVLINK_ERRORS = {
    "flit_crc": "CRC_FLIT",
    "data_crc": "CRC_DATA",
    "link_replay": "REPLAY",
    "recovery": "RECOVERY",
}
# What each field is called here, and its scale by name. DCGM 4.6 renamed fields, and 4.7 changed units.
_FIELDS: Mapping[str, Mapping[str, float]] = {
    "utilization": {"DEV_GPU_UTIL": 0.01, "DEV_GPU_UTIL_RATIO": 1},
    "memory_busy": {"DEV_MEM_COPY_UTIL": 0.01, "DEV_MEMORY_UTIL_RATIO": 1},
    "graphics_active": {"PROF_GR_ENGINE_ACTIVE": 1, "PROF_GR_ENGINE_UTIL_RATIO": 1},
    "sm_active": {"PROF_SM_ACTIVE": 1, "PROF_SM_UTIL_RATIO": 1},
    "sm_occupancy": {"PROF_SM_OCCUPANCY": 1, "PROF_SM_OCCUPANCY_RATIO": 1},
    "tensor_active": {"PROF_PIPE_TENSOR_ACTIVE": 1, "PROF_TENSOR_UTIL_RATIO": 1},
    "dram_active": {"PROF_DRAM_ACTIVE": 1, "PROF_DRAM_UTIL_RATIO": 1},
    "memory_used_bytes": {"DEV_FB_USED": MIB, "DEV_FB_USED_BYTES": 1},
    "memory_total_bytes": {"DEV_FB_TOTAL": MIB, "DEV_FB_CAPACITY_BYTES": 1},
    "free": {"DEV_FB_FREE": MIB, "DEV_FB_FREE_BYTES": 1},
    "reserved": {"DEV_FB_RESERVED": MIB, "DEV_FB_RESERVED_BYTES": 1},
    "power_watts": {"DEV_POWER_USAGE": 1, "DEV_BOARD_POWER_WATTS": 1},
    "power_limit_watts": {
        "DEV_ENFORCED_POWER_LIMIT": 1,
        "DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS": 1,
        "DEV_POWER_MGMT_LIMIT": 1,
        "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": 1,
    },
    "temperature_c": {"DEV_GPU_TEMP": 1, "DEV_GPU_TEMP_CELSIUS": 1},
    "memory_temperature_c": {"DEV_MEMORY_TEMP": 1, "DEV_MEMORY_TEMP_CELSIUS": 1},
    "sm_clock_mhz": {"DEV_SM_CLOCK": 1, "DEV_SM_CLOCK_HERTZ": 1e-6},
    "memory_clock_mhz": {"DEV_MEM_CLOCK": 1, "DEV_MEMORY_CLOCK_HERTZ": 1e-6},
    "reasons": {"DEV_CLOCK_THROTTLE_REASONS": 1, "DEV_CLOCKS_EVENT_REASONS": 1},
    "pcie_generation": {"DEV_PCIE_LINK_GEN": 1},
    "pcie_max_generation": {"DEV_PCIE_MAX_LINK_GEN": 1},
    "pcie_width": {"DEV_PCIE_LINK_WIDTH": 1},
    "pcie_max_width": {"DEV_PCIE_MAX_LINK_WIDTH": 1},
    # These four are rates already, even where the exporter types them as counters.
    "pcie_rx_bytes_per_s": {"PROF_PCIE_RX_BYTES": 1},
    "pcie_tx_bytes_per_s": {"PROF_PCIE_TX_BYTES": 1},
    "nvlink_rx_bytes_per_s": {"PROF_NVLINK_RX_BYTES": 1},
    "nvlink_tx_bytes_per_s": {"PROF_NVLINK_TX_BYTES": 1},
    "replays": {"DEV_PCIE_REPLAY_COUNTER": 1, "DEV_PCIE_REPLAY_TOTAL": 1},
    **{
        name: {f"DEV_NVLINK_{kind}_ERROR_COUNT_TOTAL": 1, f"DEV_NVLINK_{kind}_ERROR_TOTAL": 1}
        for name, kind in _NVLINK_ERRORS.items()
    },
    "ecc_corrected_total": {"DEV_ECC_SBE_VOL_TOTAL": 1},
    "ecc_uncorrected_total": {"DEV_ECC_DBE_VOL_TOTAL": 1},
    "xid": {"DEV_XID_ERRORS": 1, "DEV_XID_ERROR": 1},
    "recovery_action": {"DEV_GET_GPU_RECOVERY_ACTION": 1, "DEV_GPU_RECOVERY_ACTION": 1},
}
METRICS = {f"DCGM_FI_{name}": (key, scale) for key, names in _FIELDS.items() for name, scale in names.items()}
_UTIL_RATIO = "DCGM_FI_DEV_GPU_UTIL_RATIO"
_SINCE_4_7 = {name for name in METRICS if name.endswith(("MEMORY_UTIL_RATIO", "_HERTZ", "USED_BYTES"))}

# Blanks start at 0x7ffffff0 in a 32-bit field and at 2**47 in a double, and are higher still in 64 bits.
_BLANK_32 = 0x7FFFFFF0
_BLANK_DOUBLE = 2**47


class Dcgm(GpuExporter):
    names = frozenset(METRICS)
    source = "dcgm"
    labels = MappingProxyType(
        {
            "uuid": ("uuid",),
            "gpu_index": ("gpu",),
            "mig_instance": ("gpu_i_id",),
            "mig_profile": ("gpu_i_profile",),
            "model": ("modelname", "model_name"),
            "pci_address": ("pci_bus_id",),
            "job": ("hpc_job",),
        }
    )

    def __init__(self) -> None:
        super().__init__()
        self._xids: dict[str, int | None] = {}
        self._ratio_scale: float | None = None

    def rows(self, scrape: Scrape) -> Rows:
        # As a mere alias, in DCGM 4.6, this name still held a percentage.
        ratios = [value for _, value in scrape.series(_UTIL_RATIO) if value and value <= 100]
        if any(value >= 2 for value in ratios):
            self._ratio_scale = 0.01
        elif any(value < 1 for value in ratios) or not _SINCE_4_7.isdisjoint(scrape.metrics):
            self._ratio_scale = self._ratio_scale or 1
        gpus = self.gpus(scrape)
        rows: Rows = [(GPU_SAMPLES, row) for row, _ in gpus]
        # The field keeps the last code for good, so only a change is an event.
        before, self._xids = self._xids, {}
        for row, values in gpus:
            uuid, xid = row["uuid"], whole(values.get("xid"))
            if xid and xid != self._xids.get(uuid, before.get(uuid)):
                recovery = whole(values.get("recovery_action"))
                event = xid_event(uuid, xid, self.source, onset_known=uuid in before, recovery=recovery)
                rows.append((GPU_EVENTS, event))
            self._xids[uuid] = self._xids.get(uuid, before.get(uuid)) if xid is None else xid
        return rows

    def reading(self, metric: str, labels: Labels, value: float) -> tuple[str, float] | None:
        name, scale, blank = _READINGS[metric]
        if metric == _UTIL_RATIO and value:
            # A 1 alone may be 1% or all.
            return (name, value * self._ratio_scale) if self._ratio_scale and value < blank else None
        return (name, value * scale) if value < blank else None


def least_blank(name: str, scale: float) -> int:
    may_pass_32_bits = scale <= 1 and (scale < 0.001 or "bytes" in name or name in ("free", "reserved"))
    return _BLANK_DOUBLE if may_pass_32_bits else _BLANK_32


_READINGS = {metric: (name, scale, least_blank(name, scale)) for metric, (name, scale) in METRICS.items()}
