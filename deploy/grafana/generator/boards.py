"""The seven dashboards."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import sql
from deploy.grafana.generator.panels import board, chart, figure, listing
from deploy.grafana.generator.sql import BOTH, LATEST, NODE, SERVICE, lines, lines_by, quantile
from hoplens_sql.sketches import HOPS

_REQUESTS = "No requests in this range. See Pipeline health."
_STREAMS = "No streamed answers in this range."
_SESSIONS = "No session began in this range."
_GPU = "No GPU samples in this range. They come from hoplens collect host."
_HOST = "No host samples in this range. They come from hoplens collect host."
_ENGINE = "No engine metrics in this range. hoplens collect host must be given their address."
_RNIC = "No RDMA NIC samples in this range. They come from hoplens collect host."
_SWITCH = "No switch metrics in this range. hoplens collect host must be given their exporter."
_READS = "No storage operations in this range. They need a tap that sees them, and --storage."
_TAPS = "No tap reported in this range. Is hoplens collect packets running?"
_EVERY = "1"
_PER_S = "/ $__interval_s"


def all_boards() -> list[Dashboard]:
    return [_overview(), _hops(), _workloads(), _gpu(), _fabric(), _storage(), _pipeline()]


def _incidents(where: str) -> str:
    return f"""SELECT start, end, cause, hop, node, summary, next_step, toString(id) AS incident,
if(node IS NULL, '$' || '__all', hex(node)) AS node_key,
toString(toUnixTimestamp64Milli(start) - 600000) AS from_key,
toString(toUnixTimestamp64Milli(ifNull(end, toDateTime64($__toTime, 9))) + 300000) AS to_key
FROM hoplens.incidents
WHERE start <= $__toTime AND ifNull(end, $__toTime) >= $__fromTime AND {where}
ORDER BY end IS NULL DESC, start DESC LIMIT 100"""


def _overview() -> Dashboard:
    def total(measure: sql.Measure, streams: bool = False) -> str:
        return sql.of_requests({"value": measure}, {}, streams=streams, timed=False)

    levels = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
    on_nodes = "$__conditionalAll(arrayExists(n -> hex(n) IN (${node:singlequote}), nodes), $node)"
    return board(
        "overview",
        "Overview and objectives",
        figure("Requests", "short", total(sql.REQUESTS), "Probes are left out.", _REQUESTS),
        figure("TTFT p95", "ms", total(quantile(0.95), True), "As the client felt it.", _STREAMS),
        figure(
            "Gap between chunks p95",
            "ms",
            total(quantile(0.95, "inter_chunk"), True),
            "Of each stream's mean gap.",
            _STREAMS,
        ),
        figure(
            "Errors",
            "percentunit",
            total(sql.ERRORS.over(sql.REQUESTS)),
            "HTTP 5xx and gRPC errors. Under TLS they cannot be seen.",
            _REQUESTS,
        ),
        listing(
            "Incidents",
            _incidents(f"(service IS NULL OR {SERVICE}) AND {on_nodes}"),
            "hoplens explain gives the evidence for one.",
            "No incident in this range.",
            drill="hops",
        ),
        chart(
            "TTFT",
            "ms",
            sql.request_lines({name: quantile(q) for name, q in levels.items()}, streams=True),
            "Time to first content of streams.",
            _STREAMS,
        ),
        chart(
            "TTFT p95 by node",
            "ms",
            sql.request_lines_by("node", quantile(0.95), streams=True),
            "The 20 highest at each time.",
            _STREAMS,
        ),
        chart(
            "Requests by service",
            "reqps",
            sql.request_lines_by("service", sql.REQUESTS.over(sql.SECONDS)),
            "Counted at their start, once they have ended.",
            _REQUESTS,
            stacked=True,
        ),
        chart(
            "Budget burn",
            "none",
            sql.highest(
                f"""SELECT * FROM (SELECT $__timeInterval(time) AS t,
concat(service, ' ', objective) AS series, toFloat64(max(burn_5m)) AS value
FROM hoplens.burn_rates
WHERE $__timeFilter(time) AND {SERVICE} GROUP BY ALL)"""
            ),
            "Over five minutes. At 1 the error budget just lasts.",
            "No objectives. The site file sets them.",
        ),
        chart(
            "Failed and abandoned",
            "percentunit",
            sql.request_lines(
                {"errors": sql.ERRORS.over(sql.REQUESTS), "client left": sql.ABANDONED.over(sql.REQUESTS)}
            ),
            "Errors show in clear text only.",
            _REQUESTS,
        ),
        chart(
            "Gap between chunks",
            "ms",
            sql.request_lines({name: quantile(q, "inter_chunk") for name, q in levels.items()}, streams=True),
            "Of each stream's mean gap.",
            _STREAMS,
        ),
        listing(
            "Objectives",
            f"""SELECT service, objective, sum(requests) AS covered, sum(missed) AS missing,
missing / nullIf(covered, 0) AS missed_share, argMax(burn_1h, time) AS latest_hourly_burn
FROM hoplens.burn_rates WHERE $__timeFilter(time) AND {SERVICE} GROUP BY ALL ORDER BY missed_share DESC""",
            "Requests that each objective covers, and those that missed it.",
            "No objectives. The site file sets them.",
        ),
    )


def _hops() -> Dashboard:
    means = {hop: sql.hop_mean(hop) for hop in HOPS}
    tails = {hop: quantile(0.95, hop) for hop in HOPS if hop != "upload"}
    by_node = {"streams": sql.REQUESTS, "ttft_p95_ms": quantile(0.95)} | {
        f"{hop}_mean_ms": m for hop, m in means.items()
    }
    return board(
        "hops",
        "Hops",
        chart(
            "Mean TTFT by hop",
            "ms",
            sql.request_lines(means, streams=True),
            "The hops add up to TTFT. One that no tap bounds is missing.",
            _STREAMS,
            stacked=True,
        ).span(12),
        chart(
            "p95 of each hop",
            "ms",
            sql.request_lines(tails, streams=True),
            "Of streams. Quantiles do not add up.",
            _STREAMS,
        ).span(12),
        chart(
            "Client network p95 by service",
            "ms",
            sql.request_lines_by("service", quantile(0.95, "client_network")),
            "Round trip from the outermost tap to the client.",
            _REQUESTS,
        ),
        chart(
            "Switch p95 by node",
            "ms",
            sql.request_lines_by("node", quantile(0.95, "switch")),
            "Between the edge and cluster taps.",
            "It takes an edge tap and a cluster tap.",
        ),
        chart(
            "Cluster p95 by node",
            "ms",
            sql.request_lines_by("node", quantile(0.95, "cluster"), streams=True),
            "Queue and prefill of streams.",
            _STREAMS,
        ),
        listing(
            "Nodes",
            sql.of_requests(by_node, {"node": "node", "node_key": "hex(node)"}, streams=True, timed=False)
            + " ORDER BY ttft_p95_ms DESC LIMIT 100",
            "Streams, the slowest node first.",
            _STREAMS,
        ),
        listing(
            "Slowest streams",
            f"""SELECT start, toString(id) AS request, node, client_id, request_bytes, ttft_ms,
{", ".join(f"{hop}_ms" for hop in HOPS)}, hex(node) AS node_key,
toString(toUnixTimestamp64Milli(start) - 300000) AS from_key,
toString(toUnixTimestamp64Milli(end) + 300000) AS to_key
FROM hoplens.requests WHERE $__timeFilter(start) AND kind = 'stream' AND {BOTH}
AND toStartOfMinute(start) IN (SELECT toStartOfMinute(minute) FROM hoplens.request_minute_sketches
WHERE minute BETWEEN toStartOfMinute($__fromTime) AND $__toTime AND kind = 'stream' AND {BOTH}
GROUP BY minute ORDER BY max(wait_max_ms) DESC LIMIT 22)
ORDER BY ttft_ms DESC LIMIT 20""",
            "For one of them: hoplens sql slow_request -p id=REQUEST.",
            _STREAMS,
        ),
    )


def _workloads() -> Dashboard:
    def by_type(value: str) -> str:
        return lines_by("sessions", value, "workload", SERVICE, "opened")

    about = "Sessions count whole at their beginning, and span nodes."
    return board(
        "workloads",
        "Workloads",
        chart(
            "New sessions",
            "short",
            by_type(f"60 * count() {_PER_S}"),
            "A minute, by type.",
            _SESSIONS,
            stacked=True,
        ),
        chart("Their requests", "reqps", by_type(f"sum(requests) {_PER_S}"), about, _SESSIONS, stacked=True),
        chart(
            "Their bytes, users and agents",
            "Bps",
            lines_by("sessions", f"sum(ingress_bytes + egress_bytes) {_PER_S}", "actor", SERVICE, "opened"),
            about,
            _SESSIONS,
            stacked=True,
        ),
        listing(
            "Types",
            f"""SELECT workload, actor, count() AS sessions, sum(requests) AS turns,
sum(ingress_bytes) / turns AS request_mean_bytes, sum(egress_bytes) / turns AS response_mean_bytes,
avgWeighted(mean_wait_ms, requests) AS wait_mean_ms, sum(storage_bytes) AS storage_read_bytes
FROM hoplens.sessions WHERE $__timeFilter(opened) AND {SERVICE}
GROUP BY workload, actor ORDER BY turns DESC""",
            about,
            _SESSIONS,
        ),
        listing(
            "Latency by type, latest 15 minutes",
            f"""SELECT workload, count() AS requests,
quantileExact(0.5)(wait_ms) AS wait_p50_ms, quantileExact(0.95)(wait_ms) AS wait_p95_ms,
quantileExact(0.95)(ttft_ms) AS ttft_p95_ms FROM hoplens.request_workloads
WHERE start {LATEST} AND {BOTH} GROUP BY workload ORDER BY requests DESC""",
            "For a longer range: hoplens sql workload_mix.",
            _REQUESTS,
        ),
        listing(
            "Busiest clients, latest 15 minutes",
            f"""SELECT client_id, service, count() AS requests,
sum(request_bytes) AS ingress_bytes, sum(response_bytes) AS egress_bytes, avg(wait_ms) AS wait_mean_ms
FROM hoplens.requests WHERE start {LATEST} AND kind != 'probe' AND {BOTH}
GROUP BY client_id, service ORDER BY requests DESC LIMIT 20""",
            "By number of requests.",
            _REQUESTS,
        ),
    )


def _gpu() -> Dashboard:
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
            _GPU,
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
            _GPU,
        ),
        chart("Hottest GPU", "celsius", gpus("max(temperature_c)"), "On each node.", _GPU),
        chart("Power per GPU", "watt", gpus("avg(power_watts)"), "Mean over each node's GPUs.", _GPU),
        chart("GPU memory", "bytes", gpus("max(memory_used_bytes)"), "The fullest GPU of each node.", _GPU),
        chart(
            "Engine queue",
            "short",
            lines_by("engine_samples", "max(waiting)"),
            "The longest on each node.",
            _ENGINE,
        ),
        chart("CPU busy", "percentunit", lines_by("host_samples", "avg(cpu_busy)"), "Over all CPUs.", _HOST),
        chart(
            "CPU pressure",
            "percentunit",
            lines_by("host_samples", "avg(cpu_pressure)"),
            "Time in which some task waited for a CPU.",
            _HOST,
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
FROM hoplens.jobs WHERE start <= $__toTime AND ifNull(end, $__toTime) >= $__fromTime AND {NODE}
ORDER BY start DESC LIMIT 100""",
            "The latest first.",
            "No jobs in this range. They come from Slurm or Kubernetes.",
            drill="hops",
        ),
    )


def _fabric() -> Dashboard:
    def nics(value: str) -> str:
        return lines_by("rnic_samples", f"sum({value}) {_PER_S}")

    bursts = "No microburst in this range, or no --link-rate."
    return board(
        "fabric",
        "Fabric and bursts",
        chart(
            "Busiest port: peak and mean",
            "bps",
            lines(
                "port_rates", {"over 100 µs": "max(peak_bps)", "over 1 s": "max(mean_bps)"}, _EVERY, "start"
            ),
            "What a one-second mean hides.",
            _TAPS,
        ),
        chart(
            "Peak queue of microbursts",
            "bytes",
            lines_by("microbursts", "max(peak_queue_bytes)", "port", _EVERY, "start"),
            "The buffer that would have absorbed them.",
            bursts,
        ),
        chart(
            "TCP retransmits",
            "pps",
            sql.request_lines_by("node", sql.RETRANSMITS.over(sql.SECONDS)),
            "During requests.",
            _REQUESTS,
        ),
        chart(
            "RDMA traffic", "Bps", nics("rx_bytes + tx_bytes"), "Both ways, from the NICs' counters.", _RNIC
        ),
        chart(
            "RDMA congestion notifications", "pps", nics("cnps_handled"), "Those that slowed the node.", _RNIC
        ),
        chart("Pause frames received", "pps", nics("rx_pause_frames"), "PFC and global.", _RNIC),
        chart(
            "RoCE on the wire",
            "pps",
            lines(
                "roce_flows",
                {
                    f"{name} seen": f"sum({name}) {_PER_S}"
                    for name in ("retransmits", "naks", "cnps", "ecn_marked")
                },
                _EVERY,
            ),
            "At all taps.",
            "No tap saw RoCE in this range.",
        ),
        chart(
            "Switch queue",
            "bytes",
            lines_by("switch_samples", "max(coalesce(peak_queue_bytes, queue_bytes))", "switch"),
            "The deepest on each switch.",
            _SWITCH,
        ),
        chart(
            "Switch drops",
            "pps",
            lines_by("switch_samples", f"sum(drops) {_PER_S}", "switch"),
            "By the switch's own counters.",
            _SWITCH,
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


def _storage() -> Dashboard:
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
            _READS,
        ),
        chart(
            "Read latency p95",
            "ms",
            reads("quantileBFloat16(0.95)(latency_ms)", "store"),
            "By storage server, on the wire.",
            _READS,
        ),
        chart(
            "Read throughput",
            "Bps",
            reads(f"sum(bytes) {_PER_S}", "store"),
            "By storage server, on the wire.",
            _READS,
        ),
        chart(
            "KV cache in use",
            "percentunit",
            lines_by("engine_samples", "max(kv_cache_usage)"),
            "The fullest on each node.",
            _ENGINE,
        ),
        chart(
            "Preemptions",
            "reqps",
            lines_by("engine_samples", f"sum(preemptions) {_PER_S}"),
            "Requests put back for lack of KV cache.",
            _ENGINE,
        ),
        chart(
            "Prefix cache hits",
            "percentunit",
            lines_by("engine_samples", "avgWeighted(prefix_hit_ratio, prompt_tokens + 1)"),
            "Weighted by prompt tokens.",
            _ENGINE,
        ),
        chart(
            "Disk and mount latency",
            "ms",
            devices(
                "sum(ifNull(read_latency_ms * read_iops, 0) + ifNull(write_latency_ms * write_iops, 0)) "
                "/ nullIf(sum(read_iops + write_iops), 0)"
            ),
            "Mean of reads and writes, as each node's kernel counts it.",
            _HOST,
        ).span(12),
        chart(
            "Disk and mount queue", "short", devices("max(queue_depth)"), "The deepest on each node.", _HOST
        ).span(12),
    )


def _pipeline() -> Dashboard:
    newest = " UNION ALL ".join(
        f"SELECT '{view}' AS view, maxOrNull({time}) AS newest FROM hoplens.{view}_data"
        for view, time in (
            ("captures", "time"),
            ("requests", "start"),
            ("sessions", "opened"),
            ("storage_ops", "start"),
            *((f"{layer}_samples", "time") for layer in ("gpu", "host", "engine", "rnic", "storage")),
        )
    )
    return board(
        "pipeline",
        "Pipeline health",
        listing(
            "Newest row of each view",
            f"SELECT view, newest, dateDiff('s', newest, now()) AS age_s FROM ({newest}) ORDER BY view",
            "Whatever the range. hoplens doctor finds where data stops.",
            "Nothing is stored.",
        ),
        chart(
            "Frames by tap",
            "pps",
            lines_by("captures", f"sum(frames) {_PER_S}", "tap", _EVERY),
            "What each tap read.",
            _TAPS,
        ),
        chart(
            "Lost by the taps",
            "percentunit",
            lines_by("captures", "sum(dropped) / nullIf(sum(frames + dropped), 0)", "tap", _EVERY),
            "The monitor's own loss, not the network's.",
            _TAPS,
        ),
        chart(
            "Packet collector's limits",
            "cps",
            lines(
                "captures",
                {
                    f"{name} a second": f"sum({name}) {_PER_S}"
                    for name in ("undecoded", "evicted", "overflows", "desyncs", "bad_times")
                },
                _EVERY,
            ),
            "What it could not read or keep.",
            _TAPS,
        ),
        chart(
            "From capture to store",
            "s",
            lines_by("captures_data", "max(dateDiff('s', time, ingested))", "tap", _EVERY),
            "The pipeline's lag. For a file it is the file's age.",
            _TAPS,
        ).span(12),
        chart(
            "Late rows",
            "short",
            lines_by("late_records", "count()", "stage", _EVERY),
            "They came after their window had closed.",
            "No row came late in this range.",
        ).span(12),
        listing(
            "Telemetry sources",
            f"""SELECT node, source, argMax(status, time) AS latest, max(time) AS last_heard,
argMax(ifNull(error, ''), time) AS why, hex(node) AS node_key FROM hoplens.telemetry_sources
WHERE $__timeFilter(time) AND {NODE} GROUP BY node, source
ORDER BY latest IN ('ok', 'absent'), last_heard, node, source LIMIT 200""",
            "Failing ones first, then the longest silent.",
            "No hoplens collect host reported in this range.",
        ),
        listing(
            "Lost messages",
            """SELECT time, cause, place, messages FROM hoplens.gaps
WHERE $__timeFilter(time) ORDER BY time DESC LIMIT 100""",
            "Results lack their rows.",
            "No message was lost in this range.",
        ),
        listing(
            "Clock offsets, latest 15 minutes",
            f"""SELECT tap, reference_tap, argMax(offset_ms, time) AS latest_offset_ms,
argMax(error_bound_ms, time) AS within_ms
FROM hoplens.clock_offsets WHERE time {LATEST} GROUP BY ALL ORDER BY tap""",
            "Hops need no common clock. Joins with telemetry do.",
            "It takes two taps that see the same traffic.",
        ),
    )
