"""Reading given ranges of Kafka's logs, outside the consumer group. Every call blocks."""

import heapq
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import confluent_kafka
from confluent_kafka import Consumer, KafkaError, TopicPartition

from hoplens_schemas import topics
from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_streams.worker.cluster import GROUP, Outage
from hoplens_streams.worker.messages import Message, Partition

MAX_BATCH_BYTES = 32 << 20
"""What a fetch may bring, and what a zstd batch may unpack to."""
_AHEAD_BYTES = 4 << 20
"""A partition that brings so much while others are waited for is no longer fetched."""
_SILENCE_S = 10
_SETTINGS = {
    "group.id": GROUP,
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
    "isolation.level": "read_uncommitted",
    "check.crcs": True,
    "fetch.min.bytes": 1 << 16,
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 20,
    # Small fetches and a short queue, since the client throws away its share of a partition that is stopped.
    "fetch.max.bytes": 1 << 20,
    "max.partition.fetch.bytes": 256 << 10,
    "queued.max.messages.kbytes": 4 << 10,
    "receive.message.max.bytes": MAX_BATCH_BYTES,
}

log = logging.getLogger(__name__)


@dataclass
class _Buffer:
    """All that a partition holds from the offset `start` up to `end`."""

    partition: Partition
    start: int
    end: int
    messages: deque[Message] = field(default_factory=deque)
    fetching: bool = False
    ahead_bytes: int = 0

    def drop_before(self, offset: int) -> None:
        while self.messages and self.messages[0].next_offset <= offset:
            self.messages.popleft()
        self.start = offset


class Reader:
    """Fetches ahead, so a call that starts where the last one stopped need not wait."""

    def __init__(self, kafka: Kafka) -> None:
        self._consumer = Consumer(kafka.settings() | _SETTINGS)
        self._buffers: dict[tuple[str | None, int | None], _Buffer] = {}
        self.outage = Outage(f"Kafka at {kafka.address}")

    def read(self, ranges: Mapping[Partition, range]) -> Iterator[Message]:
        """Merged by append time. Each partition is fetched about as fast as the merge takes it."""
        wanted = [
            (self._seek(at, offsets), offsets.stop) for at, offsets in sorted(ranges.items()) if offsets
        ]
        return heapq.merge(*(self._messages(*one) for one in wanted), key=lambda message: message.appended_ns)

    def forget(self, partition: Partition) -> None:
        if buffer := self._buffers.pop(partition, None):
            self._fetch(buffer, False)

    def _seek(self, partition: Partition, offsets: range) -> _Buffer:
        buffer = self._buffers.get(partition)
        if buffer and buffer.start <= offsets.start <= buffer.end:
            buffer.drop_before(offsets.start)
        else:
            self.forget(partition)
            buffer = self._buffers[partition] = _Buffer(partition, offsets.start, offsets.start)
        if not buffer.messages:
            buffer.ahead_bytes = 0
            self._fetch(buffer, True)
        return buffer

    def _messages(self, buffer: _Buffer, stop: int) -> Iterator[Message]:
        while buffer.start < stop:
            while not buffer.messages and buffer.end < stop:
                self._wait_for(buffer)
            if not buffer.messages or (message := buffer.messages[0]).offset >= stop:
                return
            if message.expired:
                first = max(message.offset, buffer.start)
                message = message._replace(offset=first, expired=min(message.next_offset, stop) - first)
            yield message
            # Only now, since the merge looks at a message that its caller may never take.
            buffer.drop_before(message.next_offset)

    def _wait_for(self, buffer: _Buffer) -> None:
        end, began = buffer.end, time.monotonic()
        while buffer.end == end:
            buffer.ahead_bytes = 0
            self._fetch(buffer, True)
            # The second call returns with the first message, where the first would wait for all.
            for event in self._consumer.consume(2000, 0) or self._consumer.consume(1, 0.5):
                if (own := self._buffers.get((event.topic(), event.partition()))) and own.fetching:
                    self._take(own, event)
            for own in self._buffers.values():
                if own.ahead_bytes > _AHEAD_BYTES:
                    self._fetch(own, False)
            if time.monotonic() - began > _SILENCE_S:
                self.outage.note(f"it gives nothing of {buffer.partition} at offset {end}")
        self.outage.note(None)

    def _take(self, buffer: _Buffer, event: confluent_kafka.Message) -> None:
        offset, error = event.offset() or 0, event.error()
        if error is not None and error.code() != KafkaError._PARTITION_EOF:
            self._take_error(buffer, error)
            return
        if offset > buffer.end:
            # Offsets without a message have expired, or hold the markers of transactions.
            oldest, _ = self._consumer.get_watermark_offsets(TopicPartition(*buffer.partition), cached=True)
            if (expired := min(oldest, offset) - buffer.end) > 0:
                buffer.messages.append(Message(buffer.partition, buffer.end, 0, b"", expired=expired))
            buffer.end = offset
        if error is None and offset == buffer.end:
            value, appended_ns = event.value() or b"", max(event.timestamp()[1], 0) * MILLISECOND
            buffer.messages.append(Message(buffer.partition, offset, appended_ns, value, _age_ms(event)))
            buffer.end += 1
            buffer.ahead_bytes += len(value) + 200

    def _take_error(self, buffer: _Buffer, error: KafkaError) -> None:
        """The client mends by itself what is not named here."""
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise InputError(f"Kafka's ACLs do not let this account read {buffer.partition.topic}")
        if error.code() == KafkaError._BAD_COMPRESSION:
            problem = f"its batch is damaged, or unpacks to over {MAX_BATCH_BYTES:,} bytes"
            buffer.messages.append(Message(buffer.partition, buffer.end, 0, b"", problem=problem))
            buffer.end += 1
        # After a wrong checksum the client would skip the batch. Another leader may have a sound copy.
        if error.code() in (KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG):
            self._fetch(buffer, False)
            time.sleep(0.1 * (error.code() == KafkaError._BAD_MSG))

    def _fetch(self, buffer: _Buffer, wanted: bool) -> None:
        if wanted != buffer.fetching:
            change = self._consumer.incremental_assign if wanted else self._consumer.incremental_unassign
            change([TopicPartition(*buffer.partition, buffer.end)])
            buffer.fetching = wanted


def _age_ms(event: confluent_kafka.Message) -> int:
    try:
        text = dict(event.headers() or ()).get(topics.AGE_HEADER)
    except (SystemError, UnicodeDecodeError):  # A header's name is not UTF-8.
        return 0
    return int(text) if text and len(text) < 16 and text.isdigit() else 0
