"""Whether the topics exist, and are set as the workers need them."""

from collections.abc import Iterator
from functools import partial

from confluent_kafka import KafkaException
from confluent_kafka.admin import ConfigResource, ResourceType  # type: ignore[attr-defined]

from hoplens.doctor.findings import Finding
from hoplens.doctor.logs import PATIENCE_S, Logs
from hoplens.prose import counted, listed
from hoplens_schemas.topics import collector_topics

_found = partial(Finding, "topics")
_NEEDED = {
    "message.timestamp.type": ("LogAppendTime", "Workers order messages and judge clocks by Kafka's time"),
    "cleanup.policy": ("delete", "Compaction keeps one message of each collector"),
}


def check_topics(logs: Logs) -> Iterator[Finding]:
    ours = {name: topic for name, topic in sorted(logs.cluster.topics.items()) if name.startswith("hoplens.")}
    brokers = f"Kafka at {logs.kafka.address} has {counted(len(logs.cluster.brokers), 'broker')}"
    if missing := [name for name in collector_topics() if name not in ours]:
        yield _found(
            "fail",
            f"{brokers}, and lacks {listed(missing) if ours else 'all topics of hoplens'}",
            "Start a worker or a collector with this --kafka: each makes the topics, if its account may.",
        )
        return
    partitions = {f"{name}/{n}": part for name, topic in ours.items() for n, part in topic.partitions.items()}
    if leaderless := [name for name, partition in partitions.items() if partition.leader < 0]:
        yield _found(
            "fail",
            f"{listed(leaderless)} has no leader, which holds all results back",
            "Bring back a broker that has a copy.",
        )
    else:
        yield _found("ok", f"{brokers} and {len(ours)} topics of hoplens")
    if thin := [
        name for name, partition in partitions.items() if len(partition.isrs) < len(partition.replicas)
    ]:
        yield _found("warn", f"{listed(thin)}: not all replicas are in sync", "Check the brokers.")
    yield from _settings(logs, list(ours))


def _settings(logs: Logs, names: list[str]) -> Iterator[Finding]:
    resources = [ConfigResource(ResourceType.TOPIC, name) for name in names]
    try:
        answers = logs.admin.describe_configs(resources, request_timeout=PATIENCE_S)
        settings = {resource.name: answer.result() for resource, answer in answers.items()}
    except KafkaException as error:
        yield _found("note", f"their settings cannot be read: {error.args[0].str()}")
        return
    for key, (value, reason) in _NEEDED.items():
        if wrong := [name for name in names if key in settings[name] and settings[name][key].value != value]:
            yield _found(
                "warn", f"{listed(wrong)}: {key} is not {value}", f"Set it with kafka-configs. {reason}."
            )
