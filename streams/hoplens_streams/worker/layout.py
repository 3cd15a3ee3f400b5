"""The topics that the workers use, and the check that the checkpoints belong to them."""

import time
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient

from hoplens_schemas import topics
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import create_topics, public_topics
from hoplens_schemas.site.worker import Worker
from hoplens_streams import hashing
from hoplens_streams.worker import snapshot
from hoplens_streams.worker.messages import COORDINATOR, INTERNAL, ROUTERS
from hoplens_streams.worker.shuffle import groups
from hoplens_streams.worker.sink import Checkpoint, Sink

START_AFRESH = (
    f"To start afresh, stop all workers and delete the topics {INTERNAL}*. "
    "Workers then process again all that the public topics still hold, and store no row twice"
)
_NAME = "layout"
_APPEAR_S = 60


@dataclass(frozen=True)
class Layout:
    ids: dict[str, str]
    """Kafka's id of each topic that is read. A topic that was made again has another."""
    partitions: int
    """Of the routers' topic and of each stage's."""

    @property
    def pipeline_id(self) -> str:
        return self.ids[COORDINATOR.topic]


def internal_topics() -> list[str]:
    return [COORDINATOR.topic, ROUTERS, *(group.topic for group in groups())]


def prepare(admin: AdminClient, settings: Worker) -> Layout:
    """Make the topics that are missing, and describe them all."""
    first, partitioned = groups()[0].topic, internal_topics()[1:]
    create_topics(
        admin, public_topics(settings) | {COORDINATOR.topic: 1, first: settings.partitions}, settings
    )
    # A topic that a later release adds gets the partitions of the others, whatever the site file now says.
    ((_, count),) = _describe(admin, [first]).values()
    create_topics(admin, dict.fromkeys(partitioned, count), settings)
    found = _describe(admin, [*topics.collector_topics(), *internal_topics()])
    counts = {name: found[name][1] for name in partitioned}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(
            f"the stages' topics must have equal numbers of partitions, but {listed}. {START_AFRESH}"
        )
    return Layout({name: topic_id for name, (topic_id, _) in found.items()}, count)


def verify(layout: Layout, sink: Sink) -> None:
    """Refuse checkpoints that were made for other topics or keys. Else store the layout beside them."""
    current: dict[str, Any] = {
        "key_hash": hashing.KEY_HASH,
        "partitions": layout.partitions,
        "ids": layout.ids,
    }
    data = sink.load(_NAME)
    saved = snapshot.unpack(data)[0] if data else current
    remade = [name for name, topic_id in layout.ids.items() if saved["ids"].get(name, topic_id) != topic_id]
    if saved["key_hash"] != hashing.KEY_HASH:
        problem = f"the checkpoints use the key hash {saved['key_hash']}, and this release {hashing.KEY_HASH}"
    elif saved["partitions"] != layout.partitions:
        problem = f"the checkpoints are for {saved['partitions']} partitions, not {layout.partitions}"
    elif remade:
        problem = f"{remade[0]} was deleted and made again since the checkpoints were written"
    else:
        checkpoint = Checkpoint(_NAME, time.time_ns(), snapshot.pack(current))
        while (data is None or saved != current) and not sink.save([checkpoint]):
            time.sleep(1)
        return
    raise InputError(f"{problem}. {START_AFRESH}")


def _describe(admin: AdminClient, names: list[str]) -> dict[str, tuple[str, int]]:
    """Each topic's id and number of partitions. A new topic takes a moment to reach every broker."""
    deadline = time.monotonic() + _APPEAR_S
    while True:
        try:
            found = {name: f.result() for name, f in admin.describe_topics(TopicCollection(names)).items()}
            return {name: (str(topic.topic_id), len(topic.partitions)) for name, topic in found.items()}
        except KafkaException as error:
            if time.monotonic() > deadline:
                raise InputError(f"Kafka does not describe its topics: {error.args[0].str()}") from error
            time.sleep(0.2)
