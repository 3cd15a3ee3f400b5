"""Sending rows to the partitions that their keys belong to."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas import ipc, topics, wire
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records
from hoplens_schemas.site import Site
from hoplens_streams import pipeline
from hoplens_streams.concat import Serialized, table_of
from hoplens_streams.worker import snapshot
from hoplens_streams.worker.messages import INTERNAL, Outgoing, Output, Partition, Watermark

EVERY_TIMELINE = ""
"""The timeline of a command's rows."""
_SEQUENCE_BITS = 20
_PACKED_BYTES = 900_000
_PIECE_BYTES = 800_000


class Group(NamedTuple):
    """Stages that share a key, and so a topic. They are given by their indexes in `pipeline.STAGES`."""

    name: str
    stages: range

    @property
    def topic(self) -> str:
        return INTERNAL + self.name


@functools.cache
def groups() -> list[Group]:
    firsts = [index for index, stage in enumerate(pipeline.STAGES) if not (index and stage.shares_key)]
    ends = [*firsts[1:], len(pipeline.STAGES)]
    return [Group(pipeline.STAGES[at].name, range(at, end)) for at, end in zip(firsts, ends, strict=True)]


class Part(NamedTuple):
    """Some of one timeline's rows. They stay bytes until the stage that takes them joins them."""

    timeline: str
    record: Record
    batch: Serialized

    @classmethod
    def of(cls, timeline: str, record: Record, table: pa.Table) -> list["Part"]:
        return [cls(timeline, record, memoryview(b.serialize())) for b in record.conform(table).to_batches()]

    def read(self) -> Batch:
        return Batch(self.record, table_of(self.record, [self.batch]))


class Envelope(NamedTuple):
    """A message in a stage's topic. Rows and watermarks each name their timeline."""

    source: str
    sequence: int
    sender: int | None
    """The number of the partition that sent it. None for the one router of release 0.1."""
    batches: Sequence[Part]
    watermarks: Mapping[str, Watermark]

    def encode(self) -> bytes:
        names = [(part.timeline, part.record.name) for part in self.batches]
        streams = ((part.record.serialized, part.batch, ipc.END_OF_STREAM) for part in self.batches)
        return snapshot.pack_streams(
            self._asdict() | {"batches": names}, {str(at): stream for at, stream in enumerate(streams)}
        )

    @classmethod
    def decode(cls, data: bytes) -> "Envelope":
        if not data.startswith(b"{"):
            return cls._from_wire(wire.decode(data))
        (values, streams, checked), parts = snapshot.unpack_streams(data), []
        for (timeline, name), stream in zip(values["batches"], streams.values(), strict=True):
            record = all_records()[name]
            if checked and bytes(stream[: (at := len(record.serialized))]) == record.serialized:
                parts.append(Part(timeline, record, stream[at : -len(ipc.END_OF_STREAM)]))
            else:  # Another release wrote it.
                parts += Part.of(timeline, record, ipc.read_table(bytes(stream), snapshot.MAX_BYTES))
        watermarks = {timeline: Watermark(*fields) for timeline, fields in values["watermarks"].items()}
        return cls(values["source"], values["sequence"], values["sender"], parts, watermarks)

    @classmethod
    def _from_wire(cls, message: wire.Message) -> "Envelope":
        """Release 0.1 sent each batch and each watermark by itself, in the public format."""
        labels, timeline = message.labels, message.labels["timeline"]
        if (batch := message.batch) is not None:
            return cls(message.source, message.sequence, 0, Part.of(timeline, batch.record, batch.table), {})
        watermark = Watermark(int(labels["step"]), message.watermark_ns, labels["taps"])
        sender = None if message.source.startswith("route@") else int(labels["sender"])
        return cls(message.source, message.sequence, sender, [], {timeline: watermark})


class Shuffle:
    """Gathers one task's rows for later stages, and sends each partition its share in few messages.

    A partition's sequence numbers follow from the offset that the task reads, so a replay repeats them.
    """

    def __init__(self, site: Site, source: str, number: int, partitions: int, own: range = range(0)) -> None:
        self._source, self._number, self._partitions, self._own = source, number, partitions, own
        self._stages = [stage(site) for stage in pipeline.STAGES]
        self._topics = [group.topic for group in groups() for _ in group.stages]
        self._next_topic = self._topics[own.stop] if own.stop < len(self._topics) else None
        self._shares: dict[Partition, list[Part]] = defaultdict(list)

    def add(self, timeline: str, batch: Batch, after: int = -1) -> bool:
        """Address what stage `after` gave. False if no stage takes it by key."""
        record, index = batch.record, pipeline.next_stage(batch.record, after)
        if index is not None and not (index > after and index in self._own):
            targets = self._stages[index].keys(batch) % np.uint64(self._partitions)
            for number, piece in _split(batch.table, targets.astype(np.uint8)):
                self._shares[Partition(self._topics[index], number)].append(Part(timeline, record, piece))
        later = range(self._own.stop, len(self._stages))
        for topic in sorted({self._topics[at] for at in later if record in self._stages[at].broadcast}):
            for _, piece in _split(batch.table, np.zeros(len(batch.table), np.uint8)):
                for number in range(self._partitions):
                    self._shares[Partition(topic, number)].append(Part(timeline, record, piece))
        return index is not None

    def send(self, output: Output, offset: int, watermarks: Mapping[str, Watermark]) -> None:
        """All that was added, and then the watermarks to every partition of the next stage."""
        shares, self._shares = self._shares, defaultdict(list)
        for number in range(self._partitions) if watermarks and self._next_topic else ():
            shares.setdefault(Partition(str(self._next_topic), number), [])
        for partition, share in shares.items():
            # A stage that was restored may give its records in another order.
            share.sort(key=lambda part: part.record.name)
            is_next, packs = partition.topic == self._next_topic, _packed(share)
            for sequence, batches in enumerate(packs, (offset << _SEQUENCE_BITS) + 1):
                ending = watermarks if is_next and batches is packs[-1] else {}
                envelope = Envelope(self._source, sequence, self._number, batches, ending)
                if len(value := envelope.encode()) > topics.MAX_MESSAGE_BYTES and batches:
                    output.dead_rows(partition.topic.removeprefix(INTERNAL), batches[0].read(), "oversized")
                    value = envelope._replace(batches=()).encode()
                (output.messages if is_next else output.early).append(Outgoing(partition, value))


def _split(table: pa.Table, targets: NDArray[np.uint8]) -> Iterator[tuple[int, Serialized]]:
    """Each partition's rows in their order, in pieces that fit a message, unless one row is too large."""
    # This also lays the buffers out anew, so that sizes and cuts depend on the values alone.
    for rows in table.take(targets.argsort(kind="stable")).combine_chunks().to_batches():
        first, most = 0, max(_PIECE_BYTES * len(rows) // pa.ipc.get_record_batch_size(rows), 1)
        for number, end in enumerate(np.bincount(targets).cumsum().tolist()):
            for at in range(first, end, most):
                yield from ((number, piece) for piece in _cut(rows.slice(at, min(most, end - at))))
            first = end


def _cut(rows: pa.RecordBatch) -> list[Serialized]:
    if len(whole := memoryview(rows.serialize())) < _PACKED_BYTES or not (half := len(rows) // 2):
        return [whole]
    return _cut(rows.slice(0, half)) + _cut(rows.slice(half))


def _packed(share: list[Part]) -> list[list[Part]]:
    packs: list[list[Part]] = [[]]
    room = _PACKED_BYTES
    for part in share:
        if (size := len(part.record.serialized) + len(part.batch)) > room and packs[-1]:
            packs.append([])
            room = _PACKED_BYTES
        packs[-1].append(part)
        room -= size
    return packs
