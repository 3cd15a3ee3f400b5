"""The router: from the collectors' topics to the stages' logs.

Its own log holds ticks. Each says how far to read every public partition, and the router merges those
messages by append time. So its output, like a stage's, is a function of one log. It does no I/O.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

from hoplens_schemas.clock import BEGINNING
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.incidents import SILENCES
from hoplens_schemas.site import Site
from hoplens_streams.worker import intake, metrics, snapshot
from hoplens_streams.worker.effects import ROUTE, Effects, Entry, Forwarder, Mark, Place, Skip, dead_letter
from hoplens_streams.worker.timelines import Timelines

_TICK_FORMAT = 1
_SEQUENCE_BITS = 28

_Rows = dict[tuple[str, Record], list[tuple[Entry, intake.Rows]]]


def encode_tick(ends: Mapping[Place, int]) -> bytes:
    return json.dumps(
        {"format": _TICK_FORMAT, "ends": [[*place, end] for place, end in ends.items()]}
    ).encode()


def decode_tick(value: bytes) -> dict[Place, int]:
    tick = json.loads(value)
    if tick["format"] != _TICK_FORMAT:
        raise ValueError(f"tick format {tick['format']!r} is unknown")
    return {Place(str(topic), int(partition)): int(end) for topic, partition, end in tick["ends"]}


class Router:
    def __init__(self, site: Site, pipeline_id: str, partitions: int) -> None:
        self.offset = 0
        """Of the tick that is being done, or comes next."""
        self.positions: dict[Place, int] = {}
        self.timelines = Timelines(site)
        self._pipeline_id = pipeline_id
        self._forwarder = Forwarder(site, f"{ROUTE}@{pipeline_id}", -1, partitions)

    @property
    def version(self) -> int:
        """Rises with every step."""
        return max(self._forwarder.sequence, self.offset << _SEQUENCE_BITS)

    def step(self, tick: Entry, items: Sequence[Entry | Skip], *, last: bool) -> Effects:
        """Route the next messages that `tick` covers."""
        items = [
            item._replace(appended_ns=tick.appended_ns)
            if isinstance(item, Entry) and item.appended_ns > tick.appended_ns
            else item
            for item in items
        ]
        effects = Effects()
        step = self._forwarder.sequence = self.version + 1
        rows: _Rows = defaultdict(list)
        latest: dict[str, int] = {}
        epoch = f"{self._pipeline_id[:6]}-{self.offset}"
        arrivals = intake.read_all([item for item in items if isinstance(item, Entry)])
        for item in items:
            if isinstance(item, Entry):
                self.positions[item.place] = item.offset + 1
                self._take(item, next(arrivals), rows, epoch, latest, effects)
            else:
                self.positions[item.place] = item.offsets.stop
                if item.expired:
                    effects.gap(tick.appended_ns, "expired", str(item.place), item.offsets)
        fed = dict.fromkeys(latest, 0)
        for (name, _), parts in rows.items():
            fed[name] += self._route(effects, name, parts)
        fed_timelines = [self.timelines.open[name] for name, count in fed.items() if count]
        for timeline in fed_timelines:
            self.timelines.hold(timeline, latest[timeline.name], fed[timeline.name])
        if last:
            self.timelines.pass_time(tick.appended_ns, tick=True)
        for source, lost in self.timelines.overdue():
            effects.gap(self.timelines.now_ns, "missing", source, lost)
        moved = self.timelines.advance()
        if silent := self.timelines.fallen_silent():
            row = {"time": max(silent.high_ns, silent.watermark_ns)}
            self._forwarder.rows(effects, silent.name, Batch(SILENCES, SILENCES.from_rows([row])))
        for name, timeline in {t.name: t for t in (*fed_timelines, *moved)}.items():
            # The stages start on a recording only once its taps are known.
            if timeline.live or timeline.watermark_ns != BEGINNING:
                taps = json.dumps(self.timelines.taps_of(timeline))
                self._forwarder.mark(effects, name, 0, Mark(step, timeline.watermark_ns, taps))
        if last:
            self.offset = tick.offset + 1
        return effects

    def save(self) -> bytes:
        return snapshot.pack(
            {
                "offset": self.offset,
                "sequence": self._forwarder.sequence,
                "positions": [[*place, position] for place, position in self.positions.items()],
                "timelines": self.timelines.save(),
            }
        )

    def restore(self, data: bytes) -> None:
        saved, _ = snapshot.unpack(data)
        self.offset, self._forwarder.sequence = int(saved["offset"]), int(saved["sequence"])
        self.positions = {Place(str(topic), int(number)): int(at) for topic, number, at in saved["positions"]}
        self.timelines.restore(saved["timelines"])

    def _take(
        self,
        entry: Entry,
        arrival: intake.Arrival | Exception,
        rows: _Rows,
        epoch: str,
        latest: dict[str, int],
        effects: Effects,
    ) -> None:
        self.timelines.pass_time(entry.appended_ns)
        if isinstance(arrival, Exception):
            effects.then.append(dead_letter(ROUTE, entry.origin, entry.value, arrival))
            return
        source, sequence, watermark_ns, part, sighting = arrival
        if not self.timelines.take(source, sequence, watermark_ns):
            metrics.REPEATS.labels(ROUTE).inc()
        elif sighting is not None:
            name = self.timelines.place(source, sighting, epoch).name
            if part is not None:
                rows[name, part.record].append((entry, part))
                latest[name] = max(latest.get(name, 0), sighting.time_ns)

    def _route(self, effects: Effects, timeline: str, parts: Sequence[tuple[Entry, intake.Rows]]) -> int:
        """Send many messages' rows on as one batch, and return how many went to a stage."""
        batch = intake.joined([part for _, part in parts])
        try:
            intake.check_values(batch)
            forwarded = self._forwarder.rows(effects, timeline, batch)
        except Exception as error:  # A stage's keys may fail in any way on values that it did not expect.
            if len(parts) > 1:
                halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
                return sum(self._route(effects, timeline, half) for half in halves)
            entry = parts[0][0]
            effects.then.append(dead_letter(ROUTE, entry.origin, entry.value, error))
            return 0
        metrics.ROWS_IN.labels(ROUTE, batch.record.name).inc(len(batch.table))
        if not forwarded and batch.record.stored:
            effects.stored.append(batch)
        return len(batch.table) if forwarded else 0
