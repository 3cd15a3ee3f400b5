"""Sending rows to the partitions that their keys belong to."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hoplens_schemas import topics, wire
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records import all_records
from hoplens_schemas.site import Site
from hoplens_streams import pipeline
from hoplens_streams.worker import snapshot
from hoplens_streams.worker.messages import INTERNAL, Outgoing, Output, Partition, Watermark

EVERY_TIMELINE = ""
"""The timeline of a command's rows."""
_SEQUENCE_BITS = 20
_PACKED_BYTES = 900_000
_SURELY_FITS_BYTES = 400_000
_COLUMN_BYTES = 200
"""More than a column adds to a stream's schema and to its batch's head."""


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


class Envelope(NamedTuple):
    """A message in a stage's topic. Rows and watermarks each name their timeline."""

    source: str
    sequence: int
    sender: int | None
    """The number of the partition that sent it. None for the one router of release 0.1."""
    batches: Sequence[tuple[str, Batch]]
    watermarks: Mapping[str, Watermark]

    def encode(self) -> bytes:
        names = [(timeline, batch.record.name) for timeline, batch in self.batches]
        tables = {str(at): batch.table for at, (_, batch) in enumerate(self.batches)}
        return snapshot.pack(self._replace(batches=names)._asdict(), tables)  # type: ignore[arg-type]

    @classmethod
    def decode(cls, data: bytes) -> "Envelope":
        if not data.startswith(b"{"):
            return cls._from_wire(wire.decode(data))
        values, tables = snapshot.unpack(data, trusted=True)
        records = [(timeline, all_records()[name]) for timeline, name in values["batches"]]
        batches = [(t, Batch(r, r.conform(tables[str(at)]))) for at, (t, r) in enumerate(records)]
        watermarks = {timeline: Watermark(*fields) for timeline, fields in values["watermarks"].items()}
        return cls(values["source"], values["sequence"], values["sender"], batches, watermarks)

    @classmethod
    def _from_wire(cls, message: wire.Message) -> "Envelope":
        """Release 0.1 sent each batch and each watermark by itself, in the public format."""
        labels, timeline = message.labels, message.labels["timeline"]
        if message.batch is not None:
            return cls(message.source, message.sequence, 0, [(timeline, message.batch)], {})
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
        self._shares: dict[Partition, list[tuple[str, Batch, int]]] = defaultdict(list)

    def add(self, timeline: str, batch: Batch, after: int = -1) -> bool:
        """Address what stage `after` gave. False if no stage takes it by key."""
        index = pipeline.next_stage(batch.record, after)
        if index is not None and not (index > after and index in self._own):
            targets = self._stages[index].keys(batch) % np.uint64(self._partitions)
            for number, table, size in _split(batch.table, targets.astype(np.uint16)):
                share = self._shares[Partition(self._topics[index], number)]
                share.append((timeline, Batch(batch.record, table), size))
        for topic in self._listeners(batch.record):
            for _, table, size in _split(batch.table, np.zeros(len(batch.table), np.uint16)):
                for number in range(self._partitions):
                    self._shares[Partition(topic, number)].append(
                        (timeline, Batch(batch.record, table), size)
                    )
        return index is not None

    def send(self, output: Output, offset: int, watermarks: Mapping[str, Watermark]) -> None:
        """All that was added, and then the watermarks to every partition of the next stage."""
        shares, self._shares = self._shares, defaultdict(list)
        for number in range(self._partitions) if watermarks and self._next_topic else ():
            shares.setdefault(Partition(str(self._next_topic), number), [])
        for partition, share in shares.items():
            # A stage that was restored may give its records in another order.
            share.sort(key=lambda item: item[1].record.name)
            is_next, packs = partition.topic == self._next_topic, _packed(share)
            for sequence, batches in enumerate(packs, (offset << _SEQUENCE_BITS) + 1):
                ending = watermarks if is_next and batches is packs[-1] else {}
                envelope = Envelope(self._source, sequence, self._number, batches, ending)
                if len(value := envelope.encode()) > topics.MAX_MESSAGE_BYTES and batches:
                    output.dead_rows(partition.topic.removeprefix(INTERNAL), batches[0][1], "oversized")
                    value = envelope._replace(batches=()).encode()
                (output.messages if is_next else output.early).append(Outgoing(partition, value))

    def _listeners(self, record: Record) -> list[str]:
        later = range(self._own.stop, len(self._stages))
        return sorted({self._topics[index] for index in later if record in self._stages[index].broadcast})


def _split(table: pa.Table, targets: np.ndarray) -> Iterator[tuple[int, pa.Table, int]]:
    """Each partition's rows in their order, in pieces that fit a message, with each piece's size at most."""
    # This also lays the buffers out anew, so that sizes and cuts depend on the values alone.
    table = table.take(np.argsort(targets, kind="stable"))
    counts, first = np.bincount(targets), 0
    whole, overhead = topics.size(table), _COLUMN_BYTES * table.num_columns
    for number in np.flatnonzero(counts).tolist():
        share = table.slice(first, counts[number])
        first += len(share)
        if whole < _SURELY_FITS_BYTES:
            yield number, share, whole + overhead
        else:
            yield from ((number, piece, topics.size(piece) + overhead) for piece in topics.cut(share))


def _packed(share: list[tuple[str, Batch, int]]) -> list[list[tuple[str, Batch]]]:
    packs: list[list[tuple[str, Batch]]] = [[]]
    room = _PACKED_BYTES
    for timeline, batch, size in share:
        if size > room and packs[-1]:
            packs.append([])
            room = _PACKED_BYTES
        packs[-1].append((timeline, batch))
        room -= size
    return packs
