"""What is wrong where in one step, from the alarms that are on."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from hoplens_streams.detect.causes import FAMILIES, SIGNALS
from hoplens_streams.detect.incidents.scene import Alarm, Evidence, Finding, Scene
from hoplens_streams.detect.signals import MINUTE, STEP_S, amount

_NOTABLE = 1.2
"""Where most samples are not even this much slower than expected, the slowest few tell the story."""
_RULES: Final = {name: rule for family in FAMILIES for name, rule in family.rules.items()}
_LINGERS: Final = {name: rule for family in FAMILIES for name, rule in family.lingers.items()}
_RANKS: Final[dict[str, int]] = {name: rank for rank, name in enumerate(SIGNALS)}


def expire(scene: Scene) -> set[str]:
    """End the alarms whose samples have stopped. Returns those that ended only for lack of data."""
    alarms, starved = scene.fleet.alarms, set()
    for key, alarm in list(alarms.items()):
        alarm.raised = alarm.raised or scene.step
        if alarm.name not in SIGNALS or _is_over(alarm, scene):
            del alarms[key]
        elif scene.step - max(alarm.seen, alarm.raised) >= scene.settings.no_data_minutes * MINUTE:
            starved.add(key)
            del alarms[key]
    return starved


def _is_over(alarm: Alarm, scene: Scene) -> bool:
    signal, quiet = SIGNALS[alarm.name], scene.step - max(alarm.seen, alarm.raised)
    if signal.mode in ("event", "told"):
        passed = 0 < signal.window_s <= STEP_S * (scene.step - max(alarm.signed, alarm.raised))
        return passed and not (alarm.name in _LINGERS and _LINGERS[alarm.name](alarm, scene))
    if quiet < MINUTE or not alarm.firing or alarm.inherited or signal.power != "opens":
        return quiet >= MINUTE
    # A replica that gets no traffic has not recovered. One that serves other requests for long has.
    if signal.place == "replica":
        return scene.replica(alarm.subject).answered > alarm.seen + 5 * MINUTE
    return signal.mode == "latency" and scene.node(alarm.node).served > alarm.seen + MINUTE // 2


def findings(scene: Scene) -> Iterator[Finding]:
    places: defaultdict[tuple[str, ...], list[Alarm]] = defaultdict(list)
    for _, alarm in sorted(scene.fleet.alarms.items()):
        signal = SIGNALS[alarm.name]
        if alarm.signs and not alarm.muted and signal.power != "informs":
            group = alarm.group if signal.place == "group" else "" if signal.hop else signal.cause
            places[signal.hop or "", alarm.node, group].append(alarm)
    for own in places.values():
        if any(alarm.firing for alarm in own):
            for finding in _at_one_place(own, scene):
                if all(family.refine(finding, scene) for family in FAMILIES):
                    yield finding


def _at_one_place(alarms: list[Alarm], scene: Scene) -> Iterator[Finding]:
    """A node's own evidence speaks for all its replicas. Without any, each replica is a place of its own."""
    counting = [alarm for alarm in alarms if _counts(alarm, scene)]
    slow = [a for a in alarms if SIGNALS[a.name].mode in ("latency", "work") and a not in counting]
    slow = [alarm for alarm in slow if SIGNALS[alarm.name].mode == "latency" or _holds(alarm, scene)]
    shared = [alarm for alarm in counting if SIGNALS[alarm.name].place != "replica"]
    felt = any(SIGNALS[alarm.name].mode in ("latency", "work") for alarm in alarms)
    powers = {SIGNALS[alarm.name].power for alarm in shared if SIGNALS[alarm.name].cause != "unknown"}
    if "opens" in powers or ("confirms" in powers and felt):
        yield _finding(counting, slow, scene, whole_node=True)
        return
    replicas = sorted({alarm.subject for alarm in counting if alarm not in shared})
    for name in replicas:
        own = [alarm for alarm in counting if alarm.subject == name and alarm not in shared]
        suspect = [a for a in slow if a.subject == name and SIGNALS[a.name].place == "replica"]
        yield _finding(own + [a for a in shared if SIGNALS[a.name].power != "opens"], suspect, scene)
    if not replicas and any(SIGNALS[alarm.name].power == "opens" for alarm in shared):
        yield _finding(shared, [], scene)


def _counts(alarm: Alarm, scene: Scene) -> bool:
    return alarm.firing and alarm.lasted_s >= SIGNALS[alarm.name].lasts_s and _holds(alarm, scene)


def _holds(alarm: Alarm, scene: Scene) -> bool:
    return alarm.inherited or alarm.name not in _RULES or _RULES[alarm.name](alarm, scene)


def _finding(counting: list[Alarm], suspect: list[Alarm], scene: Scene, whole_node: bool = False) -> Finding:
    leading = [alarm for alarm in counting if SIGNALS[alarm.name].power == "opens"] or counting
    head, signal = leading[0], SIGNALS[leading[0].name]
    evidence = {}
    for alarm in sorted(counting + suspect, key=lambda own: _RANKS[own.name]):
        own = SIGNALS[alarm.name]
        decisive = alarm in counting and (whole_node or own.power == "opens")
        subject, replica = ("", alarm.subject) if own.place == "replica" else (alarm.subject, "")
        evidence[f"{alarm.name} {subject}"] = Evidence(
            own.cause, _words(alarm), own.power if decisive else "explains", replica=replica
        )
    replicas = sorted({own.subject for own in counting + suspect if SIGNALS[own.name].place == "replica"})
    if not replicas and whole_node and signal.hop == "cluster":
        replicas = alone if len(alone := scene.replicas_on(head.node)) == 1 else []
    wide = signal.place == "group"
    return Finding(
        "cluster" if signal.hop else "monitoring",
        signal.hop,
        head.node,
        scene.replica(replicas[0]).group if replicas else head.group * wide,
        min(alarm.start_ns for alarm in leading),
        max(alarm.last_ns for alarm in leading),
        counting + suspect,
        evidence,
        replicas,
        whole_node and not wide,
        wide,
    )


def _words(alarm: Alarm) -> str:
    signal, (now, usual) = SIGNALS[alarm.name], alarm.figures()
    if signal.mode == "share":
        now = alarm.total / max(alarm.trials, 1)
    elif signal.mode in ("event", "told", "silence"):
        now = alarm.total if signal.mode == "event" else alarm.signs[-1].value
    return signal.text.format(
        now=amount(abs(now), signal.unit),
        usual=amount(abs(usual), signal.unit),
        times=f"{alarm.peak if alarm.peak >= _NOTABLE else alarm.factor(0.9):.1f}",
        count=amount(alarm.total, ""),
        subject=alarm.subject,
        note=alarm.signs[-1].note,
    )
