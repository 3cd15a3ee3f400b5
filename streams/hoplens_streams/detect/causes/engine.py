"""What an inference engine says of its cache and its queue, and the client that fills them."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

import numpy as np

from hoplens_schemas.records.engines import ENGINE_SAMPLES
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_streams.columns import floats
from hoplens_streams.detect.causes.family import Cause, Family, level, rate
from hoplens_streams.detect.causes.gpu import is_busier
from hoplens_streams.detect.causes.load import follows_prompts, is_overloaded, is_surging, not_from_demand
from hoplens_streams.detect.incidents.scene import Alarm, Scene
from hoplens_streams.detect.signals import STEP_S, Floats, Signal, time_of
from hoplens_streams.detect.windows.rows import Labels, Samples, SignalTable
from hoplens_streams.hashing import mix

_FULL = 0.88
_STANDING_S = 60
_BUSY_MS, _LEAST_QUEUE_MS = 1500, 250
_SLOWEST_BYTES_PER_MS = 20
"""Of prefill on a GPU, for prompts of which nothing better is known."""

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
    Signal("busy_with_prompts", "fact"),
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


def _is_crowded(node: str, scene: Scene) -> bool:
    """Whether more demand makes its peers queue too. That is an overload, and no fault of the node."""
    peers = {scene.replica(name).node for group in scene.groups_on(node) for name in scene.members(group)}
    queueing = [own for own in peers - {node} if scene.on(own, "queue_share")]
    return is_overloaded(node, scene) or (
        is_surging(node, scene) and 3 * len(queueing) >= max(len(peers) - 1, 1)
    )


def _queues_in_vain(alarm: Alarm, scene: Scene) -> bool:
    """Whether requests queue although nothing shows more work than usual. A long prompt makes a queue too."""
    loads = [scene.replica(name).load for name in scene.replicas_on(alarm.node)]
    # Only streams show what their prompts took.
    hidden = bool(loads) and not any(streams for _, streams, *_ in loads)
    explained = hidden or follows_prompts(alarm, scene)
    return not (explained or is_busier(alarm.node, scene) or _is_crowded(alarm.node, scene))


def busy_with_prompts(samples: Samples, usual: Floats, labels: Labels) -> Samples:
    """The steps in which a replica spent much time on prompts, and no more than their sizes explain."""
    rows = np.flatnonzero(samples["signal"] == labels.ranks["prefill"])
    windows = mix(samples["step"][rows], labels.hashes(samples["subject"][rows]))
    _, firsts, window = np.unique(windows, return_index=True, return_inverse=True)
    most = np.where(np.isnan(usual[rows]), samples["size"][rows] / _SLOWEST_BYTES_PER_MS, usual[rows])
    spent = np.bincount(window, np.minimum(samples["value"][rows], most).round())
    facts = samples.take(rows[firsts])
    facts["signal"] = labels.ranks["busy_with_prompts"]
    facts["at"] = time_of(facts["step"])
    facts["value"] = spent
    return facts.compress(spent >= _BUSY_MS)


def _queue_is_the_cause(alarm: Alarm, scene: Scene) -> bool:
    if any(own.firing for own in scene.on(alarm.node, "decode")):
        return False
    standing = alarm.lasted_s >= _STANDING_S and not is_busier(alarm.node, scene)
    return (standing and not _is_crowded(alarm.node, scene)) or _queues_in_vain(alarm, scene)


def explains_waits(alarm: Alarm, scene: Scene) -> bool:
    """Whether the engine says that the slow requests of this alarm queue, for no good reason."""
    queues = (own for own in scene.on(alarm.node, "queue_time") if own.firing and own.signs)
    return any(own.figures()[0] >= _LEAST_QUEUE_MS for own in queues) and _queues_in_vain(alarm, scene)


def works_through_a_queue(node: str, scene: Scene) -> bool:
    """An engine tells a request's time in the queue when it has finished, so a hung one tells none."""
    return any(own.firing and own.signed >= scene.step - 1 for own in scene.on(node, "queue_share"))


def _cache_is_full(alarm: Alarm, scene: Scene) -> bool:
    """A full cache is a cache well used, until requests wait or are put back for it."""
    waits = (own for own in scene.on(alarm.node, "waiting") if own.firing and own.lasted_s >= _STANDING_S / 2)
    hurts = any(_queues_in_vain(own, scene) for own in waits) or bool(scene.on(alarm.node, "preemptions"))
    return hurts and alarm.figures()[0] >= _FULL and not_from_demand(alarm, scene)


def _one_client_fills_the_gpu(alarm: Alarm, scene: Scene) -> bool:
    ((_, count),) = Counter(sign.note for sign in alarm.signs[-8:]).most_common(1)
    return count >= 6 and is_busier(alarm.node, scene)


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {ENGINE_SAMPLES: _engines, REQUEST_TIMINGS: _top_clients},
    {"queue_share": _queue_is_the_cause, "top_client": _one_client_fills_the_gpu, "kv_cache": _cache_is_full},
    columns="preemptions queue_ms request_ms kv_cache_usage waiting",
)
