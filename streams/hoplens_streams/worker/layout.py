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
from hoplens_streams import hashing, pipeline
from hoplens_streams.worker import snapshot
from hoplens_streams.worker.effects import INTERNAL, TICKS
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
    counts: dict[str, int]
    """The partitions of each stage's log."""

    @property
    def pipeline_id(self) -> str:
        return self.ids[TICKS.topic]

    @property
    def partitions(self) -> int:
        return max(self.counts.values())


def stage_topics() -> list[str]:
    return [INTERNAL + stage.name for stage in pipeline.STAGES]


def prepare(admin: AdminClient, settings: Worker) -> Layout:
    """Make the topics that are missing, and describe them all."""
    create_topics(
        admin, public_topics(settings) | {TICKS.topic: 1, stage_topics()[0]: settings.partitions}, settings
    )
    # A stage that a later release adds gets the partitions of the others, whatever the site file now says.
    ((_, count),) = _describe(admin, stage_topics()[:1]).values()
    create_topics(admin, dict.fromkeys(stage_topics(), count), settings)
    found = _describe(admin, [*topics.collector_topics(), TICKS.topic, *stage_topics()])
    counts = {name: found[name][1] for name in stage_topics()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise InputError(
            f"the stages' topics must have equal numbers of partitions, but {listed}. {START_AFRESH}"
        )
    return Layout({name: topic_id for name, (topic_id, _) in found.items()}, counts)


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
        if data is None or saved != current:
            sink.save([Checkpoint(_NAME, time.time_ns(), snapshot.pack(current))])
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
