"""DCGM's fields, as dcgm-exporter and `dcgmi dmon` give them."""

from collections.abc import Mapping
from typing import Any

from hoplens_collectors.gpu.facts import MIB, pci_address, throttling
from hoplens_collectors.gpu.xids import xid_event
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import to_count
from hoplens_collectors.sampling.prometheus import Exporter, Labels, Scrape
from hoplens_collectors.sampling.rows import Row, Rows, share, total, whole
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES

_NVLINK_ERRORS = ("CRC_FLIT", "CRC_DATA", "REPLAY", "RECOVERY")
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
    "power_limit_watts": {"DEV_ENFORCED_POWER_LIMIT": 1, "DEV_POWER_MGMT_LIMIT": 1},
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
    **{kind: {f"DEV_NVLINK_{kind}_ERROR_COUNT_TOTAL": 1} for kind in _NVLINK_ERRORS},
    "ecc_corrected_total": {"DEV_ECC_SBE_VOL_TOTAL": 1},
    "ecc_uncorrected_total": {"DEV_ECC_DBE_VOL_TOTAL": 1},
    "xid": {"DEV_XID_ERRORS": 1, "DEV_XID_ERROR": 1},
}
_METRICS = {
    f"DCGM_FI_{name}": (key, scale) for key, names in _FIELDS.items() for name, scale in names.items()
}
_UTIL_RATIO = "DCGM_FI_DEV_GPU_UTIL_RATIO"
_COLUMNS = {field.name: field for field in GPU_SAMPLES.fields if field.name in _FIELDS}

# Blanks start at 0x7ffffff0 in a 32-bit field and at 2**47 in a double, and are higher still in 64 bits.
_BLANK_32 = 0x7FFFFFF0
_BLANK_DOUBLE = 2**47


class Dcgm(Exporter):
    names = frozenset(_METRICS)

    def __init__(self, source: str = "dcgm") -> None:
        self._source = source
        self._counters = Counters(wrap=False)
        self._xids: dict[str, int | None] = {}
        self._ratio_is_percent = False

    def rows(self, scrape: Scrape) -> Rows:
        self._counters.start_round(scrape.clock)
        rows: Rows = []
        xids: dict[str, int | None] = {}
        for key, (row, values) in self._gather(scrape).items():
            change = self._counters.change(key, {k: values.get(k) for k in ("replays", *_NVLINK_ERRORS)})
            for name, value in values.items():
                if (field := _COLUMNS.get(name)) and field.unit == "ratio":
                    row[name] = share(value)
                elif field:
                    row[name] = value if field.type.sql.startswith("Float") else whole(value)
            if "memory_total_bytes" not in row:
                parts = ("memory_used_bytes", "free", "reserved")
                row["memory_total_bytes"] = whole(total(map(values.get, parts)))
            row |= throttling(whole(values.get("reasons")))
            row["jobs"] = sorted(row["jobs"])
            row["interval_s"] = change.seconds
            row["pcie_replays"] = change.count("replays")
            row["nvlink_errors"] = total(change.count(kind) for kind in _NVLINK_ERRORS if kind in values)
            rows.append((GPU_SAMPLES, row))
            xids[row["uuid"]] = xids.get(row["uuid"]) or whole(values.get("xid"))
        return rows + self._events(xids)

    def _gather(self, scrape: Scrape) -> dict[tuple[str, str], tuple[Row, dict[str, float]]]:
        """Each GPU's labels and values. A GPU is repeated for each pod or job, so nothing is summed."""
        # As a mere alias, in DCGM 4.6, the new name still held a percentage.
        self._ratio_is_percent |= any(2 <= (v or 0) <= 100 for _, v in scrape.series(_UTIL_RATIO))
        gpus: dict[tuple[str, str], tuple[Row, dict[str, float]]] = {}
        for metric in self.names & scrape.metrics.keys():
            name, scale = _METRICS[metric]
            if metric == _UTIL_RATIO and self._ratio_is_percent:
                scale = 0.01
            for labels, value in scrape.series(metric):
                uuid = labels.get("UUID") or labels.get("uuid") or f"gpu{labels.get('gpu', '')}"
                key = (uuid, labels.get("GPU_I_ID", ""))
                if key not in gpus:
                    gpus[key] = self._identity(key, labels), {}
                row, values = gpus[key]
                if job := _job(labels):
                    row["jobs"].add(job)
                if value is not None and not _is_blank(name, value, scale):
                    values[name] = max(value * scale, values.get(name, 0.0))
        return dict(sorted(gpus.items()))

    def _identity(self, key: tuple[str, str], labels: Labels) -> dict[str, Any]:
        return {
            "uuid": key[0],
            "mig_instance": key[1],
            "mig_profile": labels.get("GPU_I_PROFILE") or None,
            "gpu_index": to_count(labels.get("gpu", "")),
            "model": labels.get("modelName") or None,
            "pci_address": pci_address(labels.get("pci_bus_id")),
            "source": self._source,
            "jobs": set(),
        }

    def _events(self, xids: dict[str, int | None]) -> Rows:
        """The field keeps the last code for good, so only a change is an event."""
        before = self._xids
        self._xids = {uuid: before.get(uuid) if xid is None else xid for uuid, xid in xids.items()}
        return [
            (GPU_EVENTS, xid_event(uuid, xid, self._source, onset_known=uuid in before))
            for uuid, xid in xids.items()
            if xid and xid != before.get(uuid)
        ]


def _is_blank(name: str, value: float, scale: float) -> bool:
    may_pass_32_bits = scale <= 1 and (scale < 0.001 or "bytes" in name or name in ("free", "reserved"))
    return value >= (_BLANK_DOUBLE if may_pass_32_bits else _BLANK_32)


def _job(labels: Labels) -> str | None:
    """Prometheus renames the exporter's own pod label where it adds one, and old exporters say pod_name."""
    for pod, namespace in (
        ("exported_pod", "exported_namespace"),
        ("pod", "namespace"),
        ("pod_name", "pod_namespace"),
    ):
        if labels.get(pod):
            return f"{labels[namespace]}/{labels[pod]}" if labels.get(namespace) else labels[pod]
    return labels.get("hpc_job")
