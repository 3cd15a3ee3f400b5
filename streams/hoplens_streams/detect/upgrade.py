"""Checkpoints and messages from before detection was partitioned, when one stage took raw rows.

Its baselines and budgets are sent to their partitions, and its incidents on to the stage that now keeps them.
Raw rows that it had not judged, or not yet read, are made into windows here.
"""

import json
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import BEGINNING
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.requests import ATTEMPTS, OPEN_ATTEMPTS
from hoplens_schemas.records.windows import MOVED_BASELINES, MOVED_INCIDENTS
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, floats, with_columns
from hoplens_streams.detect import saved
from hoplens_streams.detect.alarm import FIRES, SUSPECT
from hoplens_streams.detect.causes import CAUSES, SIGNALS
from hoplens_streams.detect.expect.baselines import (
    LEAST_SAMPLES,
    MAX_SAMPLES,
    NAMES,
    Baselines,
    baseline_keys,
)
from hoplens_streams.detect.expect.history import YARDSTICK
from hoplens_streams.detect.incidents.impact import Impact, Waits
from hoplens_streams.detect.incidents.incident import Incident
from hoplens_streams.detect.incidents.scene import Alarm, Evidence, Fact, Node, Sign
from hoplens_streams.detect.incidents.tracker import Knowledge
from hoplens_streams.detect.objectives import Budget, Budgets, Minute
from hoplens_streams.detect.signals import HOUR, STEP_NS
from hoplens_streams.detect.windows.stages import NodeWindows, RequestWindows, unsent_in
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.stage import Stage, State

FORMER_INPUTS: Final = tuple(
    r for r in (*NodeWindows.inputs, REQUEST_TIMINGS) if r not in (ATTEMPTS, OPEN_ATTEMPTS)
)

_SEPARATOR = "\x1f"
_PREFIX = "former."

Json = dict[str, Any]


def is_former(state: State) -> bool:
    return "known" in state


class Former:
    """The part of the detect stage that deals with them. It costs nothing until there are any."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._stages: list[Stage] = []
        self._unsent: list[Batch] = []

    def feed(self, batch: Batch) -> None:
        self._stages = self._stages or [NodeWindows(self._site), RequestWindows(self._site)]
        if batch.record is REQUEST_TIMINGS:
            batch = Batch(REQUEST_TIMINGS, _with_outcomes(batch.table))
        self._stages[batch.record is REQUEST_TIMINGS].feed(batch)

    def advance(self, watermark_ns: int) -> list[Batch]:
        results, self._unsent = self._unsent, []
        for stage in self._stages:
            results += stage.advance(watermark_ns)
        # Its sources now report to another stage, and must not seem to have fallen silent here.
        return [_without_silences(batch) for batch in results] if self._stages else results

    def save(self) -> State:
        state = {
            f"{_PREFIX}{n}.{key}": table
            for n, stage in enumerate(self._stages)
            for key, table in stage.save().items()
        }
        return state | {f"{_PREFIX}unsent.{batch.record.name}": batch.table for batch in self._unsent}

    def restore(self, state: State) -> None:
        def within(prefix: str) -> State:
            return {key.removeprefix(prefix): table for key, table in state.items() if key.startswith(prefix)}

        own = within(_PREFIX)
        moved = [
            Batch(r, r.conform(own[key]))
            for r in (MOVED_BASELINES, MOVED_INCIDENTS)
            if (key := f"unsent.{r.name}") in own
        ]
        self._unsent = moved + unsent_in(own)
        if within(f"{_PREFIX}0."):
            self._stages = [NodeWindows(self._site), RequestWindows(self._site)]
            for n, stage in enumerate(self._stages):
                stage.restore(within(f"{_PREFIX}{n}."))

    def restore_former(self, state: State) -> tuple[int, Batch]:
        """Returns how far it had judged, and its baselines, which its remaining rows need here too."""
        (head,) = state["known"].to_pylist()
        if head["format"] not in (1, 2):
            raise ValueError(f"detect's state has format {head['format']}; this release reads 1 and 2")
        known, time = json.loads(head["json"]), max(head["judged_ns"], BEGINNING, 0)
        baselines = (
            known["memory"].pop("baselines")
            if head["format"] == 1
            else {r["key"]: r for r in state["baselines"].to_pylist()}
        )
        rows = [{"time": time} | row for row in _moved(baselines, known.pop("budgets"))]
        moved = Batch(MOVED_BASELINES, MOVED_BASELINES.from_rows(rows))
        incidents = MOVED_INCIDENTS.from_rows([{"time": time, "json": json.dumps(known)}])
        self._unsent = [moved, Batch(MOVED_INCIDENTS, incidents), *unsent_in(state)]
        for record in FORMER_INPUTS:
            if (key := f"waiting.{record.name}") in state:
                self._stages = self._stages or [NodeWindows(self._site), RequestWindows(self._site)]
                self.feed(Batch(record, record.conform(state[key])))
        # What waited there has been passed on to the store already, or is among the unsent.
        if self._stages:
            self._stages[0].advance(BEGINNING)
        return head["judged_ns"], Batch(
            MOVED_BASELINES, moved.table.filter(equals(moved.table, "kind", "baseline"))
        )


def take_over(table: pa.Table, baselines: Baselines, budgets: Budgets, site: Site) -> None:
    for kind, text in zip(table["kind"].to_pylist(), table["json"].to_pylist(), strict=True):
        if kind == "budget":
            budget = saved.codec(Budget).validate_json(text)
            own = budgets.all.setdefault(budget.key, budget)
            own.minutes = sorted(
                {m.number: m for m in (*budget.minutes, *own.minutes)}.values(), key=lambda m: m.number
            )
    table = table.filter(equals(table, "kind", "baseline"))
    rows = [json.loads(text) for text in table["json"].to_pylist()]
    signal, node, subject, kind = (
        hash_text(pa.array([row[name] for row in rows], pa.string())) for name in NAMES
    )
    groups = hash_text(table["group"])
    slots, _ = baselines.add(baseline_keys(mix(signal, groups, node, subject), kind), site.detect.max_series)
    taken = [
        n for n, slot in enumerate(slots.tolist()) if slot and baselines["learned"][slot] < rows[n]["learned"]
    ]
    for slot, group, row in ((slots[n], groups[n], rows[n]) for n in taken):
        baselines.forget(slot)
        for name, value in (
            row | {"group": group, "yardstick": row["signal"] == YARDSTICK and not row["node"]}
        ).items():
            if isinstance(value, list):
                baselines[name][slot, : len(value)] = value
            else:
                baselines[name][slot] = value
    baselines.fit(slots[taken][baselines["learned"][slots[taken]] >= LEAST_SAMPLES])


def take_over_incidents(table: pa.Table, known: Knowledge) -> None:
    for old in map(json.loads, table["json"].to_pylist()):
        memory, known.step = old["memory"], max(known.step, old["tick"])
        for name, own in memory["nodes"].items():
            node = known.fleet.nodes.setdefault(name, Node(own["seen"], own["served"]))
            node.services |= own["services"]
            if own["job"][0]:
                node.facts.setdefault("job", [Fact(own["job"][0], own["job"][1], -1)])
        alarms = {
            key: _alarm(own)
            for key, own in memory["watches"].items()
            if own["score"] and own["name"] in SIGNALS
        }
        known.fleet.alarms = {alarm.key: alarm for alarm in alarms.values()} | known.fleet.alarms
        known.faults |= {f"service {name}": step for name, step in old["explained"].items()}
        ids = {incident.id for incident in known.incidents}
        known.incidents += [_incident(own, alarms, known) for own in old["incidents"] if own["id"] not in ids]


def _moved(baselines: Json, budgets: Json) -> Iterator[Json]:
    for key, old in baselines.items():
        names = dict(zip(NAMES, key.split(_SEPARATOR), strict=True))
        if (signal := SIGNALS.get(names["signal"])) is None or signal.mode not in ("latency", "level"):
            continue
        rings, hours = {name: old[name][-MAX_SAMPLES:] for name in ("values", "sizes")}, old["hours"]
        hours = [hours.get(str(hour), 0) for hour in range(24)] if isinstance(hours, dict) else hours
        learned = old.get("learned", 0) if len(rings["values"]) == MAX_SAMPLES else 0
        step = old["hour"] * HOUR
        row = names | rings | {"hours": np.nan_to_num(hours).tolist()}
        row["learned"] = max(learned, len(rings["values"]))
        # It is written again only once it has learned something here.
        row |= {"born": step, "seen": step, "fitted_at": step, "written": step + 1}
        group = names["subject" if signal.mode == "latency" else "node"]
        yield {"group": group, "kind": "baseline", "json": json.dumps(row)}
    for old in budgets.values():
        minutes = [Minute(m["number"], m["requests"], m["missed"], 0, m["level"]) for m in old["minutes"]]
        budget = Budget("service", old["service"], old["objective"], minutes, alarm=(old["alarm"] or [""])[0])
        text = saved.codec(Budget).dump_json(budget).decode()
        yield {"group": old["service"], "kind": "budget", "json": text}


def _alarm(old: Json) -> Alarm:
    signal = SIGNALS[old["name"]]
    place = old["subject"] if signal.mode == "latency" else old["node"] or old["subject"]
    group = "" if signal.mode == "told" else place
    alarm = Alarm(old["name"], group, old["node"], old["subject"], inherited=True)
    alarm.score, alarm.firing = FIRES if old["firing"] else SUSPECT, old["firing"]
    alarm.start_ns, alarm.last_ns, alarm.seen = old["first_ns"], old["last_ns"], old["seen"]
    alarm.signs = [Sign(at, value, usual, old["note"]) for at, value, usual in old["recent"]]
    alarm.signed, alarm.raised = old["last_ns"] // STEP_NS + 1, old["seen"]
    alarm.total = alarm.trials = old["recent"][-1][1] if old["recent"] else 0
    return alarm


def _incident(old: Json, alarms: dict[str, Alarm], known: Knowledge) -> Incident:
    steps = ("opened", "found", "written")
    same = ("id", "scope", "hop", "start_ns", "last_ns", "revision", "nodes", "starved", *steps)
    incident = Incident(**{name: old[name] for name in same}, models=[""])
    incident.whole_nodes = list(old["nodes"])
    incident.steps = {c: n for c, n in old["steps"].items() if c in CAUSES}
    for key, (cause, node, words) in old["evidence"].items():
        context = key == "numa" or cause not in CAUSES
        incident.evidence[key] = (
            node,
            Evidence("numa_bottleneck", words, "context") if context else Evidence(cause, words),
        )
    incident.alarms = {alarms[key].key: (0, 0, 0) for key in old["watches"] if key in alarms}
    service = old["service"]
    if incident.scope == "objective":
        # Its alarm comes again when the next minute ends.
        incident.wide, incident.groups, incident.found = True, [f"service {service}"], known.step + HOUR // 30
    elif service:
        incident.services = [service]
    incident.impact = _impact(old)
    return incident


def _impact(old: Json) -> Impact:
    impact = Impact(counted=(old["found"] * STEP_NS, old["last_ns"]))
    for hit in old["hit"].values():
        impact.clients |= {client: max(count, impact.clients.get(client, 0)) for client, count in hit.items()}
    impact.requests = sum(impact.clients.values())
    if old["worst"] and old["service"]:
        waits = impact.streams if old["waited"] == "TTFT" else impact.wholes
        waits.setdefault(old["service"], Waits()).add(
            old["worst"][0], old["worst"][1], max(impact.requests, 1), False
        )
    return impact


def _with_outcomes(table: pa.Table) -> pa.Table:
    """Rows from before requests had outcomes show only a status."""
    if table["outcome"].null_count < len(table):
        return table
    status = floats(table, "status")
    failed = (status >= 500) | (status == 429)
    return with_columns(
        table, failed=pa.array(failed, mask=~failed & ~equals(table, "ending", "complete", "quiet"))
    )


def _without_silences(batch: Batch) -> Batch:
    if "signal" not in batch.table.column_names or "firing" not in batch.table.column_names:
        return batch
    return Batch(batch.record, batch.table.filter(~equals(batch.table, "signal", "samples", "frames")))
