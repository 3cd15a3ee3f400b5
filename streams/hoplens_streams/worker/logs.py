"""Appending to Kafka's logs, and asking how long they are. Every method blocks."""

import contextlib
import logging
import time
from collections.abc import Iterable, Sequence

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from hoplens_schemas import topics
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_streams.worker.effects import Effects, Parcel, Place

GROUP = "hoplens"
_LATEST = OffsetSpec.latest()  # type: ignore[no-untyped-call]
_ASK_S = 5
_RELIST_S = 30

log = logging.getLogger(__name__)


class Logs:
    def __init__(self, kafka: Kafka, admin: AdminClient) -> None:
        self._address = kafka.address
        self._admin = admin
        # A reader drops whatever is numbered below the last that it saw, so order must survive retries.
        self._producer = Producer(
            kafka.settings()
            | {
                "enable.idempotence": True,
                "message.timeout.ms": 0,
                "compression.type": "lz4",
                "message.max.bytes": topics.MAX_MESSAGE_BYTES + 40_000,
            }
        )
        self._public: list[Place] = []
        self._listed_at = -float(_RELIST_S)
        self.problem: str | None = None

    def append(self, effects: Sequence[Effects]) -> None:
        self._send(parcel for effect in effects for parcel in effect.first)
        self._send(parcel for effect in effects for parcel in effect.then)

    def ends(self, places: Iterable[Place], *, public: bool = False) -> dict[Place, int]:
        """The next offset of each place, and with `public` of the collectors' partitions too.

        A partition that does not answer is left out.
        """
        try:
            wanted = {*places, *(self._public_places() if public else ())}
            specs = {TopicPartition(*place): _LATEST for place in wanted}
            answers = self._admin.list_offsets(specs, request_timeout=_ASK_S) if specs else {}
        except KafkaException as error:
            self._note(error)
            return {}
        ends, failure = {}, None
        for partition, answer in answers.items():
            try:
                ends[Place(partition.topic, partition.partition)] = answer.result().offset
            except KafkaException as error:
                failure = error
        if failure is not None:
            # After a broker's restart the client keeps its old leader epochs until it is asked for metadata.
            with contextlib.suppress(KafkaException):
                self._admin.list_topics(timeout=_ASK_S)
        self._note(failure)
        return ends

    def committed(self) -> dict[Place, int]:
        try:
            request = [ConsumerGroupTopicPartitions(GROUP)]
            answer = self._admin.list_consumer_group_offsets(request, request_timeout=_ASK_S)[GROUP].result()
        except KafkaException:
            return {}
        return {
            Place(found.topic, found.partition): max(found.offset, 0) for found in answer.topic_partitions
        }

    def _public_places(self) -> list[Place]:
        if time.monotonic() - self._listed_at >= _RELIST_S:
            found = self._admin.list_topics(timeout=_ASK_S).topics
            names = [name for name in topics.collector_topics() if name in found]
            self._public = [Place(name, number) for name in names for number in found[name].partitions]
            self._listed_at = time.monotonic()
        return self._public

    def _send(self, parcels: Iterable[Parcel]) -> None:
        failures: list[tuple[KafkaError, str | None]] = []

        def on_failure(error: KafkaError | None, message: Message) -> None:
            if error is not None:
                failures.append((error, message.topic()))

        for (topic, partition), value, headers, key in parcels:
            self._producer.produce(
                topic, value, key, partition=partition, headers=list(headers), on_delivery=on_failure
            )
        while self._producer.flush(1):
            pass
        if failures:
            error, refused = failures[0]
            raise InputError(f"Kafka at {self._address} refuses messages for {refused}: {error.str()}")

    def _note(self, error: KafkaException | None) -> None:
        self._admin.poll(0)
        problem = error and f"Kafka at {self._address} does not answer: {error.args[0].str()}"
        if problem and not self.problem:
            log.warning("%s. Retrying", problem)
        elif self.problem and not problem:
            log.info("Kafka at %s answers again", self._address)
        self.problem = problem or None
