"""Feeding the mitigator from Kafka.

Incidents are all in partition 0, and the consumer group gives that to one process, so the others stand by.
Whoever gets it loads the journal and reads the topic from its start. Committed offsets only tell the lag,
and which malformed messages have been set aside.
"""

import logging
import threading
import time
from collections.abc import Mapping

from clickhouse_connect.driver.exceptions import ClickHouseError
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from prometheus_client import Counter, Gauge
from urllib3.exceptions import HTTPError

from hoplens.mitigate.incident import Incident, MalformedError
from hoplens.mitigate.journal import Journal
from hoplens.mitigate.mitigator import Mitigator
from hoplens.mitigate.policy import Policy
from hoplens.mitigate.targets.base import Target
from hoplens_schemas import topics
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka, create_topics
from hoplens_schemas.site.worker import Worker
from hoplens_sql.connect import cause_of
from hoplens_sql.store import Store

_POLL_S = 0.5
_ASK_S = 10
_ORDERS_S = 2
_WORK_S = 2
"""After this much work, newer revisions are read before any more is done."""
_DEAD_LETTER_BYTES = 900_000
_REFUSALS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED)

MESSAGES = Counter("hoplens_mitigate_messages", "Messages read, as `valid` or `malformed`", ["kind"])
ACTIVE = Gauge("hoplens_mitigate_active", "1 if this process acts and has read the topic to its end")
NODES_OUT = Gauge("hoplens_mitigate_nodes_out", "Nodes that this policy keeps out")
NEEDS_PERSON = Gauge("hoplens_mitigate_needs_person", "A tripped breaker, and actions that cannot be undone")

log = logging.getLogger(__name__)


class Mitigation:
    def __init__(
        self, policy: Policy, targets: Mapping[str, Target], kafka: Kafka, store: Store, settings: Worker
    ) -> None:
        self._policy, self._targets, self._store = policy, targets, store
        create_topics(kafka.reach(), {topics.INCIDENTS: 1, topics.DEAD_LETTERS: 1}, settings)
        group = f"hoplens-mitigate.{policy.name}" + (".dry-run" if policy.dry_run else "")
        session_ms = round(settings.takeover_s * 1000)
        self._consumer = Consumer(
            kafka.settings()
            | {"group.id": group, "enable.auto.commit": False, "auto.offset.reset": "earliest"}
            | {"session.timeout.ms": session_ms, "heartbeat.interval.ms": session_ms // 4}
            | {"enable.partition.eof": True, "fetch.wait.max.ms": 100}
        )
        self._producer = Producer(kafka.settings() | {"message.timeout.ms": _ASK_S * 1000})
        self._assigned = False
        self._mitigator: Mitigator | None = None
        self._read = self._committed = 0
        self._orders_read = 0.0
        self._told: list[str] = []
        self.problem: str | None = None

    def run(self, stop: threading.Event) -> None:
        self._consumer.subscribe(
            [topics.INCIDENTS], on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_revoke
        )
        try:
            while not stop.is_set():
                try:
                    self._turn(stop)
                except KafkaException as error:
                    if error.args[0].code() in _REFUSALS:
                        raise InputError(f"Kafka refuses the mitigator: {error.args[0].str()}") from error
                    self._pause(stop, f"Kafka does not answer: {error.args[0].str()}")
                except (ClickHouseError, HTTPError, OSError) as error:
                    self._pause(stop, f"ClickHouse is not taking requests: {cause_of(error)}")
        finally:
            self._consumer.close()

    def _on_assign(self, _consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._assigned, self._mitigator = any(given.partition == 0 for given in partitions), None
        log.info("acting on %s" if self._assigned else "standing by for %s", topics.INCIDENTS)

    def _on_revoke(self, _consumer: Consumer, _partitions: list[TopicPartition]) -> None:
        self._assigned, self._mitigator = False, None
        ACTIVE.set(0)

    def _pause(self, stop: threading.Event, problem: str) -> None:
        """A write that failed may have got through, so what is in memory is no longer to be trusted."""
        if self.problem is None:
            log.warning("%s. No action is taken until it does", problem)
        self.problem, self._mitigator = problem, None
        ACTIVE.set(0)
        stop.wait(1)

    def _turn(self, stop: threading.Event) -> None:
        message = self._consumer.poll(_POLL_S)
        if self._assigned and self._mitigator is None:
            self._start_over()
            return
        if (mitigator := self._mitigator) is None:
            if message is not None and (error := message.error()) and error.code() in _REFUSALS:
                raise KafkaException(error)
            # Standing by and having lost the brokers look alike until they are asked something.
            self._consumer.list_topics(topics.INCIDENTS, _ASK_S)
            self.problem = None
            return
        if message is not None and message.partition() == 0:
            self._take(mitigator, message)
            if not message.error():
                return
        # An incident that has opened may have resolved further on, so nothing is done short of the end.
        _, end = self._consumer.get_watermark_offsets(TopicPartition(topics.INCIDENTS, 0), _ASK_S)
        if self._read >= end:
            self._work(mitigator, stop)
            self.problem = None

    def _start_over(self) -> None:
        place = TopicPartition(topics.INCIDENTS, 0, OFFSET_BEGINNING)
        journal = Journal(self._store, self._policy.name, self._policy.dry_run)
        self._committed = max(self._consumer.committed([place], _ASK_S)[0].offset, 0)
        self._consumer.assign([TopicPartition(topics.INCIDENTS, 0, OFFSET_BEGINNING)])
        self._read, self._mitigator = 0, Mitigator(self._policy, self._targets, journal)

    def _take(self, mitigator: Mitigator, message: Message) -> None:
        offset = message.offset() or 0
        if error := message.error():
            if error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            self._read = offset
            return
        try:
            mitigator.take(Incident.parse(message.value() or b""))
            MESSAGES.labels("valid").inc()
        except MalformedError as problem:
            MESSAGES.labels("malformed").inc()
            if offset >= self._committed:
                self._set_aside(message, str(problem)[:1000])
        self._read = offset + 1

    def _set_aside(self, message: Message, reason: str) -> None:
        origin, value = f"{topics.INCIDENTS}/0@{message.offset()}", message.value() or b""
        headers = {"reason": reason, "origin": origin, "stage": "mitigate", "bytes": str(len(value))}
        log.warning("sending %s to %s: %r", origin, topics.DEAD_LETTERS, reason)

        def on_delivery(error: KafkaError | None, _message: Message) -> None:
            if error is not None:
                log.warning("%s stays only in its own topic: %s", origin, error.str())

        self._producer.produce(
            topics.DEAD_LETTERS,
            value[:_DEAD_LETTER_BYTES],
            partition=0,
            headers=[(name, text.encode()) for name, text in headers.items()],
            on_delivery=on_delivery,
        )
        self._producer.flush()

    def _work(self, mitigator: Mitigator, stop: threading.Event) -> None:
        began = time.monotonic()
        if began - self._orders_read >= _ORDERS_S:
            mitigator.journal.read_orders()
            self._orders_read = began
        for _ in mitigator.work():
            if stop.is_set() or time.monotonic() - began > _WORK_S:
                break
        if self._read != self._committed:
            place = TopicPartition(topics.INCIDENTS, 0, self._read)
            self._consumer.commit(offsets=[place], asynchronous=False)
            self._committed = self._read
        problems = list(mitigator.problems())
        for problem in problems:
            if problem not in self._told:
                log.warning("%s", problem)
        self._told = problems
        NEEDS_PERSON.set(len(problems))
        NODES_OUT.set(mitigator.nodes_out)
        ACTIVE.set(1)
