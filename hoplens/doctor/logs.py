"""Reading Kafka without leaving a trace: no topic is made, no group joined and no offset committed."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from confluent_kafka import Consumer, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

from hoplens_schemas.kafka import Kafka

PATIENCE_S = 20
Partition = tuple[str, int]
_SPEC: Any = OffsetSpec


class Logs:
    def __init__(self, kafka: Kafka) -> None:
        self.kafka = kafka
        self.admin = kafka.reach()
        self.cluster = self.admin.list_topics(timeout=PATIENCE_S)

    def partitions(self, names: Iterable[str]) -> list[Partition]:
        """The partitions of those topics that exist, if they have a leader."""
        found = self.cluster.topics
        return [
            (name, number)
            for name in names
            if name in found
            for number, partition in found[name].partitions.items()
            if partition.leader >= 0
        ]

    def extents(self, partitions: list[Partition]) -> dict[Partition, range]:
        """The offsets that each partition holds."""
        firsts, ends = (self._offsets(partitions, spec) for spec in (_SPEC.earliest(), _SPEC.latest()))
        return {part: range(firsts[part], ends[part]) for part in partitions}

    def read(self, spans: Mapping[Partition, range]) -> Iterator[Message]:
        """The messages at these offsets, as far as they come in time."""
        ends = {part: span.stop for part, span in spans.items() if span}
        if not ends:
            return
        settings = {
            "group.id": "hoplens",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "queued.max.messages.kbytes": 16_384,
            "fetch.queue.backoff.ms": 10,
            "fetch.wait.max.ms": 50,
        }
        consumer = Consumer(self.kafka.settings() | settings)
        try:
            consumer.assign([TopicPartition(*part, spans[part].start) for part in ends])
            deadline = time.monotonic() + PATIENCE_S
            while ends and time.monotonic() < deadline:
                message = consumer.poll(0.2)
                if message is None or message.error():
                    continue
                part, offset = partition_of(message), message.offset() or 0
                if offset < ends.get(part, 0):
                    yield message
                if part in ends and offset + 1 >= ends[part]:
                    del ends[part]
                    consumer.pause([TopicPartition(*part)])
        finally:
            consumer.close()

    def tails(self, names: Iterable[str], count: int) -> Iterator[Message]:
        """The last `count` messages of each partition."""
        return self.read({part: span[-count:] for part, span in self.extents(self.partitions(names)).items()})

    def _offsets(self, partitions: list[Partition], spec: object) -> dict[Partition, int]:
        asked: dict[TopicPartition, Any] = {TopicPartition(*part): spec for part in partitions}
        answers = self.admin.list_offsets(asked, request_timeout=PATIENCE_S) if asked else {}
        return {(at.topic, at.partition): answer.result().offset for at, answer in answers.items()}


def partition_of(message: Message) -> Partition:
    return message.topic() or "", message.partition() or 0


def appended_s(message: Message) -> float:
    return message.timestamp()[1] / 1000


def header(message: Message, name: str) -> str:
    value = dict(message.headers() or ()).get(name) or b""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
