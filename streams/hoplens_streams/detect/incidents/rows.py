"""An incident as a row of `incidents`."""

from collections import defaultdict
from typing import Any

from hoplens_streams.detect.causes import CAUSES, SIGNALS
from hoplens_streams.detect.incidents.impact import MAX_CLIENTS
from hoplens_streams.detect.incidents.incident import Incident
from hoplens_streams.detect.incidents.scene import Scene
from hoplens_streams.detect.signals import HOUR, MINUTE, STEP_NS, amount

_NAMED = 3
_SLOW = ("slow_replica", "opens")
_NOTABLE_RISE = 1.1
_ANSWERS = 2 * MINUTE
"""A peer is one that has answered within this many steps."""

Row = dict[str, Any]


def names_of(incident: Incident, scene: Scene) -> Row:
    """Its service, model, tenant, nodes and replicas."""
    impact, nodes = incident.impact, [node for node in incident.nodes if node in scene.fleet.nodes]
    if incident.scope == "objective":
        owner, name = incident.groups[0].split(" ", 1)
        return dict.fromkeys(("service", "model", "tenant")) | {owner: name, "nodes": [], "replicas": []}
    if incident.wide:
        nodes = sorted(
            name for name, node in scene.fleet.nodes.items() if _serves(node.services, incident, scene)
        )
    worst, models = impact.worst(), [*filter(None, incident.models)]
    service = worst[0] if worst and incident.slowed else impact.most("service")
    return {
        "service": service or min(incident.services, default=None),
        "model": models[0] if len(incident.models) == len(models) == 1 else impact.only("model"),
        "tenant": impact.only("tenant"),
        "nodes": nodes,
        "replicas": incident.replicas,
    }


def row_of(incident: Incident, scene: Scene, resolution: str | None) -> Row:
    causes, names, impact = incident.causes, names_of(incident, scene), incident.impact
    order = {cause: number for number, cause in enumerate(causes)}
    evidence = sorted(
        incident.evidence.values(),
        key=lambda e: (e[1].last, order.get(e[1].cause, len(order)), e[1].power == "explains"),
    )
    clients = sorted(impact.clients.keys() - {""}, key=lambda client: (-impact.clients[client], client))
    worst, nodes, service = impact.worst(), names["nodes"], names["service"]
    waits = worst[1].medians() if worst else (None, None)
    rough = worst is not None and 2 * worst[1].inferred > worst[1].requests
    guessed = 2 * impact.inferred > impact.requests or incident.inferred
    peers = _peers(incident, scene)
    seen = (
        (name, node.services.get(service, 0) if service else scene.step)
        for name, node in scene.fleet.nodes.items()
    )
    return names | {
        "id": incident.id,
        "start": incident.start_ns,
        "end": max(incident.last_ns, incident.start_ns) if resolution else None,
        "opened": incident.opened * STEP_NS,
        "time": scene.now_ns,
        "revision": incident.revision,
        "state": "resolved" if resolution else "opened" if incident.revision == 1 else "updated",
        "resolution": resolution,
        "scope": incident.scope,
        "hop": incident.hop,
        "cause": causes[0],
        "causes": causes,
        "confidence": confidence(incident),
        "node": nodes[0] if len(nodes) == 1 else None,
        "fleet_nodes": len({*nodes, *(name for name, step in seen if step > scene.step - HOUR)}),
        "summary": _summary(incident, names, evidence, waits, rough),
        "evidence": list(
            dict.fromkeys(
                f"{place}: " * bool(place) + own.words + " (inferred)" * (guessed and own.cause == "errors")
                for place, own in evidence
            )
        ),
        "affected_requests": affected(incident),
        "affected_clients": min(len(clients), MAX_CLIENTS),
        "clients": clients[:10],
        "next_step": CAUSES[causes[0]].next_step,
        "observed_wait_ms": waits[0],
        "baseline_wait_ms": waits[1],
        "peers": peers,
        "peers_load": _peers_load(incident, peers, scene),
        "acknowledged_by": incident.acknowledged_by,
        "estimated": ["affected_requests"] * guessed + ["observed_wait_ms", "baseline_wait_ms"] * rough,
    }


def affected(incident: Incident) -> int:
    """Attempts count too, since a retry or a client that still waits hides a failure from `requests`."""
    by_mode: defaultdict[str, float] = defaultdict(float)
    for key, (_, total, earlier) in incident.alarms.items():
        signal = SIGNALS.get(key.split("\n")[0])
        if signal and signal.place == "replica":
            by_mode[signal.name if signal.mode == "work" else signal.cause] += total + earlier
    if incident.waiting:
        by_mode["hung_replica"] += incident.waiting
    return round(max(incident.impact.requests, *by_mode.values(), 0))


def confidence(incident: Incident) -> float:
    """It grows with signals that agree, and is highest when requests are seen to suffer."""
    cause = incident.causes[0]
    if cause == "unknown":
        return 0.3
    agreeing = sum(own.cause == cause for _, own in incident.evidence.values())
    direct = incident.scope != "cluster" or "event" in incident.modes or affected(incident) > 0
    return round(0.6 + 0.1 * (agreeing > 1) + 0.25 * direct - CAUSES[cause].doubt, 2)


def _serves(services: dict[str, int], incident: Incident, scene: Scene) -> bool:
    return any(services.get(name, 0) > scene.step - HOUR for name in incident.services)


def _peers(incident: Incident, scene: Scene) -> list[str]:
    if not incident.replicas:
        return []
    groups = {scene.replica(name).group for name in incident.replicas}
    others = {name for group in groups for name in scene.members(group)} - {*incident.replicas}
    failing = {alarm.subject for group in groups for alarm in scene.of(group) if alarm.firing}
    return sorted(name for name in others - failing if scene.replica(name).answered > scene.step - _ANSWERS)


def _peers_load(incident: Incident, peers: list[str], scene: Scene) -> float | None:
    """The share of their time that the peers would spend on prompts, in the group that has the least room."""
    loads = []
    for group in {scene.replica(name).group for name in incident.replicas}:
        own = [scene.replica(name).faded(scene.step) for name in peers if scene.replica(name).group == group]
        if not own:
            return None
        _, streams, stream_ms, ended, whole_ms = map(sum, zip(*own, strict=True))
        if max(streams, ended) < 1:
            return None
        # A whole answer hides its first token, so its prompt is taken to cost what a stream's does.
        work_s = (stream_ms / streams if streams >= 1 else whole_ms / ended) / 1000
        demand = sum(scene.replica(name).arrivals_per_s(scene.step) for name in scene.members(group))
        loads.append(1 if scene.of(group, "queue") else min(demand * work_s / len(own), 1))
    return max(loads, default=None)


def _summary(incident: Incident, names: Row, evidence: list[Any], waits: tuple[Any, Any], rough: bool) -> str:
    first, *others = (own for _, own in evidence)
    # Slow decoding also lengthens the steps that compute prompts, so both are told.
    told = [own for own in others if own.last or (own.cause, own.power) == (first.cause, "opens") == _SLOW]
    reason = "; ".join(own.words for own in (first, *told))
    if incident.inferred and first.cause == "errors":
        reason += " (failures inferred from the answers' shape)"
    if incident.scope == "objective":
        return f"Objective of {incident.groups[0].split(' ', 1)[1]}: {reason}."
    places = incident.replicas if not incident.whole_nodes else []
    places = places or [node for node in incident.nodes if node]
    more = f" and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
    where = f" on {', '.join(places[:_NAMED])}{more}" if places else ""
    if incident.wide:
        called = incident.services[0] if len(incident.services) == 1 else incident.groups[0]
        where = f" of {names['model'] or called}"
    if incident.scope == "monitoring":
        return f"Monitoring fault{where}: {reason}."
    # The wait also moves with load, so it is named only if requests were slow at this hop.
    if incident.slowed and waits[0] and waits[0] > _NOTABLE_RISE * waits[1]:
        waited, mark = "TTFT" if incident.impact.streams else "The wait", " (estimated)" * rough
        return (
            f"{waited}{where} rose from {amount(waits[1], '')} to {amount(waits[0], 'ms')}{mark}: {reason}."
        )
    if incident.wide or (incident.replicas and not incident.whole_nodes):
        return f"Fault{where}: {reason}."
    return f"Fault at the {incident.hop} hop{where}: {reason}.".replace("client_network", "client network", 1)
