"""The reasons not to act."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hoplens.mitigate.incident import Incident
from hoplens.mitigate.journal import Action, Journal
from hoplens.mitigate.names import is_one_node, is_one_replica
from hoplens.mitigate.policy import Change, Command, Guards, Rule
from hoplens.mitigate.targets.base import Job
from hoplens.mitigate.targets.command import unsafe_placeholder

_SERVE_NOTHING = ("replica_down", "hung_replica")
"""Taking such a replica out costs no capacity, so it is done where the peers' load is unknown too."""


class Block(NamedTuple):
    guard: str
    detail: str


def stale(guards: Guards, incident: Incident, now: float) -> Block | None:
    if not incident.open:
        return Block("resolved", "the incident is over")
    if abs(age_s := incident.age_s(now)) > guards.max_age_s:
        when = f"{age_s:.0f} s old" if age_s > 0 else f"{-age_s:.0f} s in the future"
        return Block("expired", f"its last change is {when}; max_age_s is {guards.max_age_s:g}")
    return None


def held_back(guards: Guards, incident: Incident, now: float) -> Block | None:
    if block := stale(guards, incident, now):
        return block
    if incident.is_silenced(now):
        return Block("silenced", f"until {incident.silenced_until:%Y-%m-%d %H:%M:%S %Z}")
    return None


def first_block(guards: Guards, rule: Rule, job: Job, journal: Journal) -> Block | None:
    """What stops this action from starting now. Trips the breaker if the action would be one too many."""
    incident, now = job.incident, journal.clock()
    if block := held_back(guards, incident, now):
        return block
    default = guards.min_confidence if isinstance(rule, Change) else 0
    least = default if rule.min_confidence is None else rule.min_confidence
    if incident.confidence < least:
        return Block("confidence", f"{incident.confidence:g} is below {least:g}")
    if not isinstance(rule, Change):
        return None
    changes = _changes(journal)
    return (
        _unfit(guards, rule, job)
        or _occupied(guards, job, changes, now)
        or _over_cap(guards, job, changes)
        or (_needed(guards, rule, job, changes) if rule.takes_out else None)
        or (tripped(journal) if job.action.is_repeat else _breaker(guards, journal, changes))
    )


def trip_on_failures(guards: Guards, journal: Journal) -> None:
    if journal.breaker.state == "tripped":
        return
    since = _counted_since(guards, journal)
    failures = sum(
        (change.helped is False and (change.checked or 0) > since)
        or (change.state in ("failed", "uncertain", "undo_failed") and change.time > since)
        for change in _changes(journal)
    )
    if failures >= guards.breaker_failures:
        journal.record(journal.breaker, "tripped", f"{failures} changes failed or did not help")


def _changes(journal: Journal) -> list[Action]:
    return [action for action in journal.actions.values() if action.is_change and action.started is not None]


def _unfit(guards: Guards, rule: Change, job: Job) -> Block | None:
    incident, node = job.incident, job.action.node
    if rule.takes_out and incident.scope != "cluster":
        return Block("scope", f"an incident of scope {incident.scope} takes nothing out")
    if rule.takes_out and "gateway" in (incident.hop, incident.cause):
        return Block("gateway", "a gateway is never taken out, and its replicas are not at fault")
    if rule.on_replica and job.action.replica is None:
        return Block("no_replica", "the incident names no replica")
    if job.action.replica is not None and not is_one_replica(job.action.replica):
        return Block("unsafe_name", "the replica's name is not a plain name")
    if rule.removes_node and node is None:
        return Block("no_node", "the incident is not on exactly one node")
    if node is not None and not is_one_node(node):
        return Block("unsafe_name", "the node's name is not a plain name")
    if isinstance(rule, Command) and (unsafe := unsafe_placeholder(rule, job)):
        return Block("unsafe_name", unsafe)
    if {node, incident.node, *(incident.nodes if rule.on_replica else ())} & set(guards.protected_nodes):
        return Block("protected", "the node is in protected_nodes")
    return None


def _occupied(guards: Guards, job: Job, changes: Sequence[Action], now: float) -> Block | None:
    action, began = job.action, job.incident.start.timestamp()
    here = [other for other in changes if other.subject == action.subject]
    if action.subject == (None, None):
        here = [other for other in here if (other.rule, other.service) == (action.rule, action.service)]
    for other in here:
        if other.standing and holds_for(other, action):
            return Block("already_done", f"{other.rule} stands for incident {other.incident_id}")
        if other.state == "overridden" and other.time >= began and holds_for(other, action):
            return Block("person", "a person has decided about it since the incident began")
    # Rules that answer one incident together do not cool each other down.
    ends = [o.time for o in here if not o.standing and o.incident_id != action.incident_id]
    if ends and now - max(ends) < guards.cooldown_s:
        return Block("cooldown", f"the last change here ended {now - max(ends):.0f} s ago")
    return None


def holds_for(standing: Action, wanted: Action) -> bool:
    """Whether the one action does all that the other would."""
    alike = standing.rule == wanted.rule or standing.action == wanted.action != "command"
    return alike and standing.subject == wanted.subject


def _over_cap(guards: Guards, job: Job, changes: Sequence[Action]) -> Block | None:
    action, fleet = job.action, job.incident.fleet_nodes
    if not action.takes_node_out:
        return None
    out = [other for other in changes if other.standing and other.takes_node_out]
    everywhere = {other.node for other in out} | {action.node}
    # A node whose service is unknown may belong to any.
    peers = {o.node for o in out if o.service == action.service or None in (o.service, action.service)}
    allowed = max(0, min(math.floor(guards.max_share_out * fleet + 1e-9), fleet - 1))
    if (wanted := len(peers | {action.node})) > allowed:
        return Block("share_out", f"{wanted} of {fleet} nodes would be out, and {allowed} may be")
    if len(everywhere) > guards.max_nodes_out:
        return Block("nodes_out", f"{len(everywhere)} nodes would be out, and {guards.max_nodes_out} may be")
    return None


def _needed(guards: Guards, rule: Change, job: Job, changes: Sequence[Action]) -> Block | None:
    """Whether the model can do without the incident's replicas."""
    incident = job.incident
    if not incident.replicas:
        return None
    out = _replicas_out(job, changes)
    left = set(incident.peers) - out - set(incident.replicas)
    if not left:
        return Block("last_replica", "no other replica is known to do the same work")
    wanted = len(out | set(incident.replicas))
    # Even a small fleet may lose one replica, since the next guard checks for room.
    allowed = max(math.floor(guards.max_share_out * (wanted + len(left)) + 1e-9), guards.max_share_out > 0)
    if rule.on_replica and wanted > allowed:
        return Block(
            "share_out", f"{wanted} of {wanted + len(left)} replicas would be out, and {allowed:d} may be"
        )
    if incident.peers_load is None:
        return (
            None
            if incident.cause in _SERVE_NOTHING
            else Block("no_room", "the other replicas' load is unknown")
        )
    if (load := incident.peers_load * len(incident.peers) / len(left)) > guards.max_peers_load:
        return Block(
            "no_room",
            f"the other replicas would be {load:.0%} busy; the limit is {guards.max_peers_load:.0%}",
        )
    return None


def _replicas_out(job: Job, changes: Sequence[Action]) -> set[str]:
    """Those among the incident's peers, or that were its peers before they were taken out."""
    own, out = {*job.incident.replicas, *job.incident.peers}, set()
    for other in changes:
        if other.standing and other.incident and (other.takes_node_out or other.ejection):
            theirs = Incident.parse(other.incident)
            if own & {*theirs.replicas, *theirs.peers}:
                out.update(theirs.replicas)
    return out


def _breaker(guards: Guards, journal: Journal, changes: Sequence[Action]) -> Block | None:
    trip_on_failures(guards, journal)
    since = _counted_since(guards, journal)
    recent = sum((change.started or 0) > since and not change.is_repeat for change in changes)
    if journal.breaker.state != "tripped" and recent >= guards.breaker_actions:
        journal.record(journal.breaker, "tripped", f"{recent + 1} changes in {guards.breaker_window_s:g} s")
    return tripped(journal)


def tripped(journal: Journal) -> Block | None:
    if journal.breaker.state != "tripped":
        return None
    return Block("breaker", f"the breaker has tripped ({journal.breaker.detail}); --reset-breaker resets it")


def _counted_since(guards: Guards, journal: Journal) -> float:
    return max(journal.clock() - guards.breaker_window_s, journal.breaker.time)
