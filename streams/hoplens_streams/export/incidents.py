"""Prometheus gauges of the open incidents and the objectives' budgets.

They are read from the store, and by one worker alone. What a worker saw pass would go stale once another
took its partitions, and be missing after a restart.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Final

from clickhouse_connect.driver.exceptions import ClickHouseError
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from urllib3.exceptions import HTTPError

from hoplens_sql.store import Store

MAX_ROWS: Final = 5000
"""Open incidents, and objectives, that are shown."""
_EVERY_S = 5

# While requests flow, an open incident is written every minute. One that is not was left open by workers
# whose state has since been discarded.
_INCIDENTS = f"""
SELECT toString(id) AS incident, scope, cause, hop, service, model AS gen_ai_request_model, node, replicas,
    if(length(replicas) = 1, replicas[1], '') AS replica, ifNull(silenced_until > now(), false) AS silenced,
    isNotNull(acknowledged_by) AS acknowledged
FROM hoplens.incidents_data FINAL
WHERE isNull(end) AND ingested + INTERVAL 30 MINUTE > (
    SELECT max(ingested) FROM (
        SELECT ingested FROM hoplens.requests_data WHERE start <= now() AND kind != 'probe'
        ORDER BY start DESC LIMIT 1
    ) AS newest
)
ORDER BY start DESC LIMIT {MAX_ROWS}"""
# A minute without requests has no row, so a rate is shown only for as long as its window lasts.
_BUDGETS = f"""
SELECT service, model AS gen_ai_request_model, tenant, objective, budget_left, burn_1h AS `1h`,
    if(ingested + INTERVAL 5 MINUTE > now(), burn_5m, NULL) AS `5m`
FROM hoplens.burn_rates_data WHERE ingested + INTERVAL 1 HOUR > now()
ORDER BY time DESC LIMIT 1 BY service, model, tenant, objective LIMIT {MAX_ROWS}"""
_INCIDENT = ("incident", "scope", "cause", "hop", "service", "gen_ai_request_model", "replica", "node")
_OBJECTIVE = ("service", "gen_ai_request_model", "tenant", "objective")

Rows = list[dict[str, Any]]


class IncidentMetrics(Collector):
    """While ClickHouse is away the last reading stays, so that no alert ends for that reason."""

    def __init__(self, store: Store, leads: Callable[[], bool]) -> None:
        self._store, self._leads = store, leads
        self._reading: list[Metric] = []

    def follow(self, stop: threading.Event) -> None:
        """Apart from scrapes, which must be answered whether or not ClickHouse does."""
        while not stop.wait(_EVERY_S if self._reading else 1):
            self.refresh()

    def refresh(self) -> None:
        if not self._leads():
            self._reading = []
            return
        try:
            incidents, budgets = self._store.rows(_INCIDENTS), self._store.rows(_BUDGETS)
        except (ClickHouseError, HTTPError, OSError):
            return
        read = GaugeMetricFamily(
            "hoplens_incidents_read_timestamp_seconds", "When they were read", time.time()
        )
        self._reading = [*_incidents(incidents), *_budgets(budgets), read]

    def collect(self) -> list[Metric]:
        return self._reading if self._leads() else []


def _incidents(rows: Rows) -> Iterator[Metric]:
    opened = GaugeMetricFamily("hoplens_incident_open", "1 for each open incident", labels=_INCIDENT)
    for row in rows:
        opened.add_metric([row[name] or "" for name in _INCIDENT], 1)
    yield opened
    for state in ("silenced", "acknowledged"):
        family = GaugeMetricFamily(f"hoplens_incident_{state}", f"1 if it is {state}", labels=["incident"])
        for row in rows:
            family.add_metric([row["incident"]], float(row[state]))
        yield family
    blamed = GaugeMetricFamily(
        "hoplens_replica_incidents", "Open incidents that blame it", labels=["replica"]
    )
    for replica, count in Counter(replica for row in rows for replica in row["replicas"]).items():
        blamed.add_metric([replica], count)
    yield blamed


def _budgets(rows: Rows) -> Iterator[Metric]:
    left = GaugeMetricFamily("hoplens_budget_left_ratio", "Below 0 it is overspent", labels=_OBJECTIVE)
    burn = GaugeMetricFamily(
        "hoplens_burn_rate", "At 1 the budget just lasts", labels=[*_OBJECTIVE, "window"]
    )
    for row in rows:
        labels = [row[name] for name in _OBJECTIVE]
        if row["budget_left"] is not None:
            left.add_metric(labels, row["budget_left"])
        for window in ("5m", "1h"):
            if row[window] is not None:
                burn.add_metric([*labels, window], row[window])
    yield from (left, burn)
