"""More work than healthy replicas can do: more demand, or fewer prompts served from the cache."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, Final

import numpy as np
import pyarrow.compute as pc

from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.windows import REPLICA_WINDOWS, REQUEST_WINDOWS, WORK_WINDOWS
from hoplens_streams.columns import equals, floats
from hoplens_streams.detect.causes.family import Cause, Family, latency, per_request, share
from hoplens_streams.detect.causes.monitoring import sees_both_ways
from hoplens_streams.detect.incidents.scene import Alarm, Evidence, Finding, Scene
from hoplens_streams.detect.signals import Signal
from hoplens_streams.detect.windows.peers import called
from hoplens_streams.detect.windows.rows import Samples, SignalTable

_BYTES_PER_REQUEST = 32_000
"""In demand, a prompt of this size counts as one more request."""
_PINNED_S = 45
"""After this long, a surge no longer excuses a full GPU or queue."""
_REJECTING_S = 30
_SKEWED, _MORE_WORK = 1.5, 1.15
_SETTLES, _TELEMETRY_LAGS_NS = 2, 30 * SECOND
_SLOW, _FAILING = ("prefill", "decode", "whole"), ("failed", "unanswered", "failed_requests")

_CAUSES = (
    Cause(
        "cache_misses",
        410,
        "Check that routing keeps a conversation on one replica, and that prompts still share prefixes.",
    ),
    Cause(
        "overload",
        420,
        "Add replicas, even out the load, or shed some. Taking a replica out would make it worse.",
    ),
)

_REJECTED = "{now} of requests are rejected, usually {usual}"
_SIGNALS = (
    latency(
        "queue",
        "cluster",
        "overload",
        "requests queue behind others for",
        place="group",
        floor_ms=1000,
        tails=2,
        steps=9,
        chance=0.2,
    ),
    latency(
        "replica_queue",
        "cluster",
        "unknown",
        "requests queue behind others on this replica for",
        place="replica",
        floor_ms=10_000,
        steps=9,
        chance=0.2,
        lasts_s=120,
    ),
    share("rejected", "overload", _REJECTED, 0.1, 0.4, place="group", steps=8, lasts_s=35),
    Signal(
        "savings",
        "savings",
        "cluster",
        "cache_misses",
        "far fewer prompts than the usual {usual} are mostly served from the cache",
        "ratio",
        place="group",
        steps=12,
    ),
    Signal("demand", "surge", power="informs", steps=1),
    Signal("group_demand", "surge", power="informs", place="group", steps=1),
)


def _attempts(rows: SignalTable) -> Iterator[Samples]:
    place: dict[str, Any] = {"node": "", "group": "group", "at": "at", "sampled": True}
    yield rows.read("queue", floats(rows.table, "queue_ms"), subject="group", **place)
    own: dict[str, Any] = place | {"node": "node", "subject": "replica"}
    yield rows.read("replica_queue", floats(rows.table, "queue_ms"), **own)
    yield rows.read("savings", floats(rows.table, "prefill_ms"), **place)


def _replicas(rows: SignalTable) -> Iterator[Samples]:
    demand = (
        floats(rows.table, "arrivals") + (floats(rows.table, "prompt_bytes") / _BYTES_PER_REQUEST).round()
    )
    yield rows.read("group_demand", demand, node="", group="group")


def _windows(rows: SignalTable) -> Iterator[Samples]:
    demand = (
        floats(rows.table, "requests") + (floats(rows.table, "prompt_bytes") / _BYTES_PER_REQUEST).round()
    )
    yield per_request(rows, "demand", demand, demand > 0, sampled=False, note="", at="time")


def _requests(rows: SignalTable) -> Iterator[Samples]:
    rejected, known = equals(rows.table, "outcome", "rejected"), pc.is_valid(rows.table["failed"]).to_numpy()
    rows.name("called", called(rows.table))
    place: dict[str, Any] = {"node": "", "subject": "model", "group": "called", "at": "start"}
    yield rows.read("rejected", rejected, known, size=np.ones(len(known)), **place)


def is_surging(node: str, scene: Scene) -> bool:
    return bool(scene.on(node, "demand")) or any(
        scene.of(group, "group_demand") for group in scene.groups_on(node)
    )


def is_overloaded(node: str, scene: Scene) -> bool:
    """Whether its whole group has more work than usual, from demand or for lack of cached prompts."""
    groups = scene.groups_on(node)
    missing = any(own.firing for group in groups for own in scene.of(group, "savings"))
    return missing or bool(groups & (scene.overloaded | scene.flooded))


def follows_prompts(alarm: Alarm, scene: Scene) -> bool:
    """Whether its node has spent much time on prompts since shortly before it began."""
    busy = scene.node(alarm.node).facts.get("busy_with_prompts", ())
    # A prompt is measured when its answer ends, which can be just after telemetry has shown it.
    unknown = scene.step - alarm.raised < _SETTLES
    return unknown or any(own.at >= alarm.start_ns - _TELEMETRY_LAGS_NS for own in busy)


def not_from_demand(alarm: Alarm, scene: Scene) -> bool:
    """A surge of requests fills a healthy GPU and its cache."""
    if is_overloaded(alarm.node, scene):
        return False
    crowded = any(len(scene.members(g)) > 1 and scene.of(g, "queue") for g in scene.groups_on(alarm.node))
    return not is_surging(alarm.node, scene) or (alarm.lasted_s >= _PINNED_S and not crowded)


def _same_demand_and_speed(alarm: Alarm, scene: Scene) -> bool:
    """New conversations have nothing in the cache, and on slow replicas a hit takes as long as a miss."""
    surges, members = scene.of(alarm.group, "group_demand"), scene.members(alarm.group)
    many = max(len(members), 1) / 3
    slow = len(scene.blamed.intersection(members)) >= many
    alarm.muted |= slow or alarm.group in scene.flooded or any(own.firing for own in surges)
    # When clients with cached prompts leave, the share of hits falls too, but the replicas get no more work.
    work = [scene.replica(name).prefill_ms_per_s(scene.step) for name in members]
    alarm.proven |= not surges and sum(now for now, _ in work) >= _MORE_WORK * sum(usual for _, usual in work)
    return alarm.proven and not surges and not alarm.muted and len(scene.of(alarm.group, "prefill")) < many


def _queues_alone(alarm: Alarm, scene: Scene) -> bool:
    return sees_both_ways(alarm, scene) and not is_overloaded(alarm.node, scene)


def _blame_routing(finding: Finding, scene: Scene) -> None:
    """A replica that alone gets far more requests than its peers is not at fault for its queue."""
    rates = {name: scene.replica(name).arrivals_per_s(scene.step) for name in scene.members(finding.group)}
    for name in finding.replicas:
        peers = [rate for peer, rate in rates.items() if peer != name]
        if peers and (times := rates.get(name, 0) / max(fmean(peers), 1e-9)) >= _SKEWED:
            words = f"the load balancer sends it {times:.1f} times as many requests as its peers"
            finding.evidence["skew"] = Evidence("overload", words, replica=name)


def _refine(finding: Finding, scene: Scene) -> bool:
    """Under overload many peers are slow or fail, and none of them is at fault."""
    alarms = {alarm.name: alarm for alarm in finding.alarms if alarm.firing}
    if "rejected" in alarms:
        _blame_rate_limit(finding, scene)
    if "replica_queue" in alarms:
        _blame_routing(finding, scene)
    if (
        finding.whole_node
        or scene.blamed.intersection(finding.replicas)
        or alarms.keys() & {"refused", "silent"}
    ):
        return True
    # A replica's queue can outlast its peers', and a prompt that waits for room in a full batch looks slow.
    if alarms.keys() == {"prefill"} and finding.group in scene.flooded:
        return False
    groups = {finding.group, *(scene.replica(name).group for name in scene.members(finding.group))}
    surges = [own for group in groups for own in scene.of(group, "group_demand")]
    if not alarms.keys() & {*_SLOW, *_FAILING} or not (surges or groups & scene.overloaded):
        return True
    members = len(scene.members(finding.group))
    suspects = {own.subject for group in groups for own in scene.of(group, *_SLOW, *_FAILING) if own.node}
    widespread = len(suspects) >= min(max(members / 3, 2), members)
    if not (failing := [own for name, own in alarms.items() if name in _FAILING]):
        # A replica is blamed for slowness under a surge only once its peers have had time to show the same.
        lasting = max(own.lasted_s for own in alarms.values()) >= _PINNED_S
        if widespread:
            # More demand explains slow prefill on many only if requests also queue or are rejected.
            called = {scene.replica(name).called for name in finding.replicas}
            crowded = any(
                scene.of(group, "queue", "rejected", "failed_requests") for group in groups | called
            )
            return lasting and "prefill" in alarms and not crowded and not groups & scene.overloaded
        return (lasting or not any(own.firing for own in surges)) and not groups & scene.overloaded
    if not widespread:
        return (not finding.wide or failing[0].lasted_s >= _PINNED_S) and not groups & scene.overloaded
    finding.evidence = {
        "shed": Evidence("overload", "many replicas fail attempts while demand is far above the usual")
    }
    finding.node, finding.replicas, finding.wide = "", [], True
    return failing[0].lasted_s >= _REJECTING_S


def _blame_rate_limit(finding: Finding, scene: Scene) -> None:
    """Rejections of one tenant among several are its limit's doing, and more replicas would not help."""
    tenants = scene.of(finding.group, "tenant_failures")
    if len(tenants) == 1 and any(
        len(scene.service(name).tenants) > 1 for name in scene.services_in(finding.group)
    ):
        finding.evidence = {
            key: Evidence("errors", own.words, own.power) for key, own in finding.evidence.items()
        }


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {
        WORK_WINDOWS: _attempts,
        REPLICA_WINDOWS: _replicas,
        REQUEST_WINDOWS: _windows,
        REQUEST_TIMINGS: _requests,
    },
    {"savings": _same_demand_and_speed, "queue": sees_both_ways, "replica_queue": _queues_alone},
    refine=_refine,
)
