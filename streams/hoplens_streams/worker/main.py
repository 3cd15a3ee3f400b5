"""A worker's life: the checks at its start, its two threads, and a clean stop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from clickhouse_connect.driver.exceptions import ClickHouseError

from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.site import Site
from hoplens_sql.connect import cause_of, shown
from hoplens_sql.store import Store
from hoplens_streams.worker import heap, layout
from hoplens_streams.worker.app import Agents
from hoplens_streams.worker.cluster import Cluster
from hoplens_streams.worker.loop import Worker
from hoplens_streams.worker.messages import COORDINATOR
from hoplens_streams.worker.reader import Reader
from hoplens_streams.worker.sink import Exporter, Sink, sync_to_disk

_LAST_CHECKPOINT_S = 15
_MIGRATION_TRIES = 3

log = logging.getLogger(__name__)


def open_store(db: str, site: Site, tries: int = _MIGRATION_TRIES) -> Store:
    """Workers that start together may get in each other's way as they make the tables."""
    try:
        store = Store(db, retention_days=site.store.retention_days, live=True)
        sync_to_disk(store)
        return store
    except ClickHouseError as error:
        if tries <= 1:
            raise InputError(f"cannot make the tables in {shown(db)}: {cause_of(error)}") from error
    time.sleep(1)
    return open_store(db, site, tries - 1)


class Process:
    """Checks the topics and the checkpoints when it is made. The `exporters` get every stored batch."""

    def __init__(self, site: Site, kafka: Kafka, store: Store, exporters: Sequence[Exporter] = ()) -> None:
        admin = kafka.reach()
        topics = layout.prepare(admin, site.worker)
        cluster, reader = Cluster(kafka, admin), Reader(kafka)
        sink = Sink(store, topics.pipeline_id, cluster.write, exporters)
        layout.verify(topics, sink)
        self._agents = Agents(site, kafka)
        self._outages = cluster.outage, reader.outage, sink.outage, self._agents
        self._worker = Worker(site, topics, self._agents, reader, cluster, sink)

    def problem(self) -> str | None:
        return next((outage.problem for outage in self._outages if outage.problem), None)

    def leads(self) -> bool:
        """True for one of the workers."""
        return COORDINATOR in self._agents.assigned

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set. After any failure the state is left to the next process to replay."""
        heap.collect_garbage_rarely()
        asyncio.run(self._run(stop))

    async def _run(self, stop: threading.Event) -> None:
        loop = _in_thread(lambda: self._worker.run(stop))
        others = [asyncio.create_task(work) for work in (self._agents.serve(), heap.give_back_now_and_then())]
        try:
            done, _ = await asyncio.wait(
                [loop, _in_thread(stop.wait), *others], return_when=asyncio.FIRST_COMPLETED
            )
            for ended in done:
                ended.result()
            await asyncio.wait_for(loop, _LAST_CHECKPOINT_S)
        except TimeoutError:
            log.warning("stopping without a last checkpoint; the next worker replays from the one before")
        finally:
            for task in others:
                task.cancel()
            await self._agents.leave()


def _in_thread(work: Callable[[], object]) -> asyncio.Future[Any]:
    """Like `asyncio.to_thread`, but work that waits for a dead server does not keep the process alive."""
    result: Future[object] = Future()

    def run() -> None:
        result.set_running_or_notify_cancel()
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
