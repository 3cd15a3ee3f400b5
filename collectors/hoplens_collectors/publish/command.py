"""Publishing what a person's command says to the workers."""

import secrets

from confluent_kafka import KafkaError, Producer

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka, create_topics
from hoplens_schemas.record import Batch
from hoplens_schemas.site.worker import Worker

_PATIENCE_S = 30


def publish_command(batch: Batch, address: str, settings: Worker) -> None:
    """Send a few rows of a broadcast record, and return once Kafka has them.

    Workers store them and give them to the stages in their next step, whatever the rows' times.
    """
    topic, kafka = batch.record.topic, Kafka.at(address)
    assert topic is not None
    create_topics(kafka.reach(), {topic: settings.partitions}, settings)
    message = wire.Message(f"command@{secrets.token_hex(8)}", 0, END, batch, {topics.COMMAND_LABEL: "true"})
    if len(value := wire.encode(message)) > topics.MAX_MESSAGE_BYTES // 10:
        raise InputError(f"the command takes {len(value):,} bytes, and a message for it may take 100,000")
    outcomes: list[KafkaError | None] = []
    producer = Producer(kafka.settings() | {"acks": "all", "message.timeout.ms": _PATIENCE_S * 1000})
    # One partition keeps commands in the order in which they were given.
    producer.produce(topic, value, partition=0, on_delivery=lambda error, _: outcomes.append(error))
    producer.flush()
    if error := outcomes[0]:
        raise InputError(f"Kafka at {kafka.address} did not take the command: {error.str()}")
