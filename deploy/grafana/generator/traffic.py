"""The dashboards about where requests wait, and who sends them."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import empty, sql
from deploy.grafana.generator.panels import board, chart, listing
from deploy.grafana.generator.sql import (
    CHOSEN,
    LATELY,
    LATEST,
    PER_S,
    SERVICE,
    lines_by,
    quantile,
)
from hoplens_sql.terms import ANSWERED, PARTS, if_answered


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
            f"""SELECT start, toString(id) AS request, node, replica, client_id, request_bytes,
ttft_ms, queue_ms, {", ".join(f"{hop}_ms" for hop in PARTS)}, hex(node) AS node_key,
toString(toUnixTimestamp64Milli(start) - 300000) AS from_key,
toString(toUnixTimestamp64Milli(end) + 300000) AS to_key
FROM hoplens.requests WHERE $__timeFilter(start) AND kind = 'stream' AND {ANSWERED} AND {CHOSEN}
AND toStartOfMinute(start) IN (SELECT toStartOfMinute(minute) FROM hoplens.request_minute_sketches
WHERE minute BETWEEN toStartOfMinute($__fromTime) AND $__toTime AND kind = 'stream' AND {CHOSEN}
GROUP BY minute ORDER BY max(wait_max_ms) DESC LIMIT 22)
ORDER BY ttft_ms DESC LIMIT 20""",
            "For one of them: hoplens explain REQUEST.",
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
quantileExact(0.5)(waited) AS wait_p50_ms, quantileExact(0.95)(waited) AS wait_p95_ms,
quantileExact(0.95)(ttft) AS ttft_p95_ms
FROM (SELECT client_id, service, start, {if_answered("wait_ms")} AS waited, {if_answered("ttft_ms")} AS ttft
FROM hoplens.requests WHERE start {LATEST} AND kind != 'probe' AND {CHOSEN}) AS r
ASOF LEFT JOIN (SELECT client_id, service, start, workload FROM hoplens.sessions WHERE end >= {LATELY}) AS s
ON r.client_id = s.client_id AND r.service = s.service AND r.start >= s.start
GROUP BY type ORDER BY requests DESC""",
            "For a longer range: hoplens sql workload_mix.",
            empty.REQUESTS,
        ),
        listing(
            "Tenants, latest 15 minutes",
            sql.of_query("tenant_usage", "*", sql.chosen("model", "tenant")),
            "The busiest first.",
            empty.REQUESTS,
        ),
        listing(
            "Busiest clients, latest 15 minutes",
            f"""SELECT client_id, service, count() AS requests,
sum(request_bytes) AS ingress_bytes, sum(response_bytes) AS egress_bytes,
avgIf(wait_ms, {ANSWERED}) AS wait_mean_ms
FROM hoplens.requests WHERE start {LATEST} AND kind != 'probe' AND {CHOSEN}
GROUP BY client_id, service ORDER BY requests DESC LIMIT 20""",
            "By number of requests.",
            empty.REQUESTS,
        ),
    )
