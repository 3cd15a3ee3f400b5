"""The life cycle of incidents, one step at a time."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.incidents import BASELINES, BURN_RATES, INCIDENTS
from hoplens_schemas.site import Site
from hoplens_streams.detect import objectives
from hoplens_streams.detect.baseline import Baselines
from hoplens_streams.detect.findings import Finding, findings
from hoplens_streams.detect.incident import Incident
from hoplens_streams.detect.judge import Judge
from hoplens_streams.detect.memory import Memory
from hoplens_streams.detect.readings import SEPARATOR, Readings
from hoplens_streams.detect.signals import MINUTE, SIGNALS, TICK_NS, names_of

MAX_OPEN = 1000
_CALM = MINUTE // 2
"""An incident is over when nothing has spoken for it in this many steps."""
_AFTERMATH = 7 * MINUTE
"""A fault stays in the short window of a burn rate for this long."""
_BASELINES_EVERY = 15 * MINUTE


@dataclass
class Knowledge:
    """All that lasts from one step to the next, besides baselines."""

    memory: Memory = field(default_factory=Memory)
    incidents: list[Incident] = field(default_factory=list)
    budgets: dict[str, objectives.Budget] = field(default_factory=dict)
    explained: dict[str, int] = field(default_factory=dict)
    """For each service with objectives, the latest step in which a fault was open on it."""
    tick: int = 0


class Detector:
    def __init__(self, site: Site, counters: Counter[str], known: Knowledge, baselines: Baselines) -> None:
        self.known, self.baselines = known, baselines
        self._site, self._counters = site, counters
        self._judge = Judge(known.memory, baselines, site.detect, counters)
        self._baseline_rows: list[pa.Table] = []
        self._rows: defaultdict[Record, list[dict[str, Any]]] = defaultdict(list)

    def step(self, tick: int, readings: Readings) -> None:
        known = self.known
        if known.tick and tick // _BASELINES_EVERY > known.tick // _BASELINES_EVERY:
            self._write_baselines(tick)
        known.tick = tick
        frozen = {(i.hop, node) for i in known.incidents if i.scope == "cluster" for node in i.nodes}
        watches = self._judge.step(tick, readings, frozen)
        # Open incidents are brought up to date first, since their cause decides which nodes join them.
        found = findings(watches, known.memory.nodes)
        for finding in sorted(found, key=lambda f: not any(i.holds(f) for i in known.incidents)):
            self._place(finding)
        self._rows[BURN_RATES] += objectives.step(
            known.budgets, tick, readings.each(*names_of("objective")), self._site
        )
        for incident in known.incidents:
            if incident.scope == "cluster":
                incident.measure(known.memory, self.baselines)
                nodes = (known.memory.nodes[name] for name in incident.nodes if name in known.memory.nodes)
                services = {service for node in nodes for service in node.services}
                known.explained |= dict.fromkeys(services & self._site.services.keys(), tick)
        for alarm in objectives.alarms(known.budgets, tick):
            unexplained = tick - known.explained.get(alarm.service or "", 0) > _AFTERMATH
            if unexplained or any(incident.holds(alarm) for incident in known.incidents):
                self._place(alarm)
        known.incidents = [incident for incident in known.incidents if self._stays_open(incident)]

    def finish(self) -> None:
        """The input has ended."""
        known = self.known
        self._rows[BURN_RATES] += objectives.step(known.budgets, known.tick + MINUTE, [], self._site)
        for incident in known.incidents:
            self._write(incident, "input_ended")
        self._write_baselines(known.tick + 1)

    def take(self) -> list[Batch]:
        rows, self._rows = self._rows, defaultdict(list)
        baselines, self._baseline_rows = self._baseline_rows, []
        batches = [Batch(r, r.from_rows(rows[r])) for r in (INCIDENTS, BURN_RATES) if rows[r]]
        return batches + [Batch(BASELINES, table) for table in baselines]

    def _place(self, finding: Finding) -> None:
        incidents, tick = self.known.incidents, self.known.tick
        incident = next((i for i in incidents if i.holds(finding)), None)
        incident = incident or next((i for i in incidents if i.spreads_to(finding)), None)
        if incident is None:
            if len(incidents) >= MAX_OPEN:
                self._counters["findings_dropped"] += 1
                return
            name = f"{finding.hop} {finding.node} {finding.service} {min(finding.evidence)} {tick}"
            # 63 bits, so that it fits the integers of TOML and of most languages.
            number = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 1
            incident = Incident(number, finding.scope, finding.hop, finding.first_ns, tick)
            incident.service = finding.service
            incidents.append(incident)
        incident.add(finding, tick)

    def _stays_open(self, incident: Incident) -> bool:
        tick = self.known.tick
        incident.starved |= incident.found < tick and not self._judge.starved.isdisjoint(incident.watches)
        if tick - incident.found >= _CALM:
            self._write(incident, "no_data" if incident.starved else "recovered")
            return False
        if incident.revision and self._accepted(incident):
            self._judge.relearn(set(incident.nodes), incident.hop)
            self._write(incident, "accepted")
            return False
        headline = f"{incident.cause} {incident.confidence()} {len(incident.nodes)}"
        if headline != incident.headline or tick - incident.written >= MINUTE:
            incident.headline = headline
            self._write(incident, None)
        return True

    def _accepted(self, incident: Incident) -> bool:
        """Only what is judged against a baseline can become normal: a plain fault would open again."""
        settings, modes = self._site.detect, {SIGNALS[name].mode for name in incident.signals}
        if not modes or not modes <= {"latency", "level", "beat"}:
            return False
        minutes = (self.known.tick - incident.opened) / MINUTE
        overdue = incident.scope == "cluster" and minutes >= (settings.accept_after_minutes or float("inf"))
        return overdue or str(incident.id) in settings.accept

    def _write(self, incident: Incident, resolution: str | None) -> None:
        incident.revision += 1
        incident.written = self.known.tick
        self._rows[INCIDENTS].append(incident.row(self.known.tick, self.known.memory, resolution))

    def _write_baselines(self, tick: int) -> None:
        baselines = self.baselines
        slots = np.flatnonzero(baselines.ready(np.arange(len(baselines.slots) + 1)))
        if not len(slots):
            return
        keys = list(baselines.slots)
        places = zip(*(keys[slot - 1].split(SEPARATOR) for slot in slots.tolist()), strict=True)
        columns: dict[str, Any] = dict(zip(("signal", "node", "subject", "workload"), places, strict=True))
        signals = [SIGNALS[name] for name in columns["signal"]]
        columns |= {name: baselines[name][slots] for name in ("median", "tail", "jitter")} | {
            "time": np.full(len(slots), tick * TICK_NS),
            "signal": [signal.learned for signal in signals],
            "hop": [signal.hop for signal in signals],
            "unit": [signal.unit for signal in signals],
            "ms_per_kb": 1000 * baselines["slope"][slots],
            "samples": baselines["count"][slots],
            "hours_known": np.isfinite(baselines["hours"][slots]).sum(axis=1),
        }
        self._baseline_rows.append(BASELINES.from_columns(columns))
