"""The Faust app: one agent for the router and one for each stage. Faust's private calls are all here.

Faust assigns partitions, rebalances them and delivers their messages. Its own commits are off, since
they run ahead of what is stored.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import faust
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.site import Site
from hoplens_streams.worker.effects import TICKS, Entry, Place
from hoplens_streams.worker.layout import stage_topics
from hoplens_streams.worker.leaders import tls_context
from hoplens_streams.worker.logs import GROUP
from hoplens_streams.worker.runner import Runner
from hoplens_streams.worker.threads import wind_up

_COMMIT_S = 5
_REJOIN_S = 2

log = logging.getLogger(__name__)


class Agents:
    """This worker's membership of the consumer group."""

    def __init__(self, site: Site, kafka: Kafka, runner: Runner) -> None:
        self._site, self._kafka, self._runner = site, kafka, runner
        self._app: Any = None
        self.joined = False
        # They report each retry while a broker is away. The worker says so once.
        for name in ("aiokafka", "faust", "mode"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    async def serve(self) -> None:
        """Raises what the runner raises. Faust holds no state of ours, so when it fails a new app joins."""
        failed: asyncio.Future[None] = asyncio.Future()
        while True:
            self._app = _build(self._site, self._kafka)
            for topic in (TICKS.topic, *stage_topics()):
                _add_agent(self._app, topic, self._runner.deliver, failed)
            self._app.on_partitions_assigned.connect(self._on_assigned, weak=False)
            ended = asyncio.create_task(_until_it_ends(self._app))
            either: list[asyncio.Future[Any]] = [failed, ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if failed.done():
                failed.result()
            log.warning("left the consumer group (%r); joining again", ended.result())
            self._runner.assign(set())
            await self.leave()
            await asyncio.sleep(_REJOIN_S)

    async def commit(self, offsets: Mapping[Place, int]) -> bool:
        """A commit only shows progress, so one that fails is harmless. Faust's own would end the app."""
        if not self.joined:
            return False
        thread = self._app.consumer._thread
        positions = {TopicPartition(*place): offset for place, offset in offsets.items()}
        try:
            done = asyncio.run_coroutine_threadsafe(thread._consumer.commit(positions), thread.thread_loop)
            await asyncio.wait_for(asyncio.wrap_future(done), _COMMIT_S)
        except (KafkaError, TimeoutError, RuntimeError):
            return False
        return True

    async def leave(self) -> None:
        self.joined = False
        if self._app is not None:
            await wind_up(self._app.stop())

    async def _on_assigned(self, app: Any, assigned: set[Any], **_: Any) -> None:
        if app is self._app:
            self.joined = True
            self._runner.assign({Place(*partition) for partition in assigned})


def _build(site: Site, kafka: Kafka) -> Any:
    context = tls_context(kafka)
    credentials = context and faust.SSLCredentials(context)
    if kafka.protocol.startswith("SASL"):
        credentials = faust.SASLCredentials(
            username=kafka.username, password=kafka.password, mechanism=kafka.mechanism, ssl_context=context
        )
    app = faust.App(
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
    # These would hold tables, and be made in the working directory, which may be read-only.
    app._create_directories = lambda: None
    return app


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


async def _until_it_ends(app: Any) -> BaseException | None:
    try:
        await app.start()
        await app.wait_until_stopped()
    except Exception as error:  # It passes on whatever its Kafka client raises.
        return error
    reason: BaseException | None = app.crash_reason
    return reason
