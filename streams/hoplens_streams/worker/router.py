"""The task for one partition number of the public topics: from collectors' messages to the stages' topics.

It offers what it has read to the coordinator, and routes what the plans in its own log name. So its output
is a function of that log, however far it had read ahead.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from hoplens_schemas.record import Record
from hoplens_schemas.site import Site
from hoplens_streams import pipeline
from hoplens_streams.values import check_values
from hoplens_streams.worker import intake, metrics, protocol, snapshot
from hoplens_streams.worker.intake import Decoded, RowRange
from hoplens_streams.worker.messages import COORDINATOR, FATAL, Message, Outgoing, Output, Partition
from hoplens_streams.worker.protocol import Header, Offer, Plan
from hoplens_streams.worker.shuffle import Shuffle
from hoplens_streams.worker.timelines import Labels

Read = Callable[[Mapping[Partition, range]], Iterator[Message]]
"""Gives the messages at these offsets, in order of append time."""

_OFFER_BYTES = 900_000
_HEADER_BYTES = 130
"""The most that a header takes in an offer, and its run in a plan."""


class Router:
    name = "route"

    def __init__(self, site: Site, pipeline_id: str, partitions: int, number: int, read: Read) -> None:
        self.offset = 0
        self.offsets: dict[Partition, int] = {}
        """Of the next message in each of its public partitions."""
        self.offered = False
        """Whether it waits for a plan."""
        self.has_backlog = False
        self._step = 0
        self.number, self._partitions, self._read = number, partitions, read
        self._step_bytes = site.worker.step_mb * 1_000_000 // partitions
        self._shuffle = Shuffle(site, f"{self.name}/{number}@{pipeline_id}", number, partitions)
        self._decoded: dict[Partition, dict[int, Decoded | Exception]] = defaultdict(dict)

    def unread(self, ends: Mapping[Partition, int]) -> dict[Partition, range]:
        """Its share of the public partitions, which reach to `ends`."""
        own = (partition for partition in ends if partition.number % self._partitions == self.number)
        return {partition: range(self.offsets.get(partition, 0), ends[partition]) for partition in own}

    def offer(self, ends: Mapping[Partition, int], asked_at: float, output: Output) -> None:
        """`asked_at` is the monotonic time before `ends` were asked for."""
        unread, messages, size = self.unread(ends), list[Message](), 0
        stream = self._read(unread)
        for message in stream:
            messages.append(message)
            size += len(message.value)
            if size >= self._step_bytes or len(messages) * _HEADER_BYTES >= _OFFER_BYTES:
                break
        self._decode(messages)
        sources, headers = self._headers(messages, {partition: at for at, partition in enumerate(unread)})
        more = len(headers) < len(messages) or next(stream, None) is not None
        offer = Offer(
            self.number, list(unread), sources, headers, more, round((time.monotonic() - asked_at) * 1000)
        )
        output.messages.append(Outgoing(COORDINATOR, protocol.encode(offer)))
        self.offered = True

    def handle(self, message: Message, output: Output) -> None:
        plan = protocol.decode(message.value)
        assert isinstance(plan, Plan), "not a plan"
        if plan.step <= self._step:
            return  # The coordinator is replaying its log.
        self._step = plan.step
        rows: dict[tuple[str, Record], list[tuple[Message, RowRange]]] = defaultdict(list)
        for timeline, planned in self._planned(plan):
            decoded = self._decoded[planned.partition].pop(planned.offset, None)
            if planned.expired:
                output.expired(message.appended_ns, planned)
            elif isinstance(decoded, Exception):
                output.dead_letter(self.name, planned.origin, planned.value, decoded)
            elif timeline is not None and decoded and decoded.rows:
                rows[timeline, decoded.rows.record].append((planned, decoded.rows))
        for (timeline, _), parts in rows.items():
            self._route(timeline, parts, output)
        self._shuffle.send(output, message.offset, plan.watermarks)
        self.offsets, self.offered, self.has_backlog = dict(plan.offsets), False, plan.more
        for partition, cached in self._decoded.items():
            start = self.offsets.get(partition, 0)
            self._decoded[partition] = {offset: one for offset, one in cached.items() if offset >= start}

    def save(self) -> bytes:
        return snapshot.pack({"offset": self.offset, "step": self._step, "offsets": [*self.offsets.items()]})

    def restore(self, data: bytes) -> None:
        saved, _ = snapshot.unpack(data)
        self.offset, self._step = int(saved["offset"]), int(saved["step"])
        self.offsets = {
            Partition(str(topic), int(number)): int(at) for (topic, number), at in saved["offsets"]
        }

    def _decode(self, messages: Sequence[Message]) -> None:
        # In this order the rows of one partition lie side by side, as they are routed.
        new = sorted(one for one in messages if one.offset not in self._decoded[one.partition])
        for message, decoded in zip(new, intake.decode_all(new), strict=True):
            self._decoded[message.partition][message.offset] = decoded

    def _headers(
        self, messages: Sequence[Message], indexes: Mapping[Partition, int]
    ) -> tuple[list[tuple[str, Labels]], list[Header]]:
        """Of as many of the messages as fit an offer."""
        sources: dict[tuple[str, Labels], int] = {}
        headers: list[Header] = []
        size, keyed = 0, {record for stage in pipeline.STAGES for record in stage.inputs}
        for message in messages:
            if (size := size + _HEADER_BYTES) > _OFFER_BYTES:
                break
            decoded, index = self._decoded[message.partition][message.offset], indexes[message.partition]
            where = message.offset, message.next_offset, message.appended_ns
            if isinstance(decoded, Exception):
                headers.append((index, protocol.UNREADABLE, *where, 0, 0, None, 0, 0))
                continue
            name, labels, sequence, watermark_ns, time_ns, rows = decoded
            if (name, labels) not in sources:
                if (size := size + len(json.dumps((name, labels)))) > _OFFER_BYTES:
                    break
                sources[name, labels] = len(sources)
            count = rows.end - rows.first if rows and rows.record in keyed else 0
            source = sources[name, labels]
            headers.append((index, source, *where, sequence, watermark_ns, time_ns, message.age_ms, count))
        return list(sources), headers

    def _planned(self, plan: Plan) -> Iterator[tuple[str | None, Message]]:
        """Each message that the plan names, with its timeline."""
        found: dict[Partition, list[Message]] = defaultdict(list)
        for message in self._read({at: range(runs[0].first, runs[-1].end) for at, runs in plan.runs}):
            found[message.partition].append(message)
        self._decode([message for messages in found.values() for message in messages])
        for partition, runs in plan.runs:
            at = 0
            for message in found[partition]:
                while runs[at].end <= message.offset:
                    at += 1
                yield runs[at].timeline, message

    def _route(self, timeline: str, parts: Sequence[tuple[Message, RowRange]], output: Output) -> None:
        """Send many messages' rows on as one batch."""
        batch = intake.joined([rows for _, rows in parts])
        try:
            check_values(batch)
            taken = self._shuffle.add(timeline, batch)
        except FATAL:
            raise
        except Exception as error:  # A stage's keys may fail in any way on values that it did not expect.
            if half := len(parts) // 2:
                self._route(timeline, parts[:half], output)
                self._route(timeline, parts[half:], output)
            else:
                output.dead_letter(self.name, parts[0][0].origin, parts[0][0].value, error)
            return
        metrics.ROWS_IN.labels(self.name, batch.record.name).inc(len(batch.table))
        if not taken and batch.record.stored:
            output.batches.append(batch)
