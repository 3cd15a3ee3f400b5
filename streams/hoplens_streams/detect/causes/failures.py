"""Replicas that are down or hang, and requests that fail."""

from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import pyarrow.compute as pc

from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.windows import REPLICA_WINDOWS
from hoplens_streams.columns import equals, flags, floats
from hoplens_streams.detect.causes import engine
from hoplens_streams.detect.causes.family import Cause, Family, share
from hoplens_streams.detect.causes.monitoring import sees_both_ways, sees_everything
from hoplens_streams.detect.incidents.scene import Alarm, Evidence, Finding, Scene
from hoplens_streams.detect.signals import STEP_NS, Signal
from hoplens_streams.detect.windows.peers import called
from hoplens_streams.detect.windows.rows import Samples, SignalTable
from hoplens_streams.detect.windows.silence import LONGEST_MS

_DRAINING_NS = 60 * SECOND
"""For this long, a gateway may go on calling a pod that ends in good order."""
_POD_EVENT_NS = 120 * SECOND
_ORDERLY = ("terminating", "ended")
_POD_FAULTS = {
    "restarted": "restarted",
    "oom_killed": "ran out of memory",
    "evicted": "was evicted",
    "failed": "failed",
    "not_ready": "is not ready",
}

_CAUSES = (
    Cause(
        "replica_down",
        50,
        "Take the replica out of the load balancer, read its last log, and start it again.",
    ),
    Cause(
        "hung_replica",
        60,
        "Take the replica out of the load balancer, save its stack traces, and restart it.",
    ),
    Cause(
        "errors",
        250,
        "Read the log of the replicas, or else of the gateway, at the time of a failed request.",
    ),
)


_SILENT = "requests wait, and none has had output for at least {now}"
_FAIL = "fail, usually {usual}"
_SIGNALS = (
    share("refused", "replica_down", "{count} attempts got no connection", 0.8, chance=0.0001, lasts_s=6),
    Signal("silent", "silence", "cluster", "hung_replica", _SILENT, "ms", place="replica", steps=1),
    share("unanswered", "hung_replica", "{now} of attempts get no output before they are given up", 0.8),
    share("failed", "errors", "{now} of attempts " + _FAIL, 0.2, 0.7, steps=3, lasts_s=8),
    share(
        "failed_requests",
        "errors",
        "{now} of requests " + _FAIL,
        0.06,
        0.3,
        place="group",
        steps=5,
        lasts_s=20,
    ),
    share(
        "tenant_failures",
        "errors",
        "{now} of the requests of {subject} " + _FAIL,
        0.3,
        place="group",
        steps=8,
        lasts_s=45,
    ),
)


def _replicas(rows: SignalTable) -> Iterator[Samples]:
    table, answered = rows.table, floats(rows.table, "answered")
    place: dict[str, Any] = {"subject": "replica", "group": "group", "at": "at", "sampled": True}
    for name in ("refused", "unanswered"):
        trials = (own := floats(table, name)) + answered
        yield rows.read(name, own, trials > 0, size=trials, **place)
    yield rows.read(
        "failed", floats(table, "failed"), (ended := floats(table, "ended")) > 0, size=ended, **place
    )
    silent, waiting, arrivals = (floats(table, name) for name in ("silent_ms", "waiting", "arrivals"))
    size, wanted = floats(table, "waiting_bytes"), (silent > 0) | (answered > 0)
    samples = rows.read(
        "silent", silent, wanted, size=size, count=waiting, weight=arrivals, workload="gpu", **place
    )
    samples["at"] = np.where(samples["value"] > 0, samples["step"] * STEP_NS - 1, samples["at"])
    yield samples


def _requests(rows: SignalTable) -> Iterator[Samples]:
    """What no single replica shows: a gateway's own errors, a few on every replica, or one tenant's."""
    table, failed = rows.table, flags(rows.table, "failed")
    known = pc.is_valid(table["failed"]).to_numpy()
    place: dict[str, Any] = {"node": "", "group": "called", "at": "start", "size": np.ones(len(table))}
    rows.name("called", called(table))
    errors = failed & ~equals(table, "outcome", "rejected")
    yield rows.read("failed_requests", errors, known, subject="model", **place)
    yield rows.read(
        "tenant_failures", failed, known & pc.is_valid(table["tenant"]).to_numpy(), subject="tenant", **place
    )


def _not_leaving(alarm: Alarm, scene: Scene) -> bool:
    """A pod that ends in good order is no incident, unless requests keep going to it."""
    ends = [event.at for event in scene.replica(alarm.subject).events[-1:] if event.note in _ORDERLY]
    leaving = ends and alarm.start_ns >= ends[0] - _POD_EVENT_NS and alarm.last_ns <= ends[0] + _DRAINING_NS
    return not leaving and sees_both_ways(alarm, scene)


def _still_there(alarm: Alarm, scene: Scene) -> bool:
    """Nothing more can be learned of a pod that has gone, and that nobody calls any more."""
    gone = any(event.note == "ended" for event in scene.replica(alarm.subject).events[-1:])
    return _not_leaving(alarm, scene) and not (gone and scene.now_ns - alarm.last_ns > _DRAINING_NS)


def _hangs(alarm: Alarm, scene: Scene) -> bool:
    """An engine with several ports, or whole answers, can be at work while one port shows no output."""
    starved = alarm.signs[-1].value < LONGEST_MS and engine.works_through_a_queue(alarm.node, scene)
    return _still_there(alarm, scene) and not starved


def _refine(finding: Finding, scene: Scene) -> bool:
    causes = finding.causes & {cause.name for cause in _CAUSES}
    for name in finding.replicas:
        replica = scene.replica(name)
        for event in replica.events:
            if event.note in _POD_FAULTS and event.at >= finding.first_ns - _POD_EVENT_NS:
                words = f"pod {name} {_POD_FAULTS[event.note]}" + f" ({event.detail})" * bool(event.detail)
                finding.evidence[f"pod {event.note}"] = Evidence(
                    min(causes, default="unknown"), words, "explains", replica=name
                )
        # A window is timed by its first failure, and the incident must cover its last.
        finding.last_ns = max(finding.last_ns, replica.wrong_ns * bool(causes))
        finding.inferred |= bool(causes) and replica.inferred_ns >= finding.first_ns
    return True


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {REPLICA_WINDOWS: _replicas, REQUEST_TIMINGS: _requests},
    {
        "refused": _still_there,
        "failed": _still_there,
        "silent": _hangs,
        "unanswered": lambda alarm, scene: _still_there(alarm, scene) and sees_everything(alarm, scene),
        "failed_requests": sees_both_ways,
        "tenant_failures": sees_both_ways,
    },
    refine=_refine,
)
