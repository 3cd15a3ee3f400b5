"""Appending to Kafka's logs, and asking how long they are. Every call blocks."""

import contextlib
import logging
import time
from collections.abc import Iterable, Sequence

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from hoplens_schemas import topics
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_streams.worker.messages import Outgoing, Output, Partition

GROUP = "hoplens"
_LATEST = OffsetSpec.latest()  # type: ignore[no-untyped-call]
_ASK_S = 5
_RELIST_S = 30
_PRODUCER = {
    # A reader drops whatever is numbered below the last that it saw, so order must survive retries.
    "enable.idempotence": True,
    "message.timeout.ms": 0,
    "compression.type": "lz4",
    "message.max.bytes": topics.MAX_MESSAGE_BYTES + 40_000,
}

log = logging.getLogger(__name__)


class Outage:
    """Logs once that a server is away and once that it is back, and tells /healthz meanwhile."""

    def __init__(self, server: str) -> None:
        self._server = server
        self.problem: str | None = None

    def note(self, cause: str | None) -> None:
        problem = cause and f"{self._server} is away: {cause}"
        if problem and not self.problem:
            log.warning("%s. Retrying; nothing is lost while Kafka keeps the messages", problem)
        elif self.problem and not problem:
            log.info("%s answers again", self._server)
        self.problem = problem


class Cluster:
    def __init__(self, kafka: Kafka, admin: AdminClient) -> None:
        self._address, self._admin = kafka.address, admin
        self._producer = Producer(kafka.settings() | _PRODUCER)
        self._public: list[Partition] = []
        self._listed_at = -float("inf")
        self.outage = Outage(f"Kafka at {kafka.address}")

    def write(self, output: Output) -> None:
        """Returns once Kafka has it all."""
        self._send(output.early)
        self._send(output.messages)

    def ends(self, others: Iterable[Partition]) -> dict[Partition, int] | None:
        """The next offset of these and of every public partition, or None if any does not answer."""
        self._admin.poll(0)
        try:
            specs = {TopicPartition(*partition): _LATEST for partition in (*others, *self._list_public())}
            answers = self._admin.list_offsets(specs, request_timeout=_ASK_S)
            ends = {Partition(at.topic, at.partition): one.result().offset for at, one in answers.items()}
        except KafkaException as error:
            self.outage.note(error.args[0].str())
            # After a broker's restart the client keeps its old leader epochs until it is asked for metadata.
            with contextlib.suppress(KafkaException):
                self._admin.list_topics(timeout=_ASK_S)
            return None
        self.outage.note(None)
        # A negative offset is the client's word for one that it does not know.
        return ends if min(ends.values(), default=0) >= 0 else None

    def _list_public(self) -> list[Partition]:
        if time.monotonic() - self._listed_at >= _RELIST_S:
            names = TopicCollection(topics.collector_topics())
            found = [
                one.result() for one in self._admin.describe_topics(names, request_timeout=_ASK_S).values()
            ]
            self._public = [Partition(topic.name, one.id) for topic in found for one in topic.partitions]
            self._listed_at = time.monotonic()
        return self._public

    def _send(self, messages: Sequence[Outgoing]) -> None:
        failures = []

        def on_delivery(error: KafkaError | None, message: Message) -> None:
            if error is not None:
                failures.append(
                    f"Kafka at {self._address} refuses messages for {message.topic()}: {error.str()}"
                )

        for (topic, number), value, key, headers in messages:
            self._producer.produce(
                topic, value, key, partition=number, headers=list(headers), on_delivery=on_delivery
            )
        while messages and self._producer.flush(_ASK_S):
            self.outage.note("it confirms no messages")
        if failures:
            raise InputError(failures[0])
