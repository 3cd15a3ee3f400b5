"""A worker's life: the checks at its start, its tasks, and a clean stop."""

import asyncio
import gc
import logging
import threading
import time
from typing import Any

from clickhouse_connect.driver.exceptions import ClickHouseError

from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.site import Site
from hoplens_sql.connect import cause_of, shown
from hoplens_sql.store import Store
from hoplens_streams.worker import heap, layout
from hoplens_streams.worker.app import Agents
from hoplens_streams.worker.logs import Logs
from hoplens_streams.worker.runner import Runner
from hoplens_streams.worker.sink import Sink
from hoplens_streams.worker.threads import in_thread

_LAST_CHECKPOINT_S = 15
_MIGRATION_TRIES = 3
_OBJECTS_PER_COLLECTION = 100_000

log = logging.getLogger(__name__)


def open_store(db: str, site: Site, tries: int = _MIGRATION_TRIES) -> Store:
    """Workers that start together may get in each other's way as they make the tables."""
    try:
        return Store(db, retention_days=site.store.retention_days)
    except ClickHouseError as error:
        if tries <= 1:
            raise InputError(f"cannot make the tables in {shown(db)}: {cause_of(error)}") from error
    time.sleep(1)
    return open_store(db, site, tries - 1)


class Worker:
    """Checks the topics and the checkpoints when it is made."""

    def __init__(self, site: Site, kafka: Kafka, store: Store) -> None:
        admin = kafka.reach()
        topics = layout.prepare(admin, site.worker)
        self._sink = Sink(store, topics.pipeline_id)
        layout.verify(topics, self._sink)
        self._logs = Logs(kafka, admin)
        self._runner = Runner(site, kafka, topics, self._logs, self._sink)
        self._agents = Agents(site, kafka, self._runner)

    def problem(self) -> str | None:
        joining = None if self._agents.joined else "joining the consumer group"
        return self._logs.problem or self._sink.problem or joining

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set. After any failure the state is left to the next process to replay."""
        # A step makes many short-lived objects, which would set off scans of all that the libraries hold.
        gc.freeze()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        asyncio.run(self._run(stop))

    async def _run(self, stop: threading.Event) -> None:
        work = [heap.give_back_now_and_then(), in_thread(stop.wait), self._agents.serve()]
        work += self._runner.duties(self._agents.commit)
        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(coroutine) for coroutine in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                _raise_cause(task.exception())
            try:
                await asyncio.wait_for(self._runner.finish(self._agents.commit), _LAST_CHECKPOINT_S)
            except TimeoutError:
                log.warning("stopping without a last checkpoint; the next worker replays from the one before")
        finally:
            for task in tasks:
                task.cancel()
            await self._agents.leave()
            await self._runner.close()


def _raise_cause(error: BaseException | None) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if error is not None:
        raise error
