"""GPU samples and faults."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.sample_fields import INTERVAL, NODE, SAMPLED, gauge, increase, ratio

_TOPIC = "hoplens.gpu"
_UUID = Field("uuid", f.LABEL, "The GPU's UUID. Where the source gives none: gpu0, gpu1, ... by index")

GPU_SAMPLES = Record(
    "gpu_samples",
    "One GPU or MIG instance at one time. An instance may repeat its GPU's power, clocks and errors.",
    (
        SAMPLED,
        NODE,
        _UUID,
        Field("mig_instance", f.LABEL, "The MIG instance or AMD partition; empty for the whole GPU"),
        optional("mig_profile", f.LABEL, "The instance's profile, such as 1g.10gb"),
        optional("gpu_index", f.UINT16, "The GPU's index, which can change at a reboot"),
        optional("model", f.LABEL, "Product name"),
        optional("pci_address", f.LABEL, "Such as 0000:9b:00.0"),
        Field("source", f.LABEL, "nvml, dcgm, amd, nvidia-smi or dmon"),
        INTERVAL,
        ratio("utilization", "Share of time in which any kernel ran. MIG has none"),
        ratio("graphics_active", "Share of time with the compute engine active. MIG has it too"),
        ratio("sm_active", "Share of cycles in which an SM had a warp"),
        ratio("sm_occupancy", "Resident warps, against the most that fit"),
        ratio("tensor_active", "Share of cycles with a tensor pipe active"),
        ratio("memory_busy", "Share of time in which memory was read or written"),
        ratio("dram_active", "Share of cycles in which the memory interface moved data"),
        optional("memory_used_bytes", f.UINT64, "Memory in use", "bytes"),
        optional("memory_total_bytes", f.UINT64, "Memory installed", "bytes"),
        gauge("power_watts", "Power draw", "W"),
        gauge("power_limit_watts", "The power cap in force", "W"),
        gauge("temperature_c", "Temperature of the chip", "°C"),
        gauge("memory_temperature_c", "Temperature of the memory", "°C"),
        gauge("sm_clock_mhz", "SM clock", "MHz"),
        gauge("memory_clock_mhz", "Memory clock", "MHz"),
        optional("throttled", f.BOOL, "Clocks were held down by power, heat or a hardware slowdown"),
        Field(
            "throttle_reasons",
            f.LABELS,
            "All that held clocks down: idle, application_clocks, power_cap, hardware_slowdown, sync_boost, "
            "software_thermal, hardware_thermal, power_brake, display, board_limit, reliability",
        ),
        optional("pcie_generation", f.UINT8, "Current PCIe generation. An idle GPU lowers it"),
        optional("pcie_max_generation", f.UINT8, "The highest that the GPU and its slot allow"),
        optional("pcie_width", f.UINT8, "Current PCIe lanes"),
        optional("pcie_max_width", f.UINT8, "The most lanes that the GPU and its slot allow"),
        gauge("pcie_rx_bytes_per_s", "Received over PCIe", "bytes/s"),
        gauge("pcie_tx_bytes_per_s", "Sent over PCIe", "bytes/s"),
        increase("pcie_replays", "PCIe packets sent again"),
        gauge("nvlink_rx_bytes_per_s", "Received over all NVLinks", "bytes/s"),
        gauge("nvlink_tx_bytes_per_s", "Sent over all NVLinks", "bytes/s"),
        increase("nvlink_errors", "NVLink CRC, replay and recovery errors"),
        optional("ecc_corrected_total", f.UINT64, "Corrected memory errors since the driver was loaded"),
        optional("ecc_uncorrected_total", f.UINT64, "Uncorrected memory errors since then"),
        Field("jobs", f.LABELS, "The Slurm jobs and pods on it"),
    ),
    topic=_TOPIC,
    key=("time", "node", "uuid", "mig_instance"),
)

GPU_EVENTS = Record(
    "gpu_events",
    "An XID error of a GPU. One that is lost without an XID counts as 79.",
    (
        Field("time", f.TIME, "When it was first seen"),
        NODE,
        _UUID,
        Field("xid", f.UINT32, "NVIDIA's code for the error"),
        optional("description", f.LABEL, "What the code means"),
        Field(
            "action",
            f.LABEL,
            "From NVIDIA's catalog: reset_gpu or restart_machine for an unfit GPU, else none, "
            "restart_application, or investigate where the catalog or the source does not tell",
        ),
        Field("source", f.LABEL, "nvml, dcgm, dmon, nvidia-smi or kernel-log"),
        Field("onset_known", f.BOOL, "False if the first sample already showed it, so it may be much older"),
    ),
    topic=_TOPIC,
    key=("time", "node", "uuid", "xid"),
)

RECORDS = (GPU_SAMPLES, GPU_EVENTS)
