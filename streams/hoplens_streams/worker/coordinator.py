"""The task that plans each step: which messages the routers take, and how far the watermarks move.

Its output is a function of its log. Its work grows with the collectors' messages, and not with their rows.
"""

import json
from collections import defaultdict
from itertools import pairwise, starmap
from operator import itemgetter
from typing import Final

from hoplens_schemas.clock import BEGINNING, MILLISECOND, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import SILENCES
from hoplens_schemas.site import Site
from hoplens_streams.worker import metrics, protocol, snapshot
from hoplens_streams.worker.messages import (
    ROUTERS,
    STEP_BITS,
    Message,
    Outgoing,
    Output,
    Partition,
    Watermark,
)
from hoplens_streams.worker.protocol import Done, Header, Offer, Plan, Run
from hoplens_streams.worker.shuffle import EVERY_TIMELINE, Shuffle
from hoplens_streams.worker.timelines import Timelines

STEPS_IN_FLIGHT = 2
"""No step is planned while so many are unfinished, so that a backlog stays in Kafka."""
_STALLED_NS = 60 * SECOND
"""After so long one is planned anyway, since word of an earlier one may have expired."""
_APPENDED: Final = 4
"""The index of a header's append time."""


class Coordinator:
    name = "coordinator"

    def __init__(self, site: Site, pipeline_id: str, partitions: int) -> None:
        self.offset = 0
        self.offsets: dict[Partition, int] = {}
        """Of the next message in each public partition."""
        self.timelines = Timelines(site)
        self._pipeline_id, self._partitions = pipeline_id, partitions
        self._shuffle = Shuffle(site, f"{self.name}@{pipeline_id}", 0, partitions)
        self._offers: dict[int, tuple[int, Offer]] = {}
        """Each router's latest, with its append time."""
        self._done = [0] * partitions
        self._in_flight: list[int] = []
        self._planned_ns = 0

    def handle(self, message: Message, output: Output) -> None:
        match protocol.decode(message.value):
            case Offer() as offer if offer.router < self._partitions:
                self._offers[offer.router] = message.appended_ns, offer
            case Done(number, step):
                self._done[number] = max(self._done[number], step)
        self._in_flight = [step for step in self._in_flight if step > min(self._done)][-STEPS_IN_FLIGHT:]
        stalled = abs(message.appended_ns - self._planned_ns) > _STALLED_NS
        if len(self._offers) == self._partitions and (len(self._in_flight) < STEPS_IN_FLIGHT or stalled):
            self._planned_ns = message.appended_ns
            self._plan(message.offset, output)

    def save(self) -> bytes:
        return snapshot.pack(
            {
                "offset": self.offset,
                "positions": [[*partition, offset] for partition, offset in self.offsets.items()],
                "timelines": self.timelines.save(),
                "offers": [(ns, protocol.encode(offer).decode()) for ns, offer in self._offers.values()],
                "pace": [self._done, self._in_flight, self._planned_ns],
            }
        )

    def restore(self, data: bytes) -> None:
        saved, _ = snapshot.unpack(data)
        self.offset = int(saved["offset"])
        self.offsets = {
            Partition(str(topic), int(number)): int(at) for topic, number, at in saved["positions"]
        }
        self.timelines.restore(saved["timelines"])
        for appended_ns, text in saved.get("offers", ()):
            offer = protocol.decode(text)
            assert isinstance(offer, Offer)
            self._offers[offer.router] = int(appended_ns), offer
        self._done, self._in_flight, self._planned_ns = saved.get("pace", (self._done, [], 0))

    def _plan(self, offset: int, output: Output) -> None:
        step = (offset + 1) << STEP_BITS
        offers = [self._offers.pop(router) for router in range(self._partitions)]
        # Every router stops where the one that has read least has stopped, so messages keep their order.
        until_ns = min(starmap(_complete_ns, offers))
        more = any(offer.more for _, offer in offers)
        runs, fed = self._take(_due(offers, until_ns), until_ns, f"{self._pipeline_id[:6]}-{offset}")
        self.timelines.pass_time(until_ns, settled=not more)
        watermarks = self._advance(step, fed, output)
        if watermarks:
            self._in_flight.append(step)
        self._shuffle.send(output, offset, {})
        for router in range(self._partitions):
            own_runs = [item for item in runs.items() if item[0].number % self._partitions == router]
            offsets = [item for item in self.offsets.items() if item[0].number % self._partitions == router]
            plan = Plan(step, own_runs, offsets, watermarks, more)
            output.messages.append(Outgoing(Partition(ROUTERS, router), protocol.encode(plan)))

    def _take(
        self, headers: list[tuple[int, Offer, Header]], now_ns: int, epoch: str
    ) -> tuple[dict[Partition, list[Run]], set[str]]:
        """Give each message its timeline. Also returns the timelines that got rows."""
        timelines, offsets = self.timelines, self.offsets
        # This loop sees every message of the cluster, so it makes few objects and few calls.
        firsts: dict[Partition, list[tuple[int, str | None]]] = defaultdict(list)
        held: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for _, offer, header in headers:
            partition, source, first, end, appended_ns, sequence, watermark_ns, time_ns, age_ms, rows = header
            # An offer that was made again, or by a router's former owner, repeats what has been planned.
            if end <= (planned := offsets.get(at := offer.partitions[partition], 0)):
                continue
            offsets[at], name = end, None
            if appended_ns > timelines.now_ns:
                timelines.pass_time(min(appended_ns, now_ns))
            if source != protocol.UNREADABLE:
                source_name, labels = offer.sources[source]
                if not timelines.take(source_name, sequence, watermark_ns):
                    metrics.REPEATS.labels("route").inc()
                elif labels.command:
                    name = EVERY_TIMELINE
                    for other in timelines.open:
                        held[other].append((0, 0))
                elif time_ns is not None:
                    sent_ns = appended_ns - age_ms * MILLISECOND
                    name = timelines.assign(source_name, labels, time_ns, sent_ns, epoch).name
                    if rows:
                        held[name].append((time_ns, rows))
            if not (own := firsts[at]) or own[-1][1] != name:
                own.append((max(first, planned), name))
        for name, taken in held.items():
            timelines.hold(timelines.open[name], max(taken)[0], sum(rows for _, rows in taken))
        runs = {
            at: [Run(first, end, name) for (first, name), (end, _) in pairwise([*own, (offsets[at], None)])]
            for at, own in firsts.items()
        }
        return runs, set(held)

    def _advance(self, step: int, fed: set[str], output: Output) -> dict[str, Watermark]:
        """The watermarks of the timelines that have moved or got rows. Says what is missing on the way."""
        timelines, now_ns = self.timelines, self.timelines.now_ns
        for source, lost in timelines.overdue():
            output.gap(now_ns, "missing", source, lost)
        due = {name: timelines.open[name] for name in sorted(fed)}
        live = next((timeline for timeline in timelines.open.values() if timeline.live), None)
        due |= {timeline.name: timeline for timeline in timelines.advance()}
        for source, tap, start_ns, end_ns in timelines.coverage.gaps(now_ns):
            gap = output.gap(
                now_ns, "unwatched", f"{source} {tap}", range(0), tap=tap, start=start_ns, end=end_ns
            )
            if live:
                self._shuffle.add(live.name, gap)
                due[live.name] = live
        if silent := timelines.fallen_silent():
            row = {"time": max(silent.high_ns, silent.watermark_ns)}
            self._shuffle.add(silent.name, Batch(SILENCES, SILENCES.from_rows([row])))
        return {
            name: Watermark(step, timeline.watermark_ns, json.dumps(timelines.taps_of(timeline)))
            for name, timeline in due.items()
            # The stages start on a recording only once its taps are known.
            if timeline.live or timeline.watermark_ns != BEGINNING
        }


def _complete_ns(offered_ns: int, offer: Offer) -> int:
    """The append time up to which a router has read all its messages."""
    asked_ns = offered_ns - offer.age_ms * MILLISECOND
    return (
        min(max(h[_APPENDED] for h in offer.headers), asked_ns) if offer.more and offer.headers else asked_ns
    )


def _due(offers: list[tuple[int, Offer]], until_ns: int) -> list[tuple[int, Offer, Header]]:
    """The headers up to a time, in order of append time as far as each offer's own order allows."""
    due = []
    for offered_ns, offer in offers:
        latest_ns = 0
        for header in offer.headers:
            # One that seems later than its offer is from before a clock was set back, and does not wait.
            if until_ns < (appended_ns := header[_APPENDED]) <= offered_ns:
                break
            latest_ns = appended_ns if appended_ns > latest_ns else latest_ns
            due.append((latest_ns, offer, header))
    return sorted(due, key=itemgetter(0))
