"""The Faust app: an agent for each internal topic. Faust's private calls are all here.

Faust assigns partitions, rebalances them and delivers their messages. Its own commits are off, since they
run ahead of what is stored. It has the main thread, and the worker's loop has another.
"""

import asyncio
import contextlib
import logging
import queue
import ssl
from collections.abc import Mapping
from typing import Any

import faust
from aiokafka import TopicPartition
from aiokafka.abc import AbstractTokenProvider

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.oauth import Tokens
from hoplens_schemas.site import Site
from hoplens_streams.worker import metrics
from hoplens_streams.worker.cluster import GROUP
from hoplens_streams.worker.layout import internal_topics
from hoplens_streams.worker.messages import Message, Partition

_INBOX_MESSAGES = 128
_REJOIN_S = 2
_LEAVE_S = 4

log = logging.getLogger(__name__)


class Agents:
    """This worker's membership of the consumer group."""

    def __init__(self, site: Site, kafka: Kafka) -> None:
        self._site, self._kafka = site, kafka
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._app: Any = None
        self._committing: Any = None
        self.assigned: frozenset[Partition] = frozenset()
        self.problem: str | None = "joining the consumer group"
        # They report each retry while a broker is away. The worker says so once.
        for name in ("aiokafka", "faust", "mode"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    def take(self, wait_s: float) -> list[Message]:
        """What the agents have received since the last call."""
        try:
            first = self._inbox.get(timeout=max(wait_s, 0))
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def commit(self, offsets: Mapping[Partition, int]) -> None:
        """Tasks start from their checkpoints, so a commit that fails is harmless. Faust's own would crash."""
        own = {TopicPartition(*at): offset for at, offset in offsets.items() if at in self.assigned}
        if own and not self.problem and (self._committing is None or self._committing.done()):
            with contextlib.suppress(RuntimeError):
                thread = self._app.consumer._thread
                self._committing = asyncio.run_coroutine_threadsafe(
                    thread._consumer.commit(own), thread.thread_loop
                )

    async def serve(self) -> None:
        """Faust holds no state of ours, so when it fails a new app joins."""
        while True:
            self._app = _build(self._site, self._kafka)
            for topic in internal_topics():
                self._app.agent(self._app.topic(topic, acks=False), name=topic)(self._agent)
            self._app.on_partitions_assigned.connect(self._on_assigned, weak=False)
            try:
                await self._app.start()
                await self._app.wait_until_stopped()
                reason = self._app.crash_reason
            except Exception as error:  # It passes on whatever its Kafka client raises.
                reason = error
            log.warning("left the consumer group (%r); joining again", reason)
            await self.leave()
            await asyncio.sleep(_REJOIN_S)

    async def leave(self) -> None:
        """With its broker away a client may hang as it closes, or raise CancelledError."""
        if self._committing is not None:
            await _briefly(asyncio.wrap_future(self._committing))
        self.assigned, self.problem, self._committing = frozenset(), "joining the consumer group", None
        if self._app is not None:
            await _briefly(self._app.stop())

    async def _agent(self, stream: Any) -> None:
        async for event in stream.events():
            while self._inbox.qsize() >= _INBOX_MESSAGES:
                await asyncio.sleep(0.02)
            found = event.message
            # Faust gives seconds as a float. The log has whole milliseconds.
            appended_ns = round(found.timestamp * 1000) * MILLISECOND
            partition = Partition(found.topic, found.partition)
            self._inbox.put(Message(partition, found.offset, appended_ns, found.value or b""))

    async def _on_assigned(self, app: Any, assigned: set[Any], **_: Any) -> None:
        if app is self._app:
            partitions = frozenset(Partition(*partition) for partition in assigned)
            if partitions != self.assigned:
                log.info("working on %d partitions", len(partitions))
            self.assigned, self.problem = partitions, None
            metrics.PARTITIONS.set(len(partitions))


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def token(self) -> str:
        return (await asyncio.to_thread(self._tokens.for_librdkafka, None))[0]


def _build(site: Site, kafka: Kafka) -> Any:
    app = faust.App(
        GROUP,
        broker=[f"kafka://{broker}" for broker in kafka.address.split(",")],
        broker_credentials=_credentials(kafka),
        broker_client_id="hoplens",
        broker_session_timeout=site.worker.takeover_s,
        broker_heartbeat_interval=min(1.0, site.worker.takeover_s / 4),
        broker_request_timeout=site.worker.takeover_s + 30,
        broker_rebalance_timeout=site.worker.takeover_s + 20,
        # These count messages, and a message may take a megabyte.
        broker_max_poll_records=64,
        stream_buffer_maxsize=32,
        stream_wait_empty=False,
        # Without tables this selects round-robin assignment, which spreads every stage over all workers.
        table_standby_replicas=0,
        consumer_auto_offset_reset="earliest",
        topic_allow_declare=False,
        topic_disable_leader=True,
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        loop=asyncio.get_running_loop(),
    )
    # These would hold tables, and be made in the working directory, which may be read-only.
    app._create_directories = lambda: None
    return app


def _credentials(kafka: Kafka) -> Any:
    context = _tls_context(kafka) if kafka.protocol.endswith("SSL") else None
    if kafka.tokens:
        return faust.OAuthCredentials(oauth_cb=_TokenProvider(kafka.tokens), ssl_context=context)
    if kafka.protocol.startswith("SASL"):
        return faust.SASLCredentials(
            username=kafka.username, password=kafka.password, mechanism=kafka.mechanism, ssl_context=context
        )
    return context and faust.SSLCredentials(context)


def _tls_context(kafka: Kafka) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=kafka.ca_file)
        if kafka.cert_file:
            context.load_cert_chain(kafka.cert_file, kafka.key_file)
    except ssl.SSLError as error:
        raise InputError(f"HOPLENS_KAFKA_CA_FILE, _CERT_FILE or _KEY_FILE is not PEM: {error}") from error
    return context


async def _briefly(work: Any) -> None:
    await asyncio.wait([asyncio.gather(work, return_exceptions=True)], timeout=_LEAVE_S)
