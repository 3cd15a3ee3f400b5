"""Telemetry from a server with Prometheus's query API: a span of the past, or all that comes.

An instant query for a range vector gives the samples as they were stored, with the times of their scrapes.
`query_range` would repeat and move them to fit its steps.
"""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from hoplens_collectors.http_client import StatusError, TooLargeError, request
from hoplens_collectors.sampling import text_file
from hoplens_collectors.sampling.prometheus import parse_value
from hoplens_collectors.sampling.rows import Row
from hoplens_collectors.telemetry.exporters import Exporters, nothing_known
from hoplens_collectors.telemetry.nodes import NodeNames
from hoplens_collectors.telemetry.targets import UNAME, Found, Origin, Series, Target
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.site import Site
from hoplens_schemas.site.telemetry import Server

TIMEOUT_S = 60
LEAD_NS = 120 * SECOND
"""How much earlier than a span to begin: its first request needs a sample before it, and that one more."""
_WINDOW_NS = 300 * SECOND
_FORGET_NS = 900 * SECOND
_FORM = {"Content-Type": "application/x-www-form-urlencoded"}
_log = logging.getLogger(__name__)

_Samples = dict[int, dict[Series, float | None]]


class PrometheusReader:
    """Reads spans that follow each other. Raises OSError with the cause."""

    def __init__(self, url: str, site: Site, nodes: NodeNames, timeout_s: float = TIMEOUT_S) -> None:
        self._settings = site.telemetry
        access = site.telemetry.prometheus
        self._server = Server(url=url, token_file=access.token_file, ca_file=access.ca_file)
        self._timeout_s = timeout_s
        self._nodes = nodes
        exporters = Exporters(site.telemetry, "")
        self._wanted = exporters.wanted | {UNAME: UNAME}
        self._telling = {name for exporter in exporters.each for name in exporter.names}
        self._targets: dict[Origin, Target] = {}
        self._samples = 0

    def known_names(self, start_ns: int, end_ns: int) -> list[str]:
        query = {"start": start_ns // SECOND, "end": end_ns // SECOND + 1}
        names = self._ask("label/__name__/values", query)
        if not any(self._wanted.get(name) in self._telling for name in names):
            raise OSError(nothing_known(names) if names else "it holds no metrics of that time")
        return [name for name in names if name in self._wanted]

    def rows(self, names: Sequence[str], start_ns: int, end_ns: int) -> Found:
        """Of the scrapes after `start_ns` and up to `end_ns`. A row's node is empty if no label tells it."""
        self._samples = 0
        for low in range(start_ns, end_ns, _WINDOW_NS):
            found: dict[Origin, _Samples] = defaultdict(lambda: defaultdict(dict))
            self._gather(found, names, low // MILLISECOND, min(low + _WINDOW_NS, end_ns) // MILLISECOND)
            for origin, scrapes in found.items():
                target = self._targets.get(origin) or self._targets.setdefault(
                    origin, self._target(origin, scrapes)
                )
                for time_ms in sorted(scrapes):
                    yield from target.add(time_ms * MILLISECOND, scrapes[time_ms])
                yield from target.flush()
            self._targets = {key: t for key, t in self._targets.items() if t.time_ns > low - _FORGET_NS}

    def _target(self, origin: Origin, scrapes: _Samples) -> Target:
        unames = (s.labels.get("nodename", "") for some in scrapes.values() for s in some if s.name == UNAME)
        node = origin.node(self._nodes, next(unames, ""))
        target = Target(self._settings, node, origin, node)
        target.replica = self._nodes.pod_at(origin.address)
        return target

    def _gather(self, found: dict[Origin, _Samples], names: Sequence[str], low_ms: int, high_ms: int) -> None:
        """A question whose answer is too large is asked in halves."""
        matchers = [f"__name__=~{json.dumps('|'.join(names))}", self._settings.prometheus.select]
        query = f"{{{','.join(filter(None, matchers))}}}[{math.ceil((high_ms - low_ms) / 1000) + 1}s]"
        try:
            result = self._ask("query", {"query": query, "time": f"{high_ms / 1000:.3f}"}, post=True)
        except TooLargeError as error:
            if len(names) > 1:
                halves = [(names[start::2], low_ms, high_ms) for start in (0, 1)]
            elif high_ms - low_ms > 2000:
                halves = [(names, low_ms, middle := (low_ms + high_ms) // 2), (names, middle, high_ms)]
            else:
                raise OSError(f"{error} of {names[0]}: narrow it with telemetry.prometheus.select") from None
            for half in halves:
                self._gather(found, *half)
            return
        try:
            for one in result["result"]:
                self._add(found, one["metric"], one.get("values", ()), low_ms, high_ms)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise OSError(f"its answer is not a range vector: {error!r:.80}") from None
        if self._samples > text_file.MAX_SAMPLES:
            limit = f"over {text_file.MAX_SAMPLES:,} samples"
            raise OSError(f"{limit}; shorten the span, or narrow it with telemetry.prometheus.select")

    def _add(
        self, found: dict[Origin, _Samples], labels: Row, values: Any, low_ms: int, high_ms: int
    ) -> None:
        name = self._wanted[labels.pop("__name__")]
        series = Series(name, labels, Origin.of(labels))
        for seconds, value in values:
            # Versions differ in whether a range includes its start.
            if low_ms < (time_ms := round(seconds * 1000)) <= high_ms:
                found[series.origin][time_ms][series] = parse_value(value)
                self._samples += 1

    def _ask(self, path: str, query: dict[str, Any], *, post: bool = False) -> Any:
        text, path = urlencode(query), f"/api/v1/{path}"
        try:
            if post:
                answer = request(self._server, self._timeout_s, "POST", path, text.encode(), _FORM)
            else:
                answer = request(self._server, self._timeout_s, "GET", f"{path}?{text}")
            return json.loads(answer)["data"] or []
        except StatusError as error:
            if b"too many samples" in error.body:
                raise TooLargeError("it would load too many samples") from None
            cause = re.search(rb'"error":\s*"((?:[^"\\]|\\.){1,200})', error.body)
            hint = "; expected the address of a Prometheus, without a path such as /metrics" * (
                error.status == 404
            )
            raise OSError(
                f"{error}: {cause[1].decode(errors='replace')}" if cause else f"{error}{hint}"
            ) from None
        except (ValueError, LookupError, TypeError):
            raise OSError(f"its answer is not that of Prometheus's API: {answer[:60]!r}") from None
