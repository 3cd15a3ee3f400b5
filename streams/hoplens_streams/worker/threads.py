"""Blocking work, off the event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from prometheus_client import Gauge

T = TypeVar("T")

_WIND_UP_S = 4


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but work that waits for a dead server does not keep the process alive."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


async def wind_up(closing: Awaitable[object]) -> None:
    """Give a Kafka client a moment to close. With its broker away it may hang, or raise CancelledError."""
    await asyncio.wait([asyncio.gather(closing, return_exceptions=True)], timeout=_WIND_UP_S)


class Outbox(Generic[T]):
    """Items that wait to be written, in order, by one thread at a time."""

    def __init__(self, write: Callable[[list[T]], None], limit_bytes: int, gauge: Gauge) -> None:
        self._write = write
        self._limit_bytes = limit_bytes
        self._items: list[T] = []
        self._bytes = 0
        self._writing: asyncio.Task[None] | None = None
        self.filled = asyncio.Event()
        gauge.set_function(lambda: self._bytes)

    def add(self, item: T, size: int) -> None:
        self._items.append(item)
        self._bytes += size
        self.filled.set()

    async def make_room(self) -> None:
        """Back-pressure: wait while too much is queued."""
        if self._bytes > self._limit_bytes:
            await self.flush()

    async def flush(self) -> None:
        """Return once all that was added is written. After one failure every later call fails too."""
        queued = self._items
        while self._writing is not None:
            writing = self._writing
            await asyncio.shield(writing)
            if self._writing is writing:
                self._writing = None
        # Another caller may have written this one's items meanwhile.
        if queued and queued is self._items:
            self._items, self._bytes = [], 0
            self.filled.clear()
            self._writing = asyncio.create_task(in_thread(lambda: self._write(queued)))
            await asyncio.shield(self._writing)
