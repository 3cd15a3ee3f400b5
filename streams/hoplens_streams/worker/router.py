"""The task for one partition number of the public topics: from collectors' messages to the stages' topics.

It offers what it has read to the coordinator, and routes what the plans in its own log name. So its output
is a function of that log, however far it had read ahead.
"""

import json
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from hoplens_schemas.record import Record
from hoplens_schemas.site import Site
from hoplens_streams import pipeline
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
        self._held: list[Decoded] = []
        """Read and not yet routed, in order of append time."""
        self._held_until: dict[Partition, int] = {}

    def unread(self, ends: Mapping[Partition, int]) -> dict[Partition, range]:
        """Its share of the public partitions, which reach to `ends`."""
        own = (partition for partition in ends if partition.number % self._partitions == self.number)
        return {partition: range(self.offsets.get(partition, 0), ends[partition]) for partition in own}

    def offer(self, ends: Mapping[Partition, int], asked_at: float, output: Output) -> None:
        """`asked_at` is the monotonic time before `ends` were asked for."""
        unread, messages, more = self.unread(ends), list[Message](), False
        room = self._step_bytes - sum(one.size for one in self._held)
        for message in self._read_new(unread):
            if more := room <= 0 or (len(self._held) + len(messages)) * _HEADER_BYTES >= _OFFER_BYTES:
                break
            messages.append(message)
            room -= len(message.value)
        self._hold(messages)
        sources, headers = self._headers({partition: at for at, partition in enumerate(unread)})
        more |= len(headers) < len(self._held)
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
        self._hold(list(self._read_new({at: range(runs[0].first, runs[-1].end) for at, runs in plan.runs})))
        self.offsets, self.offered, self.has_backlog = dict(plan.offsets), False, plan.more
        rows: dict[tuple[str, Record], list[RowRange]] = defaultdict(list)
        for timeline, one in self._take(plan):
            if one.message.expired:
                output.expired(message.appended_ns, one.message)
            elif one.refusal and (timeline is not None or not one.source):
                output.dead_letter(self.name, one.message.origin, one.message.value, one.refusal)
            elif timeline is not None and one.rows:
                rows[timeline, one.rows.record].append(one.rows)
        for (timeline, _), parts in rows.items():
            self._route(timeline, parts, output)
        self._shuffle.send(output, message.offset, plan.watermarks)

    def save(self) -> bytes:
        return snapshot.pack({"offset": self.offset, "step": self._step, "offsets": [*self.offsets.items()]})

    def restore(self, data: bytes) -> None:
        saved, _ = snapshot.unpack(data)
        self.offset, self._step = int(saved["offset"]), int(saved["step"])
        self.offsets = {
            Partition(str(topic), int(number)): int(at) for (topic, number), at in saved["offsets"]
        }

    def _read_new(self, ranges: Mapping[Partition, range]) -> Iterator[Message]:
        until = self._held_until
        return self._read({at: range(max(r.start, until.get(at, 0)), r.stop) for at, r in ranges.items()})

    def _hold(self, messages: Sequence[Message]) -> None:
        # In this order the rows of one partition lie side by side, as they are routed.
        order = sorted(range(len(messages)), key=lambda at: messages[at].partition)
        decoded = dict(zip(order, intake.decode_all([messages[at] for at in order]), strict=True))
        self._held += map(decoded.__getitem__, range(len(messages)))
        self._held_until |= {message.partition: message.next_offset for message in messages}

    def _headers(self, indexes: Mapping[Partition, int]) -> tuple[list[tuple[str, Labels]], list[Header]]:
        """Of as many of the held messages as fit an offer."""
        sources: dict[tuple[str, Labels], int] = {}
        headers: list[Header] = []
        size, keyed = 0, {record for stage in pipeline.STAGES for record in stage.inputs}
        for message, _, _, name, labels, sequence, watermark_ns, time_ns, rows in self._held:
            is_new = name and (name, labels) not in sources
            size += _HEADER_BYTES + (len(json.dumps((name, labels))) if is_new else 0)
            if size > _OFFER_BYTES:
                break
            source = sources.setdefault((name, labels), len(sources)) if name else protocol.UNREADABLE
            count = rows.end - rows.first if rows and rows.record in keyed else 0
            where = indexes[message.partition], source, message.offset, message.next_offset
            headers.append(
                (*where, message.appended_ns, sequence, watermark_ns, time_ns, message.age_ms, count)
            )
        return list(sources), headers

    def _take(self, plan: Plan) -> Iterator[tuple[str | None, Decoded]]:
        """Each message that the plan names, with its timeline."""
        due: dict[Partition, list[Decoded]] = defaultdict(list)
        held, self._held = self._held, []
        for one in held:
            is_due = one.message.offset < self.offsets.get(partition := one.message.partition, 0)
            (due[partition] if is_due else self._held).append(one)
        for partition, runs in plan.runs:
            firsts = [run.first for run in runs]
            for one in due[partition]:
                if at := bisect_right(firsts, one.message.next_offset - 1):
                    yield runs[at - 1].timeline, one

    def _route(self, timeline: str, parts: Sequence[RowRange], output: Output) -> None:
        """Send many messages' rows on as one batch."""
        batch = intake.joined(parts)
        try:
            taken = self._shuffle.add(timeline, batch)
        except FATAL:
            raise
        except Exception as error:  # A stage's keys may fail in any way on values that it did not expect.
            if half := len(parts) // 2:
                self._route(timeline, parts[:half], output)
                self._route(timeline, parts[half:], output)
            else:
                output.dead_rows(self.name, batch, error)
            return
        metrics.ROWS_IN.labels(self.name, batch.record.name).inc(len(batch.table))
        if not taken and batch.record.stored:
            output.batches.append(batch)
