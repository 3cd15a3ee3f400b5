"""Reading given ranges of Kafka's logs, outside the consumer group."""

import asyncio
import heapq
import ssl
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from hoplens_schemas import topics
from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_streams.worker.effects import Entry, Place, Skip
from hoplens_streams.worker.threads import wind_up

_RETRY_S = 0.5


def tls_context(kafka: Kafka) -> ssl.SSLContext | None:
    if not kafka.protocol.endswith("SSL"):
        return None
    try:
        context = ssl.create_default_context(cafile=kafka.ca_file)
        if kafka.cert_file:
            context.load_cert_chain(kafka.cert_file, kafka.key_file)
    except ssl.SSLError as error:
        raise InputError(f"HOPLENS_KAFKA_CA_FILE, _CERT_FILE or _KEY_FILE is not PEM: {error}") from error
    return context


class Reader:
    """Merges partitions by append time. Each is fetched only as fast as the merge takes it."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._consumer: Any = None
        self._fetched: dict[Place, deque[Entry]] = {}
        self._next: dict[Place, int] = {}

    async def read(self, ranges: Mapping[Place, range]) -> AsyncIterator[Entry | Skip]:
        """Everything in `ranges`, in an order that only the logs decide."""
        ranges = {place: offsets for place, offsets in ranges.items() if offsets}
        await self._seek({place: offsets.start for place, offsets in ranges.items()})
        heads: list[tuple[int, Place]] = []
        empty = sorted(ranges)
        while empty or heads:
            for place in empty:
                async for skip in self._fill(place, ranges[place].stop):
                    yield skip
                if self._next[place] < ranges[place].stop:
                    heapq.heappush(heads, (self._fetched[place][0].appended_ns, place))
            empty = []
            if heads:
                _, place = heapq.heappop(heads)
                self._next[place] += 1
                empty = [place] if self._next[place] < ranges[place].stop else []
                yield self._fetched[place].popleft()

    async def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        self._fetched, self._next = {}, {}
        if consumer is not None:
            await wind_up(consumer.stop())

    async def _seek(self, starts: Mapping[Place, int]) -> None:
        if starts and self._consumer is None:
            self._consumer = await self._connect()
        if starts.keys() - self._next.keys():
            starts, self._next = {**self._next, **starts}, {}
            self._consumer.assign([TopicPartition(*place) for place in starts])
        for place, start in starts.items():
            if self._next.get(place) != start:
                self._consumer.seek(TopicPartition(*place), start)
                self._fetched[place], self._next[place] = deque(), start

    async def _fill(self, place: Place, end: int) -> AsyncIterator[Skip]:
        """Fetch until the next offset's message is at hand, or the range is over."""
        fetched, partition = self._fetched[place], TopicPartition(*place)
        while (wanted := self._next[place]) < end and not (fetched and fetched[0].offset == wanted):
            try:
                if not fetched:
                    records = await self._consumer.getmany(partition, timeout_ms=500)
                    fetched.extend(_entries(place, records.get(partition, ())))
                reached = min(end, fetched[0].offset if fetched else await self._consumer.position(partition))
                if reached > wanted:
                    oldest = (await self._consumer.beginning_offsets([partition]))[partition]
                    self._next[place] = min(reached, oldest) if oldest > wanted else reached
                    yield Skip(place, range(wanted, self._next[place]), expired=oldest > wanted)
            except (KafkaError, TimeoutError):
                await asyncio.sleep(_RETRY_S)

    async def _connect(self) -> Any:
        while True:
            consumer = AIOKafkaConsumer(
                bootstrap_servers=self._kafka.address,
                client_id="hoplens",
                enable_auto_commit=False,
                auto_offset_reset="earliest",
                # A partition that was left out of a waiting fetch is not asked for until that returns.
                fetch_max_wait_ms=100,
                security_protocol=self._kafka.protocol,
                ssl_context=tls_context(self._kafka),
                sasl_mechanism=self._kafka.mechanism,
                sasl_plain_username=self._kafka.username,
                sasl_plain_password=self._kafka.password,
            )
            try:
                await consumer.start()
                return consumer
            except (KafkaError, TimeoutError):
                await wind_up(consumer.stop())
                await asyncio.sleep(_RETRY_S)


def _entries(place: Place, records: Iterable[Any]) -> Iterable[Entry]:
    for record in records:
        age = dict(record.headers).get(topics.AGE_HEADER) or b""
        age_ms = int(age) if age.isdigit() and len(age) < 16 else 0
        yield Entry(place, record.offset, record.timestamp * MILLISECOND, record.value or b"", age_ms)
