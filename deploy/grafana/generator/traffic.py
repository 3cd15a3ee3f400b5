"""The dashboards about requests."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import empty, sql
from deploy.grafana.generator.panels import board, chart, figure, listing
from deploy.grafana.generator.sql import (
    BOTH,
    LATELY,
    LATEST,
    PER_S,
    SERVICE,
    lines_by,
    quantile,
)
from hoplens_sql.terms import PARTS


def _incidents(where: str) -> str:
    return f"""SELECT start, end, cause, hop, node, summary, next_step, toString(id) AS incident,
if(node IS NULL, '$' || '__all', hex(node)) AS node_key,
toString(toUnixTimestamp64Milli(start) - 600000) AS from_key,
toString(toUnixTimestamp64Milli(ifNull(end, toDateTime64($__toTime, 9))) + 300000) AS to_key
FROM hoplens.incidents
WHERE {sql.OVERLAPS} AND {where}
ORDER BY end IS NULL DESC, start DESC LIMIT 100"""


def overview() -> Dashboard:
    def total(measure: sql.Measure, streams: bool = False) -> str:
        return sql.of_requests({"value": measure}, {}, streams=streams, timed=False)

    return board(
        "overview",
        "Overview and objectives",
        figure("Requests", "short", total(sql.REQUESTS), "Probes are left out.", empty.REQUESTS),
        figure("TTFT p95", "ms", total(quantile(0.95), True), "As the client felt it.", empty.STREAMS),
        figure(
            "Gap between chunks p95",
            "ms",
            total(quantile(0.95, "inter_chunk"), True),
            "Of each stream's mean gap.",
            empty.STREAMS,
        ),
        figure(
            "Errors",
            "percentunit",
            total(sql.ERRORS.over(sql.REQUESTS)),
            "5xx, 429, gRPC errors and broken answers. Under TLS only the last show.",
            empty.REQUESTS,
        ),
        listing(
            "Incidents",
            _incidents(f"(service IS NULL OR {SERVICE}) AND {sql.ANY_NODE}"),
            "hoplens explain gives the evidence for one.",
            "No incident in this range.",
            drill="hops",
        ),
        chart(
            "TTFT",
            "ms",
            sql.request_lines({name: quantile(q) for name, q in sql.LEVELS.items()}, streams=True),
            "Time to first content of streams.",
            empty.STREAMS,
        ),
        chart(
            "TTFT p95 by node",
            "ms",
            sql.request_lines_by("node", quantile(0.95), streams=True),
            "The 20 highest at each time.",
            empty.STREAMS,
        ),
        chart(
            "Requests by service",
            "reqps",
            sql.request_lines_by("service", sql.REQUESTS.over(sql.SECONDS)),
            "Counted at their start, once they have ended.",
            empty.REQUESTS,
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
            "Under TLS only broken answers show as errors.",
            empty.REQUESTS,
        ),
        chart(
            "Gap between chunks",
            "ms",
            sql.request_lines(
                {name: quantile(q, "inter_chunk") for name, q in sql.LEVELS.items()}, streams=True
            ),
            "Of each stream's mean gap.",
            empty.STREAMS,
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


def hops() -> Dashboard:
    means = {hop: sql.hop_mean(hop) for hop in PARTS}
    tails = {hop: quantile(0.95, hop) for hop in PARTS if hop != "upload"}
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
            empty.STREAMS,
            stacked=True,
        ).span(12),
        chart(
            "p95 of each hop",
            "ms",
            sql.request_lines(tails, streams=True),
            "Of streams. Quantiles do not add up.",
            empty.STREAMS,
        ).span(12),
        chart(
            "Client network p95 by service",
            "ms",
            sql.request_lines_by("service", quantile(0.95, "client_network")),
            "Round trip from the outermost tap to the client.",
            empty.REQUESTS,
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
            empty.STREAMS,
        ),
        listing(
            "Nodes",
            sql.of_requests(by_node, {"node": "node", "node_key": "hex(node)"}, streams=True, timed=False)
            + " ORDER BY ttft_p95_ms DESC LIMIT 100",
            "Streams, the slowest node first.",
            empty.STREAMS,
        ),
        listing(
            "Slowest streams",
            f"""SELECT start, toString(id) AS request, node, client_id, request_bytes, ttft_ms,
{", ".join(f"{hop}_ms" for hop in PARTS)}, hex(node) AS node_key,
toString(toUnixTimestamp64Milli(start) - 300000) AS from_key,
toString(toUnixTimestamp64Milli(end) + 300000) AS to_key
FROM hoplens.requests WHERE $__timeFilter(start) AND kind = 'stream' AND {BOTH}
AND toStartOfMinute(start) IN (SELECT toStartOfMinute(minute) FROM hoplens.request_minute_sketches
WHERE minute BETWEEN toStartOfMinute($__fromTime) AND $__toTime AND kind = 'stream' AND {BOTH}
GROUP BY minute ORDER BY max(wait_max_ms) DESC LIMIT 22)
ORDER BY ttft_ms DESC LIMIT 20""",
            "For one of them: hoplens sql slow_request -p id=REQUEST.",
            empty.STREAMS,
        ),
    )


def workloads() -> Dashboard:
    def by_type(value: str) -> str:
        return lines_by("sessions", value, "workload", SERVICE, "opened")

    about = "Sessions count whole at their beginning, and span nodes."
    return board(
        "workloads",
        "Workloads",
        chart(
            "New sessions",
            "short",
            by_type(f"60 * count() {PER_S}"),
            "A minute, by type.",
            empty.SESSIONS,
            stacked=True,
        ),
        chart(
            "Their requests", "reqps", by_type(f"sum(requests) {PER_S}"), about, empty.SESSIONS, stacked=True
        ),
        chart(
            "Their bytes, users and agents",
            "Bps",
            lines_by("sessions", f"sum(ingress_bytes + egress_bytes) {PER_S}", "actor", SERVICE, "opened"),
            about,
            empty.SESSIONS,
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
            empty.SESSIONS,
        ),
        listing(
            "Latency by type, latest 15 minutes",
            f"""SELECT if(s.workload = '', 'unknown', s.workload) AS type, count() AS requests,
quantileExact(0.5)(wait_ms) AS wait_p50_ms, quantileExact(0.95)(wait_ms) AS wait_p95_ms,
quantileExact(0.95)(ttft_ms) AS ttft_p95_ms
FROM (SELECT client_id, service, start, wait_ms, ttft_ms FROM hoplens.requests
WHERE start {LATEST} AND kind != 'probe' AND {BOTH}) AS r
ASOF LEFT JOIN (SELECT client_id, service, start, workload FROM hoplens.sessions WHERE end >= {LATELY}) AS s
ON r.client_id = s.client_id AND r.service = s.service AND r.start >= s.start
GROUP BY type ORDER BY requests DESC""",
            "For a longer range: hoplens sql workload_mix.",
            empty.REQUESTS,
        ),
        listing(
            "Busiest clients, latest 15 minutes",
            f"""SELECT client_id, service, count() AS requests,
sum(request_bytes) AS ingress_bytes, sum(response_bytes) AS egress_bytes, avg(wait_ms) AS wait_mean_ms
FROM hoplens.requests WHERE start {LATEST} AND kind != 'probe' AND {BOTH}
GROUP BY client_id, service ORDER BY requests DESC LIMIT 20""",
            "By number of requests.",
            empty.REQUESTS,
        ),
    )
