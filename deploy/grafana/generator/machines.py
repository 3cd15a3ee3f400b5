"""The dashboards about what serves the requests."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import empty, sql
from deploy.grafana.generator.panels import board, chart, listing
from deploy.grafana.generator.sql import (
    EVERY,
    NODE,
    PER_S,
    lines,
    lines_by,
)


def gpu() -> Dashboard:
    def gpus(value: str) -> str:
        return lines_by("gpu_samples", value)

    return board(
        "gpu",
        "GPU and host",
        chart(
            "GPU utilization",
            "percentunit",
            gpus("avg(utilization)"),
            "Time in which any kernel ran, however small.",
            empty.GPU,
        ),
        chart(
            "Tensor activity",
            "percentunit",
            gpus("avg(tensor_active)"),
            "A better measure of work than utilization.",
            "No profiling metrics in this range. They need DCGM, or Hopper and later.",
        ),
        chart(
            "Throttled",
            "percentunit",
            gpus("avg(throttled)"),
            "Samples in which power or heat held clocks down.",
            empty.GPU,
        ),
        chart("Hottest GPU", "celsius", gpus("max(temperature_c)"), "On each node.", empty.GPU),
        chart("Power per GPU", "watt", gpus("avg(power_watts)"), "Mean over each node's GPUs.", empty.GPU),
        chart(
            "GPU memory", "bytes", gpus("max(memory_used_bytes)"), "The fullest GPU of each node.", empty.GPU
        ),
        chart(
            "Engine queue",
            "short",
            lines_by("engine_samples", "max(waiting)"),
            "The longest on each node.",
            empty.ENGINE,
        ),
        chart(
            "CPU busy", "percentunit", lines_by("host_samples", "avg(cpu_busy)"), "Over all CPUs.", empty.HOST
        ),
        chart(
            "CPU pressure",
            "percentunit",
            lines_by("host_samples", "avg(cpu_pressure)"),
            "Time in which some task waited for a CPU.",
            empty.HOST,
        ),
        listing(
            "XID errors",
            f"""SELECT time, node, uuid, xid, description, action, hex(node) AS node_key
FROM hoplens.gpu_events WHERE $__timeFilter(time) AND {NODE} ORDER BY time DESC LIMIT 100""",
            "hoplens sql gpu_faults names the jobs on each GPU.",
            "No XID in this range.",
            drill="hops",
        ),
        listing(
            "Jobs and pods",
            f"""SELECT start, end, node, id, name, user, state, gpus, hex(node) AS node_key
FROM hoplens.jobs WHERE {sql.OVERLAPS} AND {NODE}
ORDER BY start DESC LIMIT 100""",
            "The latest first.",
            "No jobs in this range. They come from Slurm or Kubernetes.",
            drill="hops",
        ),
    )


def fabric() -> Dashboard:
    def nics(value: str) -> str:
        return lines_by("rnic_samples", f"sum({value}) {PER_S}")

    bursts = "No microburst in this range, or no --link-rate."
    return board(
        "fabric",
        "Fabric and bursts",
        chart(
            "Busiest port: peak and mean",
            "bps",
            lines(
                "port_rates", {"over 100 µs": "max(peak_bps)", "over 1 s": "max(mean_bps)"}, EVERY, "start"
            ),
            "What a one-second mean hides.",
            empty.TAPS,
        ),
        chart(
            "Peak queue of microbursts",
            "bytes",
            lines_by("microbursts", "max(peak_queue_bytes)", "port", EVERY, "start"),
            "The buffer that would have absorbed them.",
            bursts,
        ),
        chart(
            "TCP retransmits",
            "pps",
            sql.request_lines_by("node", sql.RETRANSMITS.over(sql.SECONDS)),
            "During requests.",
            empty.REQUESTS,
        ),
        chart(
            "RDMA traffic",
            "Bps",
            nics("rx_bytes + tx_bytes"),
            "Both ways, from the NICs' counters.",
            empty.RNIC,
        ),
        chart(
            "RDMA congestion notifications",
            "pps",
            nics("cnps_handled"),
            "Those that slowed the node.",
            empty.RNIC,
        ),
        chart("Pause frames received", "pps", nics("rx_pause_frames"), "PFC and global.", empty.RNIC),
        chart(
            "RoCE on the wire",
            "pps",
            lines(
                "roce_flows",
                {
                    f"{name} seen": f"sum({name}) {PER_S}"
                    for name in ("retransmits", "naks", "cnps", "ecn_marked")
                },
                EVERY,
            ),
            "At all taps.",
            "No tap saw RoCE in this range.",
        ),
        chart(
            "Switch queue",
            "bytes",
            lines_by("switch_samples", "max(coalesce(peak_queue_bytes, queue_bytes))", "switch"),
            "The deepest on each switch.",
            empty.SWITCH,
        ),
        chart(
            "Switch drops",
            "pps",
            lines_by("switch_samples", f"sum(drops) {PER_S}", "switch"),
            "By the switch's own counters.",
            empty.SWITCH,
        ),
        listing(
            "Largest microbursts",
            """SELECT start, tap, port, duration_us, peak_queue_bytes, senders, incast, retransmits,
arrayStringConcat(top_flows, ', ') AS flows FROM hoplens.microbursts WHERE $__timeFilter(start)
ORDER BY peak_queue_bytes DESC LIMIT 20""",
            "By peak queue.",
            bursts,
        ),
    )


def storage() -> Dashboard:
    def reads(value: str, label: str) -> str:
        return lines_by("storage_ops", value, label, f"operation = 'read' AND {NODE}", "start")

    def devices(value: str) -> str:
        return lines_by("storage_samples", value, where=f"kind != 'stacked' AND {NODE}")

    return board(
        "storage",
        "Storage and KV cache",
        chart(
            "Storage in TTFT",
            "ms",
            sql.request_lines_by("node", sql.hop_mean("storage"), streams=True),
            "What the mean stream waited for reads.",
            empty.READS,
        ),
        chart(
            "Read latency p95",
            "ms",
            reads("quantileBFloat16(0.95)(latency_ms)", "store"),
            "By storage server, on the wire.",
            empty.READS,
        ),
        chart(
            "Read throughput",
            "Bps",
            reads(f"sum(bytes) {PER_S}", "store"),
            "By storage server, on the wire.",
            empty.READS,
        ),
        chart(
            "KV cache in use",
            "percentunit",
            lines_by("engine_samples", "max(kv_cache_usage)"),
            "The fullest on each node.",
            empty.ENGINE,
        ),
        chart(
            "Preemptions",
            "reqps",
            lines_by("engine_samples", f"sum(preemptions) {PER_S}"),
            "Requests put back for lack of KV cache.",
            empty.ENGINE,
        ),
        chart(
            "Prefix cache hits",
            "percentunit",
            lines_by("engine_samples", "avgWeighted(prefix_hit_ratio, prompt_tokens + 1)"),
            "Weighted by prompt tokens.",
            empty.ENGINE,
        ),
        chart(
            "Disk and mount latency",
            "ms",
            devices(
                "sum(ifNull(read_latency_ms * read_iops, 0) + ifNull(write_latency_ms * write_iops, 0)) "
                "/ nullIf(sum(read_iops + write_iops), 0)"
            ),
            "Mean of reads and writes, as each node's kernel counts it.",
            empty.HOST,
        ).span(12),
        chart(
            "Disk and mount queue",
            "short",
            devices("max(queue_depth)"),
            "The deepest on each node.",
            empty.HOST,
        ).span(12),
    )
