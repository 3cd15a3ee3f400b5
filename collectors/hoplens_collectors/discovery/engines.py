"""Scraping the metrics of every engine that discovery finds."""

import logging
import random
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from prometheus_client import Gauge

from hoplens_collectors.discovery.objects import Pod
from hoplens_collectors.sampling.rows import Rows
from hoplens_collectors.telemetry.exporters import Endpoint
from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.site.telemetry import Scrape, Telemetry
from hoplens_schemas.site.values import join_endpoint

SCRAPES_PER_S = 50
"""With more engines than that allows, each is scraped less often."""
_THREADS = 16
_AFTER_FAILURE_S = 30

_ENGINES = Gauge("hoplens_discovery_engines", "Engines, by whether their last scrape gave rows", ["scraped"])
_log = logging.getLogger(__name__)


@dataclass
class _Target:
    scrape: Endpoint
    due: float
    running: Future[Rows] | None = None
    failing: bool = False


class Engines:
    def __init__(self, settings: Telemetry, interval_s: float) -> None:
        self._settings, self._interval_s = settings, interval_s
        self._targets: dict[tuple[str, str | None, str], _Target] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "scrape")

    def rows(self, pods: Iterable[Pod]) -> Rows:
        """Start the scrapes that are due, and return the rows of those that have ended. It never waits."""
        now, rows = time.monotonic(), []
        wanted = {(pod.name, pod.uid, url): pod for pod in pods if (url := _url(pod))}
        interval_s = max(self._interval_s, len(wanted) / SCRAPES_PER_S)
        before, self._targets = self._targets, {}
        for key, pod in wanted.items():
            # A pod that has never been ready is still loading its model.
            if (target := before.get(key)) is None and pod.state == "ready":
                scrape = Endpoint(pod.name, Scrape(url=key[2], port=pod.software.port), self._settings)
                target = _Target(scrape, now + random.uniform(0, interval_s))
            if target is not None:
                self._targets[key] = target
                rows += self._step(target, pod, now, interval_s)
        failing = sum(target.failing for target in self._targets.values())
        _ENGINES.labels("false").set(failing)
        _ENGINES.labels("true").set(len(self._targets) - failing)
        return rows

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _step(self, target: _Target, pod: Pod, now: float, interval_s: float) -> Rows:
        rows: Rows = []
        if target.running and target.running.done():
            done, target.running = target.running, None
            if error := done.exception():
                if not target.failing and pod.state == "ready":
                    _log.warning("%s: no engine metrics: %s", pod.name, error or "no answer in time")
                target.due = now + max(_AFTER_FAILURE_S, interval_s)
            else:
                own = {"node": pod.node, "replica": pod.name}
                # A pod may speak only for its engine, not for its node's GPUs or ports.
                rows = [(record, row | own) for record, row in done.result() if record is ENGINE_SAMPLES]
            target.failing = error is not None
        if target.running is None and now >= target.due:
            target.due, target.running = now + interval_s, self._threads.submit(target.scrape)
        return rows


def _url(pod: Pod) -> str | None:
    if not (pod.software.metrics and pod.address and pod.node) or pod.end is not None:
        return None
    port, path = pod.software.metrics
    return f"http://{join_endpoint(pod.address, port)}{path}"
