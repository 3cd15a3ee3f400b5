"""Every task of a worker over lists, for what needs no broker: their own decisions.

Kafka's clock is a number that a test moves. tests/live runs the same code against the real broker.
"""

import heapq
import itertools
import json
import time
from collections import defaultdict

from hoplens_collectors.packets.live_files import with_span
from hoplens_collectors.publish.publisher import Publisher
from hoplens_schemas import topics
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Report
from hoplens_streams.worker import protocol
from hoplens_streams.worker.layout import internal_topics
from hoplens_streams.worker.loop import new_task, process
from hoplens_streams.worker.messages import COORDINATOR, ROUTERS, Message, Output, Partition
from tests.support.traffic import latest_rows

NOW_NS = 1_800_000_000 * SECOND


class Chain:
    def __init__(self, site, partitions=2):
        self.site, self.partitions = site, partitions
        self.now_ns = NOW_NS
        self.logs = defaultdict(list)
        self.batches, self.dead_letters = [], []
        others = [Partition(topic, number) for topic in internal_topics()[1:] for number in range(partitions)]
        self.tasks = {partition: self.new_task(partition) for partition in (COORDINATOR, *others)}
        self._sources, self._order = 0, itertools.count()

    def new_task(self, partition):
        return new_task(self.site, "pipeline", self.partitions, partition, self._read)

    def source(self, name, *taps, recorded=False, expects=(), age_ms=0, **more):
        """Sources take turns at three partitions, which is no multiple of the routers."""
        labels = {"taps": json.dumps(taps), "expects": json.dumps(expects), **more}
        self._sources += 1
        return Source(
            self, name, labels | ({"recorded": "true"} if recorded else {}), age_ms, self._sources % 3
        )

    def replay(self, name, tap, reports, **options):
        reports, span = with_span(iter([*reports, Report((), END)]))
        self.source(f"{name}/{tap}", tap, recorded=True, **span, **options).play(reports)

    def append(self, topic, value, age_ms=0, number=0):
        log = self.logs[partition := Partition(topic, number)]
        log.append(Message(partition, len(log), self.now_ns + next(self._order), value, age_ms))

    def offer(self):
        public = topics.collector_topics()
        ends = {partition: len(log) for partition, log in self.logs.items() if partition.topic in public}
        for number in range(self.partitions):
            self.tasks[Partition(ROUTERS, number)].offer(ends, time.monotonic(), output := Output())
            # No time passes here, however long the router took.
            offer = protocol.decode(output.messages[0].value)._replace(age_ms=0)
            self.append(COORDINATOR.topic, protocol.encode(offer))

    def read(self, partition, most=None):
        task = self.tasks[partition]
        for message in self.logs[partition][task.offset :][:most]:
            process(task, message, output := Output())
            self._write(output)

    def step(self):
        """Take all that has been published through every stage."""
        while True:
            self.offer()
            while unread := [at for at, task in self.tasks.items() if task.offset < len(self.logs[at])]:
                for partition in unread:
                    self.read(partition)
            if not self.tasks[Partition(ROUTERS, 0)].has_backlog:
                return

    def run(self, seconds=0):
        """Step now and once a second."""
        self.step()
        for _ in range(seconds):
            self.now_ns += SECOND
            self.step()

    @property
    def timelines(self):
        return self.tasks[COORDINATOR].timelines

    @property
    def rows(self):
        return latest_rows(self.batches)

    def _read(self, ranges):
        """A log that a test has restored holds None where its messages are gone."""
        parts = (filter(None, self.logs[at][offsets.start : offsets.stop]) for at, offsets in ranges.items())
        return heapq.merge(*parts, key=lambda message: message.appended_ns)

    def _write(self, output):
        for (topic, number), value, _, headers in output.early + output.messages:
            self.append(topic, value, number=number)
            self.dead_letters += [dict(headers)] if headers else []
        self.batches += output.batches


class Source(Publisher):
    def __init__(self, chain, name, labels, age_ms, number):
        super().__init__(name, self, labels)
        self._chain, self.age_ms, self._number = chain, age_ms, number

    def send(self, letters):
        for letter in letters:
            self._chain.append(letter.topic, letter.value, self.age_ms, self._number)

    def play(self, reports):
        for report in [*reports, Report((), END)]:
            self.publish(report)
