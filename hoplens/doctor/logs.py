"""Reading Kafka without leaving a trace: no topic is made, no group joined and no offset committed."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from confluent_kafka import Consumer, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

from hoplens_schemas.kafka import Kafka

PATIENCE_S = 20
Place = tuple[str, int]
_SPEC: Any = OffsetSpec


class Logs:
    def __init__(self, kafka: Kafka) -> None:
        self.kafka = kafka
        self.admin = kafka.reach()
        self.cluster = self.admin.list_topics(timeout=PATIENCE_S)

    def places(self, names: Iterable[str]) -> list[Place]:
        """The partitions of those topics that exist, if they have a leader."""
        found = self.cluster.topics
        return [
            (name, number)
            for name in names
            if name in found
            for number, partition in found[name].partitions.items()
            if partition.leader >= 0
        ]

    def extents(self, places: list[Place]) -> dict[Place, range]:
        """The offsets that each partition holds."""
        firsts, ends = (self._offsets(places, spec) for spec in (_SPEC.earliest(), _SPEC.latest()))
        return {place: range(firsts[place], ends[place]) for place in places}

    def read(self, spans: Mapping[Place, range]) -> Iterator[Message]:
        """The messages at these offsets, as far as they come in time."""
        ends = {place: span.stop for place, span in spans.items() if span}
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
            consumer.assign([TopicPartition(*place, spans[place].start) for place in ends])
            deadline = time.monotonic() + PATIENCE_S
            while ends and time.monotonic() < deadline:
                message = consumer.poll(0.2)
                if message is None or message.error():
                    continue
                place, offset = place_of(message), message.offset() or 0
                if offset < ends.get(place, 0):
                    yield message
                if place in ends and offset + 1 >= ends[place]:
                    del ends[place]
                    consumer.pause([TopicPartition(*place)])
        finally:
            consumer.close()

    def tails(self, names: Iterable[str], count: int) -> Iterator[Message]:
        """The last `count` messages of each partition."""
        return self.read({place: span[-count:] for place, span in self.extents(self.places(names)).items()})

    def _offsets(self, places: list[Place], spec: object) -> dict[Place, int]:
        asked: dict[TopicPartition, Any] = {TopicPartition(*place): spec for place in places}
        answers = self.admin.list_offsets(asked, request_timeout=PATIENCE_S) if asked else {}
        return {(at.topic, at.partition): answer.result().offset for at, answer in answers.items()}


def place_of(message: Message) -> Place:
    return message.topic() or "", message.partition() or 0


def appended_s(message: Message) -> float:
    return message.timestamp()[1] / 1000


def header(message: Message, name: str) -> str:
    value = dict(message.headers() or ()).get(name) or b""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
