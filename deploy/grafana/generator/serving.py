"""The dashboards about whether users are served, and by which replicas."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import empty, sql
from deploy.grafana.generator.panels import Panel, board, chart, figure, listing
from deploy.grafana.generator.sql import CHOSEN, PER_S, chosen, lines_by, of_query, quantile

_NO_OBJECTIVES = "No objectives. The site file sets them."
_NO_REPLICAS = "No attempt in this range shows its replica. Behind a gateway that takes a cluster tap."
_FAILED_SHARE = "Of those whose outcome is known."


def _key(name: str) -> str:
    """The value of a variable that selects this row's name, or all if it has none."""
    return f"if({name} IS NULL, '$' || '__all', hex({name})) AS {name}_key"


def _unless_named(*names: str) -> str:
    """A row that names no service, say, is about all of them."""
    return " AND ".join(f"(ifNull({name}, '') = '' OR {chosen(name)})" for name in names)


def _incidents() -> Panel:
    query = f"""SELECT start, end, cause, model, arrayStringConcat(replicas, ', ') AS at_fault, node, summary,
next_step, acknowledged_by, silenced_until, toString(id) AS incident, {_key("node")}, {_key("model")},
toString(toUnixTimestamp64Milli(start) - 600000) AS from_key,
toString(toUnixTimestamp64Milli(ifNull(end, toDateTime64($__toTime, 9))) + 300000) AS to_key
FROM hoplens.incidents
WHERE {sql.OVERLAPS} AND {_unless_named("service", "model", "tenant")} AND {sql.ANY_NODE}
ORDER BY end IS NULL DESC, start DESC LIMIT 100"""
    about = "hoplens explain gives one's evidence, and hoplens packets its packets."
    return listing("Incidents", query, about, "No incident in this range.", drill="hops")


def _figures() -> list[Panel]:
    def total(measure: sql.Measure, streams: bool = False) -> str:
        return sql.of_requests({"value": measure}, {}, streams=streams, timed=False)

    return [
        figure("Requests", "short", total(sql.REQUESTS), "Probes are left out.", empty.REQUESTS),
        figure("TTFT p95", "ms", total(quantile(0.95), True), "Errors are left out.", empty.STREAMS),
        figure(
            "Failed", "percentunit", total(sql.ERRORS.over(sql.KNOWN)), _FAILED_SHARE, "No known outcome."
        ),
        figure(
            "Outcome unknown",
            "percentunit",
            total(sql.UNKNOWN.over(sql.REQUESTS)),
            "They count neither as failed nor as served.",
            empty.REQUESTS,
        ),
    ]


def overview() -> Dashboard:
    models = "model, service, verdict, requests, failed, unknown, ttft_p50_ms, ttft_p95_ms, replicas, "
    models += f"share_of_waits_inferred AS waits_inferred_share, {_key('model')}"
    promises = "* EXCEPT (budget_left), budget_left AS budget_left_share"
    outcomes = {
        "failures": sql.ERRORS.over(sql.KNOWN),
        "outcome unknown": sql.UNKNOWN.over(sql.REQUESTS),
        "client left": sql.ABANDONED.over(sql.REQUESTS),
    }
    burn = f"""SELECT * FROM (SELECT $__timeInterval(time) AS t,
concat(service, model, tenant, ' ', objective) AS series, toFloat64(max(burn_5m)) AS value
FROM hoplens.burn_rates
WHERE $__timeFilter(time) AND {_unless_named("service", "model", "tenant")} GROUP BY ALL) AS steps"""
    return board(
        "overview",
        "Overview and objectives",
        listing(
            "Are users being served? Latest 15 minutes",
            of_query("model_health", models, f"{sql.any_chosen('service')} AND {chosen('model')}"),
            "The worst first. A model links to its replicas.",
            empty.REQUESTS,
        ),
        *_figures(),
        _incidents(),
        chart(
            "TTFT p95 by model",
            "ms",
            sql.request_lines_by("coalesce(model, service)", quantile(0.95), streams=True),
            "Where the model is unknown, its service stands for it.",
            empty.STREAMS,
        ),
        chart(
            "Failed by model",
            "percentunit",
            sql.request_lines_by("coalesce(model, service)", sql.ERRORS.over(sql.KNOWN)),
            _FAILED_SHARE,
            empty.REQUESTS,
        ),
        chart(
            "Requests by model",
            "reqps",
            sql.request_lines_by("coalesce(model, service)", sql.REQUESTS.over(sql.SECONDS)),
            "Counted at their start, once they have ended.",
            empty.REQUESTS,
            stacked=True,
        ),
        chart(
            "TTFT",
            "ms",
            sql.request_lines({name: quantile(q) for name, q in sql.LEVELS.items()}, streams=True),
            "Time to first content of streams.",
            empty.STREAMS,
        ),
        chart("Outcomes", "percentunit", sql.request_lines(outcomes), "Other than ok.", empty.REQUESTS),
        chart(
            "Budget burn",
            "none",
            sql.highest(burn),
            "Over five minutes. At 1 the error budget just lasts.",
            _NO_OBJECTIVES,
        ),
        listing(
            "Objectives",
            of_query("objectives", promises, _unless_named("service", "model", "tenant"), "$__fromTime"),
            "The verdict is for the last hour of the range. Below 0 a budget is overspent.",
            _NO_OBJECTIVES,
        ),
    )


def replicas() -> Dashboard:
    def attempts(value: str) -> str:
        return lines_by("attempts", value, "replica", f"replica IS NOT NULL AND {CHOSEN}", "start")

    return board(
        "replicas",
        "Replicas",
        listing(
            "Beside their peers, latest 15 minutes",
            of_query(
                "replica_health",
                f"*, {_key('replica')}, {_key('node')}",
                chosen("service", "node", "replica", "model"),
            ),
            "By attempts, the worst first. A replica links to its hops and slowest streams.",
            _NO_REPLICAS,
        ),
        chart(
            "TTFT p50 by replica",
            "ms",
            sql.request_lines_by("replica", quantile(0.5), streams=True),
            "The 20 highest at each time.",
            empty.STREAMS,
        ),
        chart(
            "TTFT p95 by replica",
            "ms",
            sql.request_lines_by("replica", quantile(0.95), streams=True),
            "The 20 highest at each time.",
            empty.STREAMS,
        ),
        chart(
            "Gap between chunks by replica",
            "ms",
            sql.request_lines_by("replica", quantile(0.5, "inter_chunk"), streams=True),
            "The median of each stream's mean gap.",
            empty.STREAMS,
        ),
        chart(
            "Failed attempts",
            "percentunit",
            attempts("avg(toFloat32(failed))"),
            "Also those that a retry made good.",
            _NO_REPLICAS,
        ),
        chart("Attempts", "reqps", attempts(f"count() {PER_S}"), "Retries included.", _NO_REPLICAS),
        chart("Mean time in the queue", "ms", attempts("avg(queue_ms)"), "An estimate.", _NO_REPLICAS),
        listing(
            "Failed requests, latest 15 minutes",
            of_query("failed_requests", "*", chosen("service", "replica", "model")),
            "For one, with its attempts and hops: hoplens explain REQUEST.",
            "No request failed, and every outcome is known.",
        ),
        listing(
            "Deploys, restarts and silences",
            of_query(
                "recent_changes", "*", _unless_named("service", "node", "replica", "model"), "$__fromTime"
            ),
            "The latest first.",
            "Nothing changed in this range. Pods come from discovery.",
        ),
    )
