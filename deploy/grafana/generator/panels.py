"""Panels and dashboards, as every board here has them."""

from dataclasses import dataclass

from grafana_foundation_sdk.builders import common, dashboard, stat, table, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

from deploy.grafana.generator.sql import ANY_NODE, NODE, OVERLAPS
from hoplens_sql.library import NAMES

SOURCE = models.DataSourceRef("grafana-clickhouse-datasource", "hoplens")
POINTS = 200
# A table's column gets its unit from the end of its name.
_UNITS = {"_ms": "ms", "_us": "µs", "_s": "s", "_bytes": "bytes", "_share": "percentunit"}
_INCIDENTS = f"""SELECT start AS time, ifNull(end, $__toTime) AS timeEnd, toString(cause) AS title,
encodeXMLComponent(concat(summary, ' ', next_step)) AS text FROM hoplens.incidents
WHERE {OVERLAPS}
AND {ANY_NODE}
ORDER BY start DESC LIMIT 200"""
_JOBS = f"""SELECT start AS time, 'Job started' AS title,
encodeXMLComponent(concat(id, ' ', ifNull(name, ''), ' on ', node)) AS text FROM hoplens.jobs
WHERE $__timeFilter(start) AND {NODE} ORDER BY start DESC LIMIT 200"""
_DEPLOYS = """SELECT time, 'Deploy' AS title,
encodeXMLComponent(concat(ifNull(workload, replica), ' to ', ifNull(version, 'a new version'))) AS text
FROM hoplens.pod_events WHERE $__timeFilter(time) AND event = 'rollout' ORDER BY time DESC LIMIT 200"""
_SILENCES = f"""SELECT start AS time, end AS timeEnd, 'Silence' AS title,
encodeXMLComponent(concat(covers, ' by ', who, ': ', why)) AS text FROM hoplens.incident_silences
WHERE {OVERLAPS} ORDER BY start DESC LIMIT 200"""
_UNWATCHED = f"""SELECT assumeNotNull(start) AS time, assumeNotNull(end) AS timeEnd, 'Not watched' AS title,
encodeXMLComponent(concat('tap ', assumeNotNull(tap))) AS text FROM hoplens.gaps
WHERE tap IS NOT NULL AND {OVERLAPS} ORDER BY start DESC LIMIT 200"""
_ANNOTATIONS = (
    ("Incidents", "red", _INCIDENTS),
    ("Deploys", "green", _DEPLOYS),
    ("Silences", "purple", _SILENCES),
    ("Not watched", "gray", _UNWATCHED),
    ("Jobs", "blue", _JOBS),
)

Panel = timeseries.Panel | table.Panel | stat.Panel


@dataclass
class Sql(Dataquery, Builder["Sql"]):
    """A query of the ClickHouse plugin, for which the SDK has no builder."""

    text: str
    timed: bool = False

    def build(self) -> "Sql":
        return self

    def to_json(self) -> dict[str, object]:
        kind = {"queryType": "timeseries", "format": 0} if self.timed else {"queryType": "table", "format": 1}
        return {"refId": "A", "datasource": SOURCE, "editorType": "sql", "rawSql": self.text} | kind


def chart(title: str, unit: str, sql: str, about: str, empty: str, *, stacked: bool = False) -> Panel:
    """`empty` is shown where there is no data, and says what would bring some."""
    panel = timeseries.Panel().span(8).height(8).unit(unit).min(0).no_value(empty)
    panel.legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(60)
    if "series" in sql:
        panel.display_name("${__field.labels.series}")
    return _filled(panel, title, about, Sql(sql, timed=True))


def figure(title: str, unit: str, sql: str, about: str, empty: str) -> Panel:
    panel = (
        stat.Panel().span(6).height(4).unit(unit).no_value(empty).color_mode(options.BigValueColorMode.NONE)
    )
    return _filled(panel, title, about, Sql(sql))


def listing(title: str, sql: str, about: str, empty: str, *, drill: str = "gpu") -> Panel:
    """With a column `node_key`, the column `node` links to the dashboard `drill` for that node.

    In the same way a model links to its replicas, and a replica to its hops.
    """
    panel = table.Panel().span(24).height(8).no_value(empty)
    # An unknown cell is not an empty table.
    panel.override_by_regexp(".*", [models.DynamicConfigValue("noValue", "-")])
    for ending, unit in _UNITS.items():
        if ending in sql:
            panel.override_by_regexp(f".*{ending}$", [models.DynamicConfigValue("unit", unit)])
    for name, target in {"node": drill, "model": "replicas", "replica": "hops"}.items():
        if f"{name}_key" not in sql:
            continue
        span = (
            "from=${__data.fields.from_key}&to=${__data.fields.to_key}"
            if "from_key" in sql
            else "${__url_time_range}"
        )
        url = f"/d/hoplens-{target}?{span}&var-{name}=${{__data.fields.{name}_key}}"
        links = models.DynamicConfigValue("links", [{"title": f"This {name}", "url": url}])
        panel.override_by_name(name, [links])
    if "_key" in sql:
        panel.override_by_regexp(".*_key$", [models.DynamicConfigValue("custom.hidden", True)])
    return _filled(panel, title, about, Sql(sql))


def _filled(panel: Panel, title: str, about: str, query: Sql) -> Panel:
    panel.title(title).description(about).datasource(SOURCE).max_data_points(POINTS).interval("10s")
    return panel.with_target(query)


def board(uid: str, title: str, *panels: Panel) -> models.Dashboard:
    built = (
        dashboard.Dashboard(title)
        .uid(f"hoplens-{uid}")
        .tags(["hoplens"])
        .readonly()
        .time("now-1h", "now")
        .refresh("1m")
        .timezone("utc")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("hoplens")
            .type(models.DashboardLinkType.DASHBOARDS)
            .tags(["hoplens"])
            .include_vars(True)
            .keep_time(True)
        )
    )
    for name in NAMES:
        samples = {"host_samples_data": "time", "gpu_samples_data": "time"} if name == "node" else {}
        built.with_variable(_variable(name, {"request_minutes_data": "minute"} | samples))
    for name, colour, sql in _ANNOTATIONS:
        built.annotation(
            dashboard.AnnotationQuery().name(name).datasource(SOURCE).icon_color(colour).target(Sql(sql))
        )
    for number, panel in enumerate(panels, start=1):
        built.with_panel(panel.id(number))
    return built.build()


def _variable(name: str, tables: dict[str, str]) -> dashboard.QueryVariable:
    """The plugin takes the first column as the value and the second as what is shown."""
    names = " UNION ALL ".join(
        f"SELECT DISTINCT {name} FROM hoplens.{source} WHERE {time} BETWEEN $__fromTime - 60 AND $__toTime"
        for source, time in tables.items()
    )
    return (
        dashboard.QueryVariable(name)
        .datasource(SOURCE)
        .query(
            f"SELECT DISTINCT hex({name}) AS value, toString({name}) AS text FROM ({names}) AS names "
            f"WHERE {name} != '' ORDER BY text"
        )
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .allow_custom_value(False)
        .current(models.VariableOption(selected=True, text=["All"], value=["$__all"]))
    )
