"""Combining the collectors' watermarks.

Sources whose rows belong together share a timeline, and each timeline has its own watermark and its own
copy of every stage. So an old recording, or a host with a wild clock, neither closes the live windows nor
finds its own closed. Waiting is measured by Kafka's append times, never by a worker's clock, so a replay
decides the same.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from hoplens_schemas.clock import BEGINNING, END, SECOND
from hoplens_schemas.site import Site
from hoplens_streams.worker import metrics
from hoplens_streams.worker.coverage import Coverage
from hoplens_streams.worker.sources import Source

_CLOCK_SET_BACK_NS = 60 * SECOND
_SAME_RECORDING_NS = 3600 * SECOND
_DRAIN_NS = 10 * SECOND
_CLOSE_LIVE_NS = 1800 * SECOND
MAX_TIMELINES = 64
MAX_SOURCES = 20_000
MAX_TAP_CHARACTERS = 32_768
"""Of all the names of one timeline's taps, since every watermark carries them."""
_MAX_HELD_STEPS = 1000

log = logging.getLogger(__name__)


class Labels(NamedTuple):
    """What a source says of itself."""

    recorded: bool = False
    command: bool = False
    host: str = ""
    taps: tuple[str, ...] = ()
    expects: tuple[str, ...] = ()
    """The taps in its collector's site file."""
    begins_ns: int = END
    ends_ns: int = END
    """A recording's span. END stands for unknown."""


class Sighting(NamedTuple):
    """What one message shows of its source."""

    time_ns: int
    """Its latest row or its watermark."""
    labels: Labels

    @property
    def first_ns(self) -> int:
        return min(self.labels.begins_ns, self.time_ns)


@dataclass
class Timeline:
    name: str
    live: bool
    low_ns: int
    high_ns: int
    watermark_ns: int = BEGINNING
    members: dict[str, None] = field(default_factory=dict)
    """The sources that it waits for, in a fixed order."""
    taps: list[str] = field(default_factory=list)
    expects: list[str] = field(default_factory=list)
    gathering_since: int | None = None
    """While more taps may join, the watermark stays at the beginning."""
    quiet_since: int | None = None
    lost_a_source: bool = False
    held: list[tuple[int, int]] = field(default_factory=list)
    """The time and number of the rows that the watermark has not passed."""


class Timelines:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._idle_ns = int(site.worker.idle_s * SECOND)
        self._tolerance_ns = int(site.worker.clock_tolerance_s * SECOND)
        self._skew_ns = int(site.clocks.max_skew_s * SECOND)
        # A longer pause in the log means that Kafka or the workers were away, not that the sources were.
        self._stride_ns = int((site.worker.step_s + 1) * SECOND)
        self.coverage = Coverage()
        self.open: dict[str, Timeline] = {}
        self.now_ns = 0
        """The latest append time."""
        self.clock = 0
        """Nanoseconds for which the log has been running."""
        self._founded = 0
        self._sources: dict[str, Source] = {}
        self._incomplete: dict[str, None] = {}
        self._fallen_silent: Timeline | None = None

    def pass_time(self, appended_ns: int, *, settled: bool = False) -> None:
        """Only a time up to which all messages are `settled` can show that Kafka's clock was set back."""
        self.clock += min(max(appended_ns - self.now_ns, 0), self._stride_ns)
        if appended_ns > self.now_ns or (settled and appended_ns < self.now_ns - _CLOCK_SET_BACK_NS):
            self.now_ns = appended_ns

    def take(self, name: str, sequence: int, watermark_ns: int) -> bool:
        """Note a message. False if it is a repeat."""
        # The last to be heard stands last, and is the last to be forgotten.
        source = self._sources[name] = self._sources.pop(name) if name in self._sources else Source()
        fresh = source.take(sequence, watermark_ns, self.clock)
        if source.ahead:
            self._incomplete[name] = None
        return fresh

    def assign(self, name: str, labels: Labels, time_ns: int, sent_ns: int, epoch: str) -> Timeline:
        """The timeline of a message that was taken. `epoch` makes a new one's name unique.

        `time_ns` is of its latest row or its watermark, and `sent_ns` is when it was made, on Kafka's clock.
        """
        source, recorded = self._sources[name], labels.recorded
        live = not recorded and abs(time_ns - sent_ns) <= self._tolerance_ns
        timeline = self.open.get(source.timeline or "")
        if timeline is None or (not recorded and timeline.live != live):
            if timeline is not None:
                timeline.members.pop(name, None)
                self.coverage.left(name, ended=False)
            if not (live or recorded):
                offset_s = (time_ns - sent_ns) / SECOND
                log.warning("%s is %+.0f s off Kafka's clock, so its rows are kept apart", name, offset_s)
                metrics.EVENTS.labels("route", "source_off_clock").inc()
            sighting = Sighting(time_ns, labels)
            timeline = self._find(sighting, live) or self._found(sighting, live, epoch)
            self._join(timeline, source, sighting)
        if self.clock - source.moved_at < self._idle_ns:
            timeline.members[name] = None
            if live and labels.taps:
                self.coverage.heard(name, labels.host, labels.taps, time_ns, sent_ns)
        if recorded and timeline.gathering_since is not None:
            timeline.gathering_since = self.clock
        if time_ns > timeline.high_ns:
            timeline.high_ns = time_ns
        if time_ns < timeline.low_ns or labels.begins_ns < timeline.low_ns:
            timeline.low_ns = min(time_ns, labels.begins_ns)
        return timeline

    def hold(self, timeline: Timeline, time_ns: int, rows: int) -> None:
        """Note rows that went to the stages."""
        if len(timeline.held) >= _MAX_HELD_STEPS:
            last_ns, last_rows = timeline.held.pop()
            time_ns, rows = max(time_ns, last_ns), rows + last_rows
        timeline.held.append((time_ns, rows))

    def overdue(self) -> Iterator[tuple[str, range]]:
        """Give up the messages that should have come by now."""
        for name in list(self._incomplete):
            source = self._sources[name]
            for lost in source.give_up(self.clock, self._idle_ns // 2):
                yield name, lost
            if not source.ahead:
                del self._incomplete[name]

    def advance(self) -> list[Timeline]:
        """Move the watermarks, and return the timelines whose did. One that reaches END is closed."""
        moved = []
        for timeline in list(self.open.values()):
            watermark_ns = self._promised(timeline)
            if (forced_ns := self._forced(timeline)) > watermark_ns:
                metrics.EVENTS.labels("route", "max_held_rows").inc()
                watermark_ns = forced_ns
            if timeline.live and watermark_ns != END:
                # A source with a fast clock must not close windows that others have yet to fill.
                watermark_ns = min(watermark_ns, self.now_ns + self._skew_ns)
            if watermark_ns > timeline.watermark_ns:
                moved.append(timeline)
                timeline.watermark_ns = watermark_ns
                timeline.held = [entry for entry in timeline.held if entry[0] >= watermark_ns]
            if watermark_ns == END:
                del self.open[timeline.name]
        self._forget()
        self._show()
        return moved

    def fallen_silent(self) -> Timeline | None:
        """The live timeline, if its last source was given up in the latest `advance`."""
        silent, self._fallen_silent = self._fallen_silent, None
        return silent

    def taps_of(self, timeline: Timeline) -> list[str]:
        """A recording has the taps that came, as in `analyze`. A live tap that is declared may yet come."""
        declared = (*self._site.taps, *timeline.expects) if timeline.live else ()
        return sorted({*timeline.taps, *declared})

    def save(self) -> dict[str, Any]:
        return {
            "clocks": [self.now_ns, self.clock, self._founded],
            "open": [vars(timeline) for timeline in self.open.values()],
            "sources": {name: vars(source) for name, source in self._sources.items()},
            "incomplete": list(self._incomplete),
            "watchers": self.coverage.save(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.now_ns, self.clock, self._founded = TypeAdapter(list[int]).validate_python(saved["clocks"])
        self.open = {t.name: t for t in TypeAdapter(list[Timeline]).validate_python(saved["open"])}
        self._sources = TypeAdapter(dict[str, Source]).validate_python(saved["sources"])
        self._incomplete = dict.fromkeys(saved["incomplete"])
        self.coverage.restore(saved.get("watchers", {}))
        if set(self._incomplete).union(*(t.members for t in self.open.values())) - self._sources.keys():
            raise ValueError("it waits for a source that it does not know")

    def _find(self, sighting: Sighting, live: bool) -> Timeline | None:
        if live:
            return next((timeline for timeline in self.open.values() if timeline.live), None)

        def distance(timeline: Timeline) -> int:
            return abs(timeline.low_ns - sighting.first_ns)

        candidates = [timeline for timeline in self.open.values() if self._fits(sighting, timeline)]
        if not candidates and len(self.open) >= MAX_TIMELINES:
            metrics.EVENTS.labels("route", "too_many_timelines").inc()
            candidates = [timeline for timeline in self.open.values() if not timeline.live]
        return min(candidates, key=distance, default=None)

    def _fits(self, sighting: Sighting, timeline: Timeline) -> bool:
        """Whether a source that is not live can be another view of what the timeline holds."""
        if set(sighting.labels.taps) & set(timeline.taps) or (timeline.live and not sighting.labels.recorded):
            return False
        # None of a recording's rows may be late. Hosts with the same wrong clock may differ a little.
        if timeline.watermark_ns > sighting.first_ns + (
            0 if sighting.labels.recorded else self._tolerance_ns
        ):
            return False
        if sighting.time_ns < timeline.low_ns - _SAME_RECORDING_NS:
            return False
        before_ns, after_ns = timeline.low_ns - sighting.labels.ends_ns, sighting.first_ns - timeline.high_ns
        if timeline.live or any(self._sources[name].watermark_ns != END for name in timeline.members):
            return before_ns <= self._skew_ns and after_ns <= _SAME_RECORDING_NS
        # Spans that do not touch are one recording only if the clocks' skew could make them mostly overlap.
        shorter_ns = min(timeline.high_ns - timeline.low_ns, sighting.labels.ends_ns - sighting.first_ns)
        return max(before_ns, after_ns) <= max(self._skew_ns - shorter_ns // 2, 0)

    def _found(self, sighting: Sighting, live: bool, epoch: str) -> Timeline:
        self._founded += 1
        name = f"{'live' if live else 'apart'}-{epoch}-{self._founded}"
        timeline = Timeline(name, live, sighting.time_ns, sighting.time_ns, gathering_since=self.clock)
        self.open[name] = timeline
        return timeline

    def _join(self, timeline: Timeline, source: Source, sighting: Sighting) -> None:
        source.timeline, source.moved_at = timeline.name, self.clock
        timeline.taps = _together(timeline.taps, sighting.labels.taps)
        timeline.expects = _together(timeline.expects, sighting.labels.expects)
        # A live tap that starts later has not seen the earlier packets, so waiting for it gains nothing.
        captures_now = timeline.live and sighting.labels.taps and not sighting.labels.recorded
        # Nor is a storage tap likely to follow by itself, when the other two came together.
        has_both = {"edge", "cluster"} <= {*sighting.labels.taps} and not (
            self._site.taps or timeline.expects
        )
        if captures_now or has_both or not self._missing_taps(timeline):
            timeline.gathering_since = None

    def _missing_taps(self, timeline: Timeline) -> list[str]:
        declared = {*self._site.taps, *timeline.expects}
        # Without a site file a tap can only be named after its role.
        possible = {"edge", "cluster", *(["storage"] if self._site.storage_endpoints else [])}
        return sorted((declared or possible) - set(timeline.taps))

    def _promised(self, timeline: Timeline) -> int:
        promises = self._promises(timeline)
        if promises:
            timeline.quiet_since, timeline.lost_a_source = None, False
        elif timeline.quiet_since is None:
            timeline.quiet_since = self.clock
            if timeline.live and timeline.lost_a_source:
                self._fallen_silent = timeline
        if timeline.gathering_since is not None:
            if self.clock - timeline.gathering_since < self._idle_ns:
                return BEGINNING
            timeline.gathering_since = None
            if timeline.taps:
                log.info("going on without the taps %s", ", ".join(self._missing_taps(timeline)))
        if timeline.quiet_since is None:
            return min(promises)
        # Live sources may come back, so their sessions stay open while what is held drains.
        quiet_ns = self.clock - timeline.quiet_since
        if timeline.live and quiet_ns < (_CLOSE_LIVE_NS if timeline.lost_a_source else self._idle_ns):
            return min(timeline.high_ns + min(quiet_ns, self._skew_ns + _DRAIN_NS), END - 1)
        return END

    def _promises(self, timeline: Timeline) -> list[int]:
        """The watermarks of the sources worth waiting for. The others leave until they are heard again."""
        promises = []
        for name in list(timeline.members):
            source = self._sources[name]
            if source.watermark_ns == END:
                del timeline.members[name]
                self.coverage.left(name, ended=True)
            elif self.clock - source.moved_at >= self._idle_ns:
                del timeline.members[name]
                self.coverage.left(name, ended=False)
                timeline.lost_a_source = True
                metrics.EVENTS.labels("route", "source_idle").inc()
                log.warning(
                    "%s has made no progress for %g s; going on without it", name, self._idle_ns / SECOND
                )
            else:
                promises.append(source.watermark_ns)
        # One that drains an old spool is late already, and must not stop the others meanwhile.
        return [ns for ns in promises if ns >= timeline.watermark_ns - self._tolerance_ns] or promises

    def _forced(self, timeline: Timeline) -> int:
        """The watermark that keeps the rows held in the stages within their limit."""
        excess = sum(rows for _, rows in timeline.held) - self._site.worker.max_held_rows
        watermark_ns = BEGINNING
        for time_ns, rows in sorted(timeline.held) if excess > 0 else ():
            watermark_ns, excess = min(time_ns + 1, END - 1), excess - rows
            if excess <= 0:
                break
        return watermark_ns

    def _forget(self) -> None:
        while len(self._sources) > MAX_SOURCES:
            name = next(iter(self._sources))
            self._incomplete.pop(name, None)
            if timeline := self.open.get(self._sources.pop(name).timeline or ""):
                timeline.members.pop(name, None)
            metrics.EVENTS.labels("route", "source_forgotten").inc()

    def _show(self) -> None:
        for label, is_live in (("live", True), ("apart", False)):
            metrics.SOURCES.labels(label).set(
                sum(len(t.members) for t in self.open.values() if t.live == is_live)
            )
        live = [t.watermark_ns for t in self.open.values() if t.live and t.watermark_ns != BEGINNING]
        metrics.WATERMARK_LAG.set((self.now_ns - live[0]) / SECOND if live else 0)


def _together(taps: list[str], more: tuple[str, ...]) -> list[str]:
    """The rows of a tap that is left out are still taken."""
    if not more:
        return taps
    both = sorted({*taps, *more})
    if sum(len(tap) + 1 for tap in both) <= MAX_TAP_CHARACTERS:
        return both
    metrics.EVENTS.labels("route", "too_many_taps").inc()
    return taps
