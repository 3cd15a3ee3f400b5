"""Reading given ranges of Kafka's logs, outside the consumer group."""

import asyncio
import heapq
import logging
from collections import deque
from collections.abc import AsyncIterator, Mapping

from aiokafka.errors import CorruptRecordException, KafkaError

from hoplens_schemas.kafka import Kafka
from hoplens_streams.worker import batches
from hoplens_streams.worker.effects import Entry, Place, Skip
from hoplens_streams.worker.leaders import Leaders

_RETRY_S = 0.5

log = logging.getLogger(__name__)


class _Cursor:
    """A position in one partition, and what has been fetched from there on."""

    def __init__(self, place: Place, offset: int) -> None:
        self.place = place
        self.offset = self.end = offset
        self.entries: deque[Entry] = deque()
        self.unpacked_to = offset
        self.packed: deque[memoryview] = deque()

    def ready(self, unpacker: batches.Unpacker) -> bool:
        """Whether the message at `offset` is at hand."""
        while not self.entries and self.packed:
            entries, end = unpacker.unpack(self.place, self.packed.popleft())
            # A fetch starts with a whole batch.
            if entries and entries[0].offset < self.offset:
                entries = [entry for entry in entries if entry.offset >= self.offset]
            self.entries += entries
            self.unpacked_to = end
        return bool(self.entries) and self.entries[0].offset == self.offset

    @property
    def dry(self) -> bool:
        """Whether only another fetch can tell what is at `offset`."""
        return not (self.entries or self.packed) and self.unpacked_to <= self.offset < self.end

    @property
    def hole_end(self) -> int:
        """Offsets before this are known to have no message."""
        return min(self.entries[0].offset if self.entries else self.unpacked_to, self.end)


class Reader:
    """Merges partitions by append time. Each is fetched only as fast as the merge takes it."""

    def __init__(self, kafka: Kafka) -> None:
        self._leaders = Leaders(kafka)
        self._unpacker = batches.Unpacker()
        self._cursors: dict[Place, _Cursor] = {}
        self._damage: tuple[object, ...] = ()

    async def read(self, ranges: Mapping[Place, range]) -> AsyncIterator[Entry | Skip]:
        """Everything in `ranges`, in an order that only the logs decide."""
        cursors = [self._seek(place, offsets) for place, offsets in sorted(ranges.items()) if offsets]
        heads: list[tuple[int, int]] = []
        moved = list(range(len(cursors)))
        while moved:
            for rank in moved:
                cursor = cursors[rank]
                while cursor.offset < cursor.end:
                    try:
                        if cursor.ready(self._unpacker):
                            heapq.heappush(heads, (cursor.entries[0].appended_ns, rank))
                            break
                        if skip := await self._move_on(cursor, cursors):
                            yield skip
                    except (KafkaError, TimeoutError) as error:
                        await self._recover(cursor, error)
            moved = [heapq.heappop(heads)[1]] if heads else []
            for rank in moved:
                cursors[rank].offset += 1
                yield cursors[rank].entries.popleft()

    async def close(self) -> None:
        self._cursors = {}
        await self._leaders.close()

    def _seek(self, place: Place, offsets: range) -> _Cursor:
        if place not in self._cursors or self._cursors[place].offset != offsets.start:
            self._cursors[place] = _Cursor(place, offsets.start)
        self._cursors[place].end = offsets.stop
        return self._cursors[place]

    async def _move_on(self, cursor: _Cursor, cursors: list[_Cursor]) -> Skip | None:
        """Fetch more for a cursor that is not ready, or move it past offsets that have no message."""
        first, hole_end = cursor.offset, cursor.hole_end
        if cursor.dry:
            starts = {other.place: other.offset for other in cursors if other.dry}
            for place, fetched in (await self._leaders.fetch(cursor.place, starts)).items():
                self._cursors[place].packed += batches.split(fetched)
            if cursor.packed:
                return None
        oldest = await self._leaders.oldest(cursor.place)
        if oldest > first:
            cursor.offset = min(oldest, cursor.end if cursor.dry else hole_end)
        elif cursor.dry:
            # A partition's new leader may understate its end for a moment.
            await asyncio.sleep(_RETRY_S)
            return None
        else:
            cursor.offset = hole_end
        return Skip(cursor.place, range(first, cursor.offset), expired=oldest > first)

    async def _recover(self, cursor: _Cursor, error: Exception) -> None:
        if isinstance(error, CorruptRecordException):
            cursor.packed.clear()
            if self._damage != error.args:
                log.error("%s. Waiting for a sound copy", *error.args)
            self._damage = error.args
        await self._leaders.close()
        await asyncio.sleep(_RETRY_S)
