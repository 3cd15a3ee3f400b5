"""The router and every stage's partitions over lists, for what needs no broker: their own decisions.

Kafka's clock is a number that a test moves. tests/live runs the same code against the real broker.
"""

import json
from collections import defaultdict

from hoplens_collectors.packets.live_files import with_span
from hoplens_collectors.publish.publisher import Publisher
from hoplens_schemas import topics
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Report
from hoplens_streams.pipeline import STAGES
from hoplens_streams.worker.effects import INTERNAL, TICKS, Entry, Place
from hoplens_streams.worker.partition import Partition
from hoplens_streams.worker.router import Router
from tests.support.traffic import latest_rows

NOW_NS = 1_800_000_000 * SECOND


class Chain:
    def __init__(self, site, partitions=2):
        self.site, self.partitions = site, partitions
        self.now_ns = NOW_NS
        self.unread = []
        self.logs = defaultdict(list)
        self.batches = []
        self.ticks = []
        self.router = self.new_router()
        places = [Place(INTERNAL + stage.name, number) for stage in STAGES for number in range(partitions)]
        self.units = {place: self.new_partition(place) for place in places}
        self._offsets = defaultdict(int)

    def new_router(self):
        return Router(self.site, "pipeline", self.partitions)

    def new_partition(self, place):
        index = [INTERNAL + stage.name for stage in STAGES].index(place.topic)
        return Partition(self.site, "pipeline", self.partitions, index, place.partition)

    def source(self, name, *taps, recorded=False, expects=(), age_ms=0, span=None):
        labels = {"taps": json.dumps(taps), "expects": json.dumps(expects), **(span or {})}
        return Source(self, name, labels | ({"recorded": "true"} if recorded else {}), age_ms)

    def replay(self, name, tap, reports, **options):
        reports, span = with_span(iter([*reports, Report((), END)]))
        self.source(f"{name}/{tap}", tap, recorded=True, span=span, **options).play(reports)

    def append(self, topic, value, age_ms=0):
        place = Place(topic, 0)
        self.unread.append(Entry(place, self._offsets[place], self.now_ns, value, age_ms))
        self._offsets[place] += 1

    def tick(self):
        self.ticks.append((Entry(TICKS, len(self.ticks), self.now_ns, b""), self.unread))
        self.unread = []
        self.route()

    def route(self):
        for tick, items in self.ticks[self.router.offset :]:
            self.emit(self.router.step(tick, items, last=True))

    def read(self, place, most=None):
        unit = self.units[place]
        for value in self.logs[place][unit.offset :][:most]:
            self.emit(unit.handle(Entry(place, unit.offset, self.now_ns, value)))

    def emit(self, effects):
        for parcel in effects.first + effects.then:
            self.logs[parcel.place].append(parcel if parcel.headers else parcel.value)
        self.batches += effects.stored

    def run(self, seconds=0):
        """Tick now and once a second, then let the stages read everything."""
        self.tick()
        for _ in range(seconds):
            self.now_ns += SECOND
            self.tick()
        for place in self.units:
            self.read(place)

    @property
    def rows(self):
        return latest_rows(self.batches)

    @property
    def dead_letters(self):
        return [dict(parcel.headers) for parcel in self.logs[Place(topics.DEAD_LETTERS, 0)]]


class Source(Publisher):
    def __init__(self, chain, name, labels, age_ms):
        super().__init__(name, self, labels)
        self._chain, self.age_ms = chain, age_ms

    def send(self, letters):
        for letter in letters:
            self._chain.append(letter.topic, letter.value, self.age_ms)

    def play(self, reports):
        for report in [*reports, Report((), END)]:
            self.publish(report)
