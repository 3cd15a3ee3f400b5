"""What an inference engine says of its cache and its queue, and the client that fills them."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

import numpy as np

from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_streams.columns import floats
from hoplens_streams.detect.causes.family import Cause, Family, level, rate
from hoplens_streams.detect.causes.load import not_from_demand
from hoplens_streams.detect.incidents.scene import Alarm, Scene
from hoplens_streams.detect.signals import STEP_S
from hoplens_streams.detect.windows.rows import Samples, SignalTable

_BUSY = ("gpu_utilization", "tensor_active")

_CAUSES = (
    Cause("kv_thrash", 150, "Give the KV cache more memory, or admit fewer or shorter sequences at once."),
    Cause(
        "noisy_tenant", 300, "Limit that client's rate, or give it replicas of its own.", load=True, doubt=0.2
    ),
    Cause(
        "engine_queueing",
        320,
        "Check the engine's batch limits and the load balancer's spread, or add replicas.",
        load=True,
        doubt=0.2,
    ),
)

_SIGNALS = (
    level("preemptions", "kv_thrash", "the engine preempts requests at", "/s", 0.05),
    level("kv_cache", "kv_thrash", "the KV cache's use is", "ratio", 0.5, "confirms"),
    level("queue_time", "engine_queueing", "requests queue in the engine for", "ms", 50, "explains"),
    level(
        "queue_share",
        "engine_queueing",
        "the share of a request's time in the queue is",
        "ratio",
        0.45,
        "confirms",
        steps=2,
        chance=0.0005,
    ),
    level("waiting", "engine_queueing", "the engine's queue holds", "", 0.9, "explains"),
    level("top_client", "noisy_tenant", "client {note} sends", "bytes/s", 1000, "confirms", steps=10),
)


def _engines(rows: SignalTable) -> Iterator[Samples]:
    yield rows.read("preemptions", rate(rows.table, "preemptions"))
    queued, whole = floats(rows.table, "queue_ms"), floats(rows.table, "request_ms")
    yield rows.read("queue_share", queued / np.where(whole > 0, whole, np.nan))
    for name, column in (("kv_cache", "kv_cache_usage"), ("queue_time", "queue_ms"), ("waiting", "waiting")):
        yield rows.read(name, floats(rows.table, column))


def _top_clients(rows: SignalTable) -> Iterator[Samples]:
    """The bytes per second of each node's heaviest client."""
    rates = rows.sum_by(floats(rows.table, "request_bytes"), "node", "client_id") / STEP_S
    yield rows.read("top_client", rates, note="client_id")


def _gpu_no_busier(alarm: Alarm, scene: Scene) -> bool:
    return not scene.on(alarm.node, *_BUSY) and not_from_demand(alarm, scene)


def _one_client_fills_the_gpu(alarm: Alarm, scene: Scene) -> bool:
    ((_, count),) = Counter(sign.note for sign in alarm.signs[-8:]).most_common(1)
    return count >= 6 and bool(scene.on(alarm.node, *_BUSY))


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {ENGINE_SAMPLES: _engines, REQUEST_TIMINGS: _top_clients},
    {"queue_share": _gpu_no_busier, "top_client": _one_client_fills_the_gpu, "kv_cache": not_from_demand},
)
