"""Alert rules, in the form of Grafana's file provisioning."""

from grafana_foundation_sdk.builders import alerting, expr
from grafana_foundation_sdk.models.alerting import RelativeTimeRange

from deploy.grafana.generator.panels import SOURCE, Sql
from deploy.grafana.generator.sql import OVERLAPS

# The compose file puts the runbook where Grafana serves it.
_RUNBOOK = "{{ externalURL }}public/docs/runbook.md#"
# An alert lasts this long after its last sign, so that someone sees it.
_LOOK_BACK_S = 300


def _silenced(cause: str, what: str = "1") -> str:
    """A rule that fires before the incident does must not page once that is silenced."""
    return (
        f"SELECT {what} FROM hoplens.incidents "
        f"WHERE cause = '{cause}' AND silenced_until > $__toTime AND {OVERLAPS}"
    )


def provisioning() -> dict[str, object]:
    rules = [
        _rule(
            "incident",
            "Incident",
            "{{ $labels.cause }} on {{ $labels.nodes }}: hoplens explain {{ $labels.incident }}",
            "{{ $labels.cause }}",
            f"""SELECT toString(id) AS incident, toString(scope) AS scope, toString(cause) AS cause,
coalesce(toString(node), if(empty(incidents.nodes), toString(service), 'several nodes'), 'no node') AS nodes,
arrayStringConcat(incidents.replicas, ', ') AS replicas, ifNull(toString(incidents.model), '') AS model,
1 AS value FROM hoplens.incidents
WHERE {OVERLAPS} AND ifNull(silenced_until <= $__toTime, true)""",
            0,
        ),
        _rule(
            "xid",
            "GPU error",
            "XID {{ $labels.code }} on {{ $labels.node }}: {{ $labels.action }}",
            "xid",
            f"""SELECT node, uuid, toString(xid) AS code, action, count() AS value FROM hoplens.gpu_events
WHERE $__timeFilter(time) AND onset_known AND action != 'none'
AND node NOT IN ({_silenced("xid", "arrayJoin(nodes)")}) GROUP BY ALL""",
            0,
        ),
        _rule(
            "tap-loss",
            "A tap loses frames",
            "The tap {{ $labels.tap }} loses over 1% of its frames",
            "lossy_tap",
            f"""SELECT tap, sum(dropped) / greatest(sum(frames + dropped), 1) AS value FROM hoplens.captures
WHERE $__timeFilter(time) AND 1 NOT IN ({_silenced("lossy_tap")}) GROUP BY tap""",
            0.01,
        ),
        _rule(
            "gaps",
            "Messages were lost",
            "Rows of {{ $labels.place }} are missing: messages were lost, or its tap was not watched",
            "dead_collector",
            f"""SELECT place, count() AS value FROM hoplens.gaps
WHERE $__timeFilter(time) AND 1 NOT IN ({_silenced("dead_collector")}) GROUP BY place""",
            0,
        ),
        # No incident can say this: the workers, which open them, may be what stopped.
        _rule(
            "silence",
            "Nothing is stored",
            "No tap's or host's rows for five minutes: run hoplens doctor",
            "dead_collector",
            """SELECT toUInt8(sum(n) = 0) AS value FROM (
SELECT count() AS n FROM hoplens.captures_data WHERE $__timeFilter(time)
UNION ALL SELECT count() FROM hoplens.host_samples_data WHERE $__timeFilter(time)) AS stored""",
            0,
        ),
    ]
    group = {"orgId": 1, "name": "hoplens", "folder": "hoplens", "interval": "30s", "rules": rules}
    return {"apiVersion": 1, "groups": [group]}


def _rule(uid: str, title: str, summary: str, section: str, sql: str, above: float) -> dict[str, object]:
    """It fires for each row whose one number is over `above`. The row's text columns are its labels."""
    evaluator = expr.ExprTypeThresholdConditionsEvaluator().type("gt").params([above])
    threshold = expr.TypeThreshold().ref_id("B").expression("A")
    threshold.conditions([expr.ExprTypeThresholdConditions().evaluator(evaluator)])
    rule = (
        (
            alerting.Rule(title)
            .uid(f"hoplens-{uid}")
            .with_query(
                alerting.Query("A")
                .datasource_uid(SOURCE.uid)
                .relative_time_range(RelativeTimeRange(_LOOK_BACK_S, 0))
                .model(Sql(sql))
            )
            .with_query(alerting.Query("B").datasource_uid("__expr__").model(threshold))
            .condition("B")
            .for_val("0s")
            .no_data_state("OK")
            .exec_err_state("Error")
            .annotations({"summary": summary, "runbook_url": _RUNBOOK + section})
        )
        .build()
        .to_json()
    )
    # In a file, the group says where the rule belongs.
    placed = ("folderUID", "orgID", "ruleGroup")
    return {"uid": rule["uid"]} | {key: value for key, value in rule.items() if key not in placed}
