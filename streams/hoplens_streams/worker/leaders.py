"""Asking the leaders of Kafka's partitions for parts of their logs."""

import ssl
from collections.abc import Mapping
from typing import Any

from aiokafka import AIOKafkaClient, TopicPartition
from aiokafka.errors import LeaderNotAvailableError, for_code
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest, OffsetResetStrategy

from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_streams.worker.effects import Place
from hoplens_streams.worker.threads import wind_up

_PARTITION_BYTES = 1 << 20
_FETCH_BYTES = 16 << 20
_READ_UNCOMMITTED = 0
_NO_REPLICA = -1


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


class Leaders:
    """Each request is tried once. After a KafkaError or a TimeoutError, `close` makes the next start anew."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._client: Any = None

    async def fetch(self, place: Place, starts: Mapping[Place, int]) -> dict[Place, bytes]:
        """Batches of `place` from its start on, and of the others that have the same leader.

        A partition that has nothing at its start, or cannot be read now, is left out.
        """
        leader = await self._leader(place)
        # Only the first partition is sure to get a batch that is larger than the limits.
        wanted: dict[str, list[tuple[int, int, int]]] = {}
        for other in sorted(starts, key=lambda other: other != place):
            if await self._leader_if_any(other) == leader:
                wanted.setdefault(other.topic, []).append((other.partition, starts[other], _PARTITION_BYTES))
        request = FetchRequest(0, 0, _FETCH_BYTES, _READ_UNCOMMITTED, list(wanted.items()))
        answer = await self._client.send(leader, request)
        return {
            Place(topic, number): batches
            for topic, partitions in answer.topics
            for number, error, *_, batches in partitions
            if batches and not error
        }

    async def oldest(self, place: Place) -> int:
        """The first offset that has not expired."""
        leader = await self._leader(place)
        wanted = [(place.topic, [(place.partition, OffsetResetStrategy.EARLIEST)])]
        answer = await self._client.send(leader, OffsetRequest(_NO_REPLICA, _READ_UNCOMMITTED, wanted))
        ((_, ((_, error, _, offset, *_),)),) = answer.topics
        if error:
            raise for_code(error)(str(place))
        return int(offset)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await wind_up(client.close())

    async def _leader(self, place: Place) -> int:
        if self._client is None:
            self._client = AIOKafkaClient(
                bootstrap_servers=self._kafka.address,
                client_id="hoplens",
                security_protocol=self._kafka.protocol,
                ssl_context=tls_context(self._kafka),
                sasl_mechanism=self._kafka.mechanism,
                sasl_plain_username=self._kafka.username,
                sasl_plain_password=self._kafka.password,
            )
            await self._client.bootstrap()
        if (leader := await self._leader_if_any(place)) is None:
            raise LeaderNotAvailableError(str(place))
        return leader

    async def _leader_if_any(self, place: Place) -> int | None:
        await self._client.add_topic(place.topic)
        leader: int | None = self._client.cluster.leader_for_partition(TopicPartition(*place))
        return None if leader == -1 else leader
