"""The life cycle of incidents, one step at a time."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Final

import pyarrow as pa

from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.records.windows import JUDGED_REQUESTS
from hoplens_streams.detect.alarm import FIRES
from hoplens_streams.detect.causes import SIGNALS
from hoplens_streams.detect.incidents import findings, rows
from hoplens_streams.detect.incidents.controls import Controls
from hoplens_streams.detect.incidents.incident import Incident, model_of, services_of
from hoplens_streams.detect.incidents.scene import Finding, Fleet, Scene
from hoplens_streams.detect.signals import MINUTE, STEP_NS

MAX_OPEN: Final = 1000

_CALM = MINUTE // 2
"""An incident is over when nothing has spoken for it in this many steps."""
_LONGEST_CALM = 6 * MINUTE
_DRAINS = MINUTE
"""A fault's queue may last this long after it."""
_AFTERMATH = 7 * MINUTE
"""A fault stays in the short window of a burn rate for this long."""
_SETTLES_NS = 20 * SECOND
"""After a job's end, only what still shows by then keeps its incident open."""
_LEARNED = {"latency", "level", "work", "savings"}


@dataclass
class Knowledge:
    """All that lasts from one step to the next."""

    fleet: Fleet = field(default_factory=Fleet)
    incidents: list[Incident] = field(default_factory=list)
    controls: Controls = field(default_factory=Controls)
    faults: dict[str, int] = field(default_factory=dict)
    """The latest step with a fault on `service NAME`, `model NAME` or `tenant NAME`, with `overload GROUP`,
    and with `flood GROUP`: an overload that came with more demand."""
    step: int = 0


class Tracker:
    def __init__(self, known: Knowledge, counters: Counter[str]) -> None:
        self.known, self._counters = known, counters
        self.requests: pa.Table = JUDGED_REQUESTS.empty()
        """The judged requests of the last minutes."""
        self.rows: list[dict[str, Any]] = []
        self.accepted: list[dict[str, Any]] = []

    def step(self, scene: Scene) -> None:
        known = self.known
        known.step = scene.step
        scene.tidy()
        starved = findings.expire(scene)
        if not known.incidents and not any(alarm.firing for alarm in known.fleet.alarms.values()):
            return
        self._note_overloads(scene)
        scene.blamed = {name for incident in known.incidents for name in incident.replicas}
        # Open incidents come first, since their causes decide what joins them, and a group's trouble last.
        found = [(f, any(i.holds(f, scene) for i in known.incidents)) for f in findings.findings(scene)]
        for finding, _ in sorted(
            found, key=lambda own: (own[0].scope == "objective", own[0].wide, not own[1])
        ):
            self._place(finding, scene)
        for incident in known.incidents:
            incident.starved |= incident.found < scene.step and not starved.isdisjoint(incident.alarms)
        known.incidents = [incident for incident in known.incidents if self._stays_open(incident, scene)]

    def obey(self, scene: Scene) -> None:
        """Apply the commands that have come. They need no rows, and no watermark."""
        controls = self.known.controls
        pending, controls.pending = controls.pending, []
        for action, number, who in pending:
            for incident in [own for own in self.known.incidents if own.id == number]:
                if action == "ack":
                    incident.acknowledged_by = who
                elif action == "accept":
                    self._accept(incident, scene)
                    self.known.incidents.remove(incident)
        for incident in self.known.incidents if pending else ():
            self._update(incident, scene)

    def finish(self, scene: Scene) -> None:
        for incident in self.known.incidents:
            self._write(incident, scene, "input_ended")

    def _note_overloads(self, scene: Scene) -> None:
        faults = self.known.faults

        def lately(kind: str, steps: int) -> set[str]:
            recent = (name.partition(" ") for name, step in faults.items() if scene.step - step <= steps)
            return {group for its_kind, _, group in recent if its_kind == kind}

        overloads = (own for own in self.known.incidents if own.wide and own.causes[0] == "overload")
        members = (name for own in overloads for group in own.groups for name in scene.members(group))
        flooded = lately("flood", _AFTERMATH)
        for group in sorted({scene.replica(name).group for name in members}):
            faults[f"overload {group}"] = scene.step
            if group in flooded or any(own.firing for own in scene.of(group, "group_demand")):
                faults[f"flood {group}"] = scene.step
        scene.overloaded, scene.flooded = lately("overload", _DRAINS), lately("flood", _AFTERMATH)

    def _place(self, finding: Finding, scene: Scene) -> None:
        incidents = self.known.incidents
        incident = next((own for own in incidents if own.holds(finding, scene)), None)
        if incident is None and (cause := next((i for i in incidents if i.explains(finding, scene)), None)):
            # It adds to the story, but must not keep a replica's incident open once that is well again.
            finding.evidence = {key: own._replace(power="explains") for key, own in finding.evidence.items()}
            cause.note(finding)
            return
        if incident is None and not self._is_news(finding, scene):
            return
        near = (own for own in incidents if own.spreads_to(finding, scene))
        incident = incident or min(near, key=lambda own: finding.node not in own.nodes, default=None)
        if incident is None:
            if len(incidents) >= MAX_OPEN:
                self._counters["findings_dropped"] += 1
                return
            place = f"{finding.hop} {finding.node} {finding.group} {finding.replicas}"
            name = f"{place} {min(finding.evidence)} {scene.step}"
            # 63 bits, so that it fits the integers of TOML and of most languages.
            number = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 1
            incident = Incident(
                number, finding.scope, finding.hop, finding.first_ns, scene.step, finding.wide
            )
            incidents.append(incident)
        incident.add(finding, scene)
        if incident.scope == "cluster":
            names = [f"service {name}" for name in services_of(finding, scene)]
            names.append(f"model {model_of(finding, scene)}")
            for kind in ("model", "tenant"):
                names += [f"{kind} {name}" for name in incident.impact.names.get(kind, ())]
            self.known.faults |= dict.fromkeys(names, scene.step)

    def _is_news(self, finding: Finding, scene: Scene) -> bool:
        """What is only the end of a fault that has had its incident opens no other."""
        faults = self.known.faults
        if finding.scope == "objective":
            return scene.step - faults.get(finding.group, 0) > _AFTERMATH
        if finding.wide and not any(incident.spreads_to(finding, scene) for incident in self.known.incidents):
            since = (scene.step - faults.get(f"service {name}", 0) for name in services_of(finding, scene))
            if any(_CALM <= steps <= _CALM + _DRAINS for steps in since):
                return False
        return any(
            a.score >= FIRES and (SIGNALS[a.name].mode == "told" or a.signed > scene.step - _CALM)
            for a in finding.alarms
        )

    def _stays_open(self, incident: Incident, scene: Scene) -> bool:
        if incident.lasts_with:
            self._follow_fact(incident, scene)
        quiet = scene.step - incident.last_ns // STEP_NS
        if scene.step - incident.found >= _CALM and quiet >= _calm(incident, scene):
            self._write(incident, scene, "no_data" if incident.starved else "recovered")
            self.known.faults = {
                name: step for name, step in self.known.faults.items() if scene.step - step <= _AFTERMATH
            }
            return False
        if incident.revision and self._is_normal_now(incident, scene):
            self._accept(incident, scene)
            return False
        self._update(incident, scene)
        return True

    def _follow_fact(self, incident: Incident, scene: Scene) -> None:
        """A job's incident lasts while the job runs and its node is not as usual, and ends with the job."""
        name, note = incident.lasts_with or ("", "")
        facts = (own for node in incident.nodes for own in scene.node(node).facts.get(name, ()))
        ends = [int(own.value) * MILLISECOND for own in facts if own.note == note]
        alarms = [own for key in incident.alarms if (own := scene.fleet.alarms.get(key)) and own.firing]
        if ends and min(ends) >= 0 and max(ends) <= scene.now_ns - _SETTLES_NS:
            for alarm in alarms:
                alarm.muted |= alarm.last_ns <= max(ends) + _SETTLES_NS // 2
        elif alarms:
            incident.found = scene.step
            incident.last_ns = max(incident.last_ns, *(own.last_ns for own in alarms))

    def _is_normal_now(self, incident: Incident, scene: Scene) -> bool:
        """Unasked, only what is judged against a baseline can become normal."""
        settings, minutes = scene.settings, (scene.step - incident.opened) / MINUTE
        overdue = minutes >= (settings.accept_after_minutes or float("inf")) and incident.scope == "cluster"
        return (overdue and incident.modes <= _LEARNED) or str(incident.id) in settings.accept

    def _accept(self, incident: Incident, scene: Scene) -> None:
        alarms = scene.fleet.alarms
        for alarm in (own for key in incident.alarms if (own := alarms.get(key))):
            alarm.muted = True
            if SIGNALS[alarm.name].mode in (*_LEARNED, "share"):
                place = {"group": alarm.group, "node": alarm.node, "subject": alarm.subject}
                self.accepted.append({"time": scene.now_ns, "signal": alarm.name} | place)
        self._write(incident, scene, "accepted")

    def _update(self, incident: Incident, scene: Scene) -> None:
        if not incident.revision:
            incident.measure(self.requests, scene.now_ns)
        until = self._silenced_until(incident, scene)
        size = len(incident.nodes) + len(incident.replicas)
        # After a pause in a replica's traffic, a mitigator that is trying it out needs the news at once.
        trial = rows.affected(incident) if scene.step - incident.resumed < MINUTE else 0
        verdict = f"{incident.causes[0]} {rows.confidence(incident)}"
        headline = f"{verdict} {size} {incident.acknowledged_by} {until} {trial}"
        if headline != incident.headline or scene.step - incident.written >= MINUTE:
            incident.headline = headline
            self._write(incident, scene, None)

    def _silenced_until(self, incident: Incident, scene: Scene) -> int | None:
        if not (controls := self.known.controls).silences:
            return None
        return controls.silenced_until(incident.id, rows.names_of(incident, scene), scene)

    def _write(self, incident: Incident, scene: Scene, resolution: str | None) -> None:
        incident.measure(self.requests, scene.now_ns)
        incident.revision, incident.written = incident.revision + 1, scene.step
        until = self._silenced_until(incident, scene)
        self.rows.append(rows.row_of(incident, scene, resolution) | {"silenced_until": until})


def _calm(incident: Incident, scene: Scene) -> int:
    """The least steps since its last sign. Slowness that took long to see can hide for longer still."""
    if incident.starved:
        return 0
    suspects = (own for key in incident.alarms if (own := scene.fleet.alarms.get(key)) and not own.muted)
    signals = [SIGNALS[own.name] for own in suspects if own.signed > scene.step - _CALM]
    if any(own.mode == "work" or (own.mode, own.power) == ("level", "opens") for own in signals):
        return _LONGEST_CALM
    if incident.causes[0] not in ("slow_replica", "bad_deploy"):
        return 0
    return min(6 * (incident.opened - incident.start_ns // STEP_NS) - MINUTE, _LONGEST_CALM)
