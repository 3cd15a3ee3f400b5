"""Whether workers run and keep up, and their dead letters."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException

from hoplens.doctor.findings import Finding, span
from hoplens.doctor.logs import PATIENCE_S, Logs, appended_s, header, partition_of
from hoplens.prose import counted
from hoplens_schemas import topics
from hoplens_schemas.site import Site
from hoplens_streams.worker.cluster import GROUP
from hoplens_streams.worker.layout import internal_topics
from hoplens_streams.worker.messages import INTERNAL

_found = partial(Finding, "workers")
_DEAD_LETTERS = 100
_RECENT_S = 3600


def check_workers(logs: Logs, site: Site) -> Iterator[Finding]:
    members = _members(logs)
    waiting, oldest = _backlog(logs)
    if not members:
        yield _found(
            "fail",
            "no worker is running",
            "Start `hoplens worker` with this --kafka, or read its log. It goes on from its last checkpoint.",
        )
    elif oldest and oldest[0] > site.worker.idle_s + 2 * site.worker.checkpoint_s:
        age_s, stage = oldest
        yield _found(
            "warn",
            f"{counted(members, 'worker')}, {span(age_s)} behind at {stage}; {waiting:,} messages wait",
            "If that grows, read a worker's /healthz: it names ClickHouse or Kafka if it waits for one. "
            "If it waits for neither, add workers.",
        )
    else:
        yield _found(
            "ok", f"{counted(members, 'worker')}; {counted(waiting, 'message')} since the checkpoints"
        )
    yield from _dead_letters(logs)


def _members(logs: Logs) -> int:
    try:
        return len(
            logs.admin.describe_consumer_groups([GROUP], request_timeout=PATIENCE_S)[GROUP].result().members
        )
    except KafkaException as error:
        if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
            return 0
        raise


def _backlog(logs: Logs) -> tuple[int, tuple[float, str] | None]:
    """The messages beyond the checkpoints, and the age and stage of the oldest."""
    request = [ConsumerGroupTopicPartitions(GROUP)]
    answer = logs.admin.list_consumer_group_offsets(request, request_timeout=PATIENCE_S)[GROUP].result()
    committed = {(at.topic, at.partition): at.offset for at in answer.topic_partitions}
    unread = {
        part: range(max(committed.get(part, 0), held.start), held.stop)
        for part, held in logs.extents(logs.partitions(internal_topics())).items()
    }
    firsts = logs.read({part: offsets[:1] for part, offsets in unread.items()})
    ages = [
        (time.time() - appended_s(first), partition_of(first)[0].removeprefix(INTERNAL)) for first in firsts
    ]
    return sum(map(len, unread.values())), max(ages, default=None)


def _dead_letters(logs: Logs) -> Iterator[Finding]:
    since = time.time() - _RECENT_S
    recent = (one for one in logs.tails([topics.DEAD_LETTERS], _DEAD_LETTERS) if appended_s(one) >= since)
    reasons = Counter(header(letter, "reason")[:200] for letter in recent)
    if count := reasons.total():
        yield _found(
            "warn",
            f"{'at least ' * (count >= _DEAD_LETTERS)}{counted(count, 'message')} set aside "
            f"in the last hour, most for: {reasons.most_common(1)[0][0]}",
            f"They are in {topics.DEAD_LETTERS}. If a collector is newer than the workers, upgrade those.",
        )
