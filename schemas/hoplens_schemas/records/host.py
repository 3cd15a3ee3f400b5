"""Inside a machine: disks and mounts, CPUs and memory, PCIe, and the health of the collector's sources."""

from hoplens_schemas import fields as f
from hoplens_schemas.fields import Field, optional
from hoplens_schemas.record import Record
from hoplens_schemas.records.sample_fields import HOST_TOPIC, INTERVAL, NODE, SAMPLED, gauge, increase, ratio

STORAGE_SAMPLES = Record(
    "storage_samples",
    "One block device or NFS mount in one interval.",
    (
        SAMPLED,
        NODE,
        Field("device", f.LABEL, "The block device, or the NFS export"),
        Field("protocol", f.LABEL, "For NFS its version and transport, such as nfs4.1/rdma; else empty"),
        Field("kind", f.LABEL, "block, nvme, nvme-of or nfs; stacked where other rows hold the same I/O"),
        Field("mounts", f.LABELS, "For NFS, every mount point that shares these counters"),
        INTERVAL,
        gauge("read_iops", "Reads completed", "1/s"),
        gauge("write_iops", "Writes completed", "1/s"),
        gauge("read_bytes_per_s", "Read throughput", "bytes/s"),
        gauge("write_bytes_per_s", "Write throughput", "bytes/s"),
        gauge("read_latency_ms", "Mean time of a read, queueing included. NULL without reads", "ms"),
        gauge("write_latency_ms", "Mean time of a write, queueing included. NULL without writes", "ms"),
        gauge("queue_depth", "Mean number of operations under way"),
        optional("in_flight", f.UINT32, "Operations under way at the time of the sample"),
        ratio("utilization", "Share of time with any operation under way"),
        increase("operations", "NFS calls of every kind"),
        increase("retransmits", "NFS calls sent again"),
        increase("timeouts", "NFS major time-outs"),
        increase("errors", "NFS calls that ended with an error status"),
    ),
    topic="hoplens.storage",
    key=("time", "node", "device", "protocol"),
)

HOST_SAMPLES = Record(
    "host_samples",
    "One machine's CPUs and memory in one interval.",
    (
        SAMPLED,
        NODE,
        INTERVAL,
        optional("cpus", f.UINT16, "CPUs online"),
        ratio("cpu_busy", "Share of CPU time not idle or waiting for I/O"),
        ratio("cpu_iowait", "Share of CPU time idle with I/O under way"),
        ratio("cpu_steal", "Share of CPU time taken by the hypervisor"),
        ratio("cpu_irq", "Share of CPU time in interrupt handlers"),
        ratio("cpu_softirq", "Share of CPU time in softirqs"),
        ratio("busiest_cpu_irq", "Share of time in interrupts and softirqs, on the CPU with the most"),
        gauge("interrupts_per_s", "Interrupts", "1/s"),
        gauge("softirqs_per_s", "Softirqs", "1/s"),
        optional("top_interrupt", f.LABEL, "The device interrupt that fired most. Sampled less often"),
        gauge("top_interrupt_per_s", "Its rate", "1/s"),
        gauge("context_switches_per_s", "Context switches", "1/s"),
        optional("runnable", f.UINT32, "Tasks running or waiting for a CPU"),
        gauge("run_queue_wait_ms", "Mean wait for a CPU before each time slice", "ms"),
        gauge("wakeup_latency_us", "How late the collector's own timer woke it for this sample", "µs"),
        ratio("cpu_pressure", "Share of time in which some task waited for a CPU"),
        ratio("memory_pressure", "Share of time in which some task waited for memory"),
        ratio("memory_pressure_full", "Share of time in which all tasks did"),
        ratio("io_pressure", "Share of time in which some task waited for I/O"),
        ratio("io_pressure_full", "Share of time in which all tasks did"),
        ratio("irq_pressure", "Share of time lost to interrupts"),
        optional("memory_total_bytes", f.UINT64, "Memory installed", "bytes"),
        optional("memory_available_bytes", f.UINT64, "Memory that can be had without swapping", "bytes"),
        optional("swap_used_bytes", f.UINT64, "Swap in use", "bytes"),
        increase("major_faults", "Page faults that needed I/O"),
        increase("oom_kills", "Processes killed for lack of memory"),
    ),
    topic=HOST_TOPIC,
    key=("time", "node"),
)

PCIE_LINKS = Record(
    "pcie_links",
    "A GPU, NIC or storage controller, or a bridge above one: its link, errors and place.",
    (
        SAMPLED,
        NODE,
        Field("address", f.LABEL, "Such as 0000:9b:00.0"),
        Field("kind", f.LABEL, "gpu, rnic, nic, storage or bridge"),
        optional("name", f.LABEL, "The GPU's UUID, or the RDMA device, interface or controller"),
        optional("numa_node", f.UINT16, "The NUMA node that it is attached to"),
        Field("path", f.LABELS, "The root complex and the bridges above it, from the top"),
        INTERVAL,
        gauge("speed_gts", "Current speed of a lane", "GT/s"),
        gauge("max_speed_gts", "The device's highest", "GT/s"),
        optional("width", f.UINT8, "Current lanes"),
        optional("max_width", f.UINT8, "The device's most"),
        optional(
            "degraded",
            f.BOOL,
            "It runs below its speed or width. NULL for a port that faces a device, and for a GPU that "
            "may only have slowed its link to save power",
        ),
        increase("aer_correctable", "Corrected errors"),
        increase("aer_nonfatal", "Uncorrected errors that left the link working"),
        increase("aer_fatal", "Fatal errors"),
    ),
    topic=HOST_TOPIC,
    key=("time", "node", "address"),
)

TELEMETRY_SOURCES = Record(
    "telemetry_sources",
    "How one source of `collect host` fared: at each change, and otherwise twice a minute.",
    (
        SAMPLED,
        NODE,
        Field("source", f.LABEL, "Such as nvml, rnic or scrape:NAME"),
        Field("status", f.LABEL, "ok; absent (no such hardware); failed; timeout"),
        Field("duration_ms", f.FLOAT32, "How long its last sample took, or has taken so far", "ms"),
        Field("rows", f.UINT32, "Rows in that sample"),
        optional("error", f.TEXT, "Why it is not ok"),
    ),
    topic=HOST_TOPIC,
    key=("time", "node", "source"),
)

RECORDS = (STORAGE_SAMPLES, HOST_SAMPLES, PCIE_LINKS, TELEMETRY_SOURCES)
