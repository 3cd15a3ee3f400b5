"""The Faust app: one agent for the router and one for each stage. Faust's private calls are all here.

Faust assigns partitions, rebalances them and delivers their messages. Its own commits are off, since
they run ahead of what is stored.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import faust
from aiokafka import TopicPartition
from aiokafka.errors import IllegalStateError, KafkaError

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from hoplens_streams.worker import layout
from hoplens_streams.worker.effects import TICKS, Entry, Place
from hoplens_streams.worker.logs import GROUP, Logs
from hoplens_streams.worker.reader import tls_context
from hoplens_streams.worker.runner import Runner
from hoplens_streams.worker.sink import Sink
from hoplens_streams.worker.threads import in_thread

_COMMIT_S = 5
_LAST_CHECKPOINT_S = 15
_LEAVE_S = 5

log = logging.getLogger(__name__)


class Worker:
    """Checks the topics and the checkpoints when it is made."""

    def __init__(self, site: Site, kafka: Kafka, store: Store) -> None:
        self._site, self._kafka = site, kafka
        admin = kafka.reach()
        self._layout = layout.prepare(admin, site.worker)
        self._sink = Sink(store, self._layout.pipeline_id)
        layout.verify(self._layout, self._sink)
        self._logs = Logs(kafka, admin)
        self._joined = False

    def problem(self) -> str | None:
        return self._logs.problem or self._sink.problem or (None if self._joined else "joining the group")

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set. After any failure the state is left to the next process to replay."""
        # They report each retry while a broker is away. The worker says so once.
        for name in ("aiokafka", "faust", "mode"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        asyncio.run(self._run(stop))

    async def _run(self, stop: threading.Event) -> None:
        runner = Runner(self._site, self._kafka, self._layout, self._logs, self._sink)
        app = _build(self._site, self._kafka)
        failed: asyncio.Future[None] = asyncio.Future()
        for topic in (TICKS.topic, *layout.stage_topics()):
            _add_agent(app, topic, runner.deliver, failed)

        async def on_assigned(_app: Any, assigned: set[Any], **_: Any) -> None:
            self._joined = True
            runner.assign({Place(*partition) for partition in assigned})

        async def commit(offsets: Mapping[Place, int]) -> bool:
            return await _commit(app, offsets)

        app.on_partitions_assigned.connect(on_assigned, weak=False)
        tasks = [asyncio.create_task(work) for work in (_serve(app), *runner.duties(commit))]
        ends: list[asyncio.Future[Any]] = [failed, asyncio.create_task(in_thread(stop.wait)), *tasks]
        try:
            done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                _raise_cause(task.exception())
            try:
                await asyncio.wait_for(runner.finish(commit), _LAST_CHECKPOINT_S)
            except TimeoutError:
                log.warning("stopping without a last checkpoint; the next worker replays from the one before")
        finally:
            for task in tasks:
                task.cancel()
            closing = asyncio.gather(app.stop(), runner.close(), return_exceptions=True)
            await asyncio.wait([closing], timeout=_LEAVE_S)


def _build(site: Site, kafka: Kafka) -> Any:
    context = tls_context(kafka)
    credentials = context and faust.SSLCredentials(context)
    if kafka.protocol.startswith("SASL"):
        credentials = faust.SASLCredentials(
            username=kafka.username, password=kafka.password, mechanism=kafka.mechanism, ssl_context=context
        )
    return faust.App(
        GROUP,
        broker=[f"kafka://{broker}" for broker in kafka.address.split(",")],
        broker_credentials=credentials,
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


def _add_agent(
    app: Any, topic: str, deliver: Callable[[Entry], Awaitable[None]], failed: asyncio.Future[None]
) -> None:
    async def agent(stream: Any) -> None:
        async for event in stream.events():
            message = event.message
            # Faust gives seconds as a float. The log has whole milliseconds.
            appended_ns = round(message.timestamp * 1000) * MILLISECOND
            try:
                await deliver(
                    Entry(Place(topic, message.partition), message.offset, appended_ns, message.value or b"")
                )
            except Exception as error:
                # Faust would restart the agent and go on with the next message.
                if not failed.done():
                    failed.set_exception(error)
                await asyncio.Future()

    app.agent(app.topic(topic, acks=False), name=topic)(agent)


async def _serve(app: Any) -> None:
    await app.start()
    await app.wait_until_stopped()
    raise RuntimeError("Faust has stopped") from app.crash_reason


async def _commit(app: Any, offsets: Mapping[Place, int]) -> bool:
    """A commit only shows progress, so one that fails is harmless. Faust's own would end the app."""
    thread = app.consumer._thread
    positions = {TopicPartition(*place): offset for place, offset in offsets.items()}

    async def attempt() -> bool:
        with contextlib.suppress(KafkaError, IllegalStateError, TimeoutError):
            await asyncio.wait_for(thread._ensure_consumer().commit(positions), _COMMIT_S)
            return True
        return False

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(attempt(), thread.thread_loop))


def _raise_cause(error: BaseException | None) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error is not None:
        raise error
