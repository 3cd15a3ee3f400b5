"""Turning a provisioned query into SQL, as Grafana and its ClickHouse plugin (4.20) do."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "deploy/grafana"
# Grafana rounds a panel's step to the nearest of these.
_STEPS = (10, 15, 20, 30, 60, 120, 300, 600, 900, 1200, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)


def boards():
    return [json.loads(path.read_text()) for path in sorted(FOLDER.glob("dashboards/*.json"))]


def rules():
    (group,) = json.loads((FOLDER / "provisioning/alerting/hoplens.json").read_text())["groups"]
    return group["rules"]


def all_queries():
    """Each distinct query of a panel, variable, annotation or rule, by a name for it."""
    found = {rule["data"][0]["model"]["rawSql"]: f"Alert: {rule['title']}" for rule in rules()}
    for board in boards():
        found |= {p["targets"][0]["rawSql"]: f"{board['title']}: {p['title']}" for p in board["panels"]}
        found |= {v["query"]: f"Variable: {v['name']}" for v in board["templating"]["list"]}
        found |= {a["target"]["rawSql"]: f"Annotation: {a['name']}" for a in board["annotations"]["list"]}
    return {name: sql for sql, name in found.items()}


def expand(sql, since_s, until_s, *, step_s=None, points=200, **variables):
    """A variable that is not given is All."""
    step_s = step_s or min(_STEPS, key=lambda step: abs(step - (until_s - since_s) / points))
    sql = _macro(sql, "conditionalAll", lambda test, name: test if name.lstrip(" $") in variables else "1=1")
    for name, values in variables.items():
        quoted = ",".join("'" + value.replace("'", "\\'") + "'" for value in values)
        sql = sql.replace(f"${{{name}:singlequote}}", quoted)
    since, until = f"toDateTime({since_s})", f"toDateTime({until_s})"
    sql = _macro(sql, "timeFilter", lambda column: f"{column} >= {since} AND {column} <= {until}")
    sql = _macro(
        sql, "timeInterval", lambda c: f"toStartOfInterval(toDateTime({c}), INTERVAL {step_s} second)"
    )
    sql = sql.replace("$__fromTime", since).replace("$__toTime", until).replace("$__interval_s", str(step_s))
    assert not re.search(r"\$[{\w]", sql), sql
    return sql


def _macro(sql, name, expansion):
    """Its arguments end at the commas that are in no further parentheses."""
    opening = f"$__{name}("
    while (start := sql.rfind(opening)) >= 0:
        arguments, depth, at = [""], 1, start + len(opening)
        while depth := depth + {"(": 1, ")": -1}.get(sql[at], 0):
            if sql[at] == "," and depth == 1:
                arguments.append("")
            else:
                arguments[-1] += sql[at]
            at += 1
        sql = sql[:start] + expansion(*arguments) + sql[at + 1 :]
    return sql
