"""Starting and stopping a worker's exports."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from prometheus_client import REGISTRY

from hoplens_schemas.record import Batch
from hoplens_sql.store import Store
from hoplens_streams.export.incidents import IncidentMetrics
from hoplens_streams.export.requests import RequestMetrics

_LAST_READING_S = 2


@contextmanager
def request_exporters(traces_url: str | None, share: float) -> Iterator[list[Callable[[Batch], None]]]:
    with ExitStack() as stack:
        REGISTRY.register(metrics := RequestMetrics())
        stack.callback(REGISTRY.unregister, metrics)
        exporters: list[Callable[[Batch], None]] = [metrics.add]
        if traces_url:
            from hoplens_streams.export.otlp import Traces

            traces = Traces(traces_url, share)
            stack.callback(traces.close)
            exporters.append(traces.add)
        yield exporters


@contextmanager
def incident_gauges(store: Store, leads: Callable[[], bool]) -> Iterator[None]:
    gauges, stop = IncidentMetrics(store, leads), threading.Event()
    reader = threading.Thread(target=gauges.follow, args=[stop], name="gauges", daemon=True)
    REGISTRY.register(gauges)
    reader.start()
    try:
        yield
    finally:
        stop.set()
        reader.join(_LAST_READING_S)
        REGISTRY.unregister(gauges)
