"""Replicas whose own work takes too long, and slowness inside a node that nothing explains."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

import numpy as np
import pyarrow.compute as pc

from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.windows import REQUEST_WINDOWS, WORK_WINDOWS
from hoplens_streams.columns import equals, flags, floats
from hoplens_streams.detect.causes import engine, storage
from hoplens_streams.detect.causes.family import Cause, Family, latency, per_request
from hoplens_streams.detect.causes.load import is_surging
from hoplens_streams.detect.causes.monitoring import sees_both_ways
from hoplens_streams.detect.incidents.scene import Alarm, Finding, Scene
from hoplens_streams.detect.signals import FULL_BATCH, Signal, amount
from hoplens_streams.detect.windows.attempts import LEAST_GAP_MS, PROMPT_WEIGHT
from hoplens_streams.detect.windows.rows import Samples, SignalTable

_UNEXPLAINED_S, _DESPITE_SURGE_S = 20, 180
_FAR_SLOWER = 1.5
_YOUNG_NS = 90 * SECOND

_CAUSES = (
    Cause(
        "slow_replica",
        400,
        "Take the replica out of the load balancer if its peers have room, and check its GPU and node.",
    ),
    Cause(
        "unknown",
        1000,
        "No cause is evident. Read the engine's log; `hoplens collect host` on the node tells more.",
    ),
)


def _work(name: str, text: str, rise: float, **more: Any) -> Signal:
    text += " {times} times as long as expected"
    own = Signal(name, "work", "cluster", "slow_replica", text, "ms", place="replica", rise=rise, steps=3)
    return replace(own, **more)


def _inside(name: str, text: str, **more: Any) -> Signal:
    """Queues come and go in a healthy engine, so these say little by themselves."""
    return latency(
        name, "cluster", "unknown", text, **{"rise": 0.6, "spread": 2, "chance": 0.15, "steps": 4} | more
    )


_SIGNALS = (
    Signal("wait", "latency", unit="ms", power="informs", pooled=True, floor_ms=0),
    _work("prefill", "prefill, for the prompts' sizes, takes", 0.5),
    _work("decode", "decoding, for the load, takes", 1.5, growth=0.5),
    _work("whole", "whole answers, for their sizes, take", 1.5, steps=5),
    _inside("first_content", "first content inside the node takes"),
    _inside("whole_answer", "whole answers inside the node take", steps=6),
    _inside("chunk_gap", "the gap between chunks is", rise=0.25, steps=5, floor_ms=0, power="explains"),
)


def _attempts(rows: SignalTable) -> Iterator[Samples]:
    table = rows.table
    place: dict[str, Any] = {"subject": "replica", "group": "group", "at": "at", "sampled": True}
    place |= {"kind": "version", "workload": "gpu", "note": "model"}
    for name, size in (("prefill", "prompt_bytes"), ("decode", "decode_load")):
        shared = flags(table, f"{name}_shared")
        samples = rows.read(
            name, floats(table, f"{name}_ms"), size=floats(table, size), count=shared, **place
        )
        if name == "prefill":
            samples["part"] = np.nan_to_num(floats(table, "admitted_ms")[samples["row"]])
        yield samples
    yield rows.read("whole", floats(table, "whole_ms"), size=floats(table, "whole_bytes"), **place)


def _requests(rows: SignalTable) -> Iterator[Samples]:
    table, stream = rows.table, equals(rows.table, "kind", "stream")
    wrong = flags(table, "failed") | equals(table, "outcome", "client_error")
    good = ~wrong & ~(floats(table, "status") >= 400)
    prompt, inside, gap = (
        floats(table, name) for name in ("request_bytes", "cluster_ms", "inter_chunk_mean_ms")
    )
    size = np.where(stream, prompt, floats(table, "response_bytes") + PROMPT_WEIGHT * prompt)
    rows.name("stream_workload", pc.if_else(stream, table["workload"], ""))
    own: dict[str, Any] = {"kind": "kind", "workload": "workload", "size": size}
    yield per_request(rows, "wait", floats(table, "wait_ms"), good, **own | {"workload": "stream_workload"})
    yield per_request(rows, "first_content", inside, good & stream, **own)
    yield per_request(rows, "whole_answer", inside, good & ~stream, **own)
    yield per_request(
        rows, "chunk_gap", gap, good & stream & (gap > LEAST_GAP_MS), kind="kind", workload="workload"
    )


def _without_attempts(alarm: Alarm, scene: Scene) -> bool:
    """The whole wait is mostly queueing, so it counts only where no replica's own work can be judged well.

    That is so without replicas, and for one that has neither peers nor a history. It also counts where the
    engine explains it.
    """
    replicas = {*scene.replicas_on(alarm.node), *scene.members(alarm.group)}
    young = all(alarm.start_ns - scene.replica(name).first_ns < _YOUNG_NS for name in replicas)
    alone = all(scene.members(scene.replica(name).group) == [name] for name in replicas)
    needed_s = _DESPITE_SURGE_S if is_surging(alarm.node, scene) else _UNEXPLAINED_S
    return alarm.lasted_s >= needed_s and ((young and alone) or engine.explains_waits(alarm, scene))


def _prefill_matters(alarm: Alarm, scene: Scene) -> bool:
    own_doing = alarm.subject in scene.blamed or storage.is_fast(alarm, scene)
    return own_doing and sees_both_ways(alarm, scene) and (alarm.factor() >= 1.1 or alarm.factor(0.9) >= 1.35)


def _decode_matters(alarm: Alarm, scene: Scene) -> bool:
    return sees_both_ways(alarm, scene) and max(alarm.factor(), alarm.factor(0.9) / 3) >= _FAR_SLOWER


def _whole_matters(alarm: Alarm, scene: Scene) -> bool:
    """Streams show prefill and decode apart, and so say it better."""
    _, streams, _, ended, _ = scene.replica(alarm.subject).load
    return _decode_matters(alarm, scene) and 2 * streams < ended and storage.is_fast(alarm, scene)


def _refine(finding: Finding, scene: Scene) -> bool:
    """A wait for room in the batch looks like slow prefill. Slow decoding can be what fills the batch."""
    for alarm in (own for own in finding.alarms if own.name == "prefill"):
        decoding = any(own.subject == alarm.subject for own in scene.on(alarm.node, "decode"))
        if alarm.mostly(FULL_BATCH) and not decoding:
            words = f"prompts wait {amount(alarm.figures()[0], 'ms')} for room in a full batch"
            before = finding.evidence["prefill "]
            finding.evidence["prefill "] = before._replace(cause="engine_queueing", words=words)
    return True


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {WORK_WINDOWS: _attempts, REQUEST_WINDOWS: _requests},
    {"prefill": _prefill_matters, "decode": _decode_matters, "whole": _whole_matters}
    | dict.fromkeys(("first_content", "whole_answer"), _without_attempts),
    refine=_refine,
)
