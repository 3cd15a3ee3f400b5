"""Reading messages in bulk gives what Arrow's own reader gives."""

import random

import pyarrow as pa
import pytest

from hoplens_schemas import ipc, wire
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_streams.worker import bulk, intake
from hoplens_streams.worker.messages import Message, Partition

PUBLIC = [record for record in all_records().values() if record.topic]


def value(rng, kind):
    if pa.types.is_list(kind):
        return [value(rng, kind.value_type) for _ in range(rng.randrange(3))]
    if pa.types.is_string(kind):
        return "".join(rng.choices("aé0", k=rng.randrange(12)))
    return rng.random() < 0.5 if pa.types.is_boolean(kind) else rng.randrange(200)


def messages(rng, record, count):
    for number in range(count):
        nulls = rng.choice([0, 0.4, 1])
        rows = [
            {
                f.name: None if f.nullable and rng.random() < nulls else value(rng, f.type)
                for f in record.arrow
            }
            for _ in range(rng.choice([2, 4, 21]))
        ]
        batch = Batch(record, record.from_rows(rows).slice(rng.randrange(2)))
        yield wire.encode(wire.Message("s" * (number + 1), number, 7, batch, {"kind": "é"}))


@pytest.mark.parametrize("record", PUBLIC, ids=lambda record: record.name)
def test_every_public_record_is_read_in_bulk_to_the_same_rows(record):
    sent = list(messages(random.Random(1), record, 10))
    peeked, decoded = list(map(bulk.peek, sent)), list(map(wire.decode, sent))
    table, counts = bulk.read(peeked)
    assert table.equals(pa.concat_tables(message.batch.table for message in decoded))
    assert counts.tolist() == [len(message.batch.table) for message in decoded]
    assert [one[:4] for one in peeked] == [(m.source, m.sequence, m.watermark_ns, m.labels) for m in decoded]


def test_compressed_message_is_read_and_leaves_the_others_in_bulk():
    first, *rest = messages(random.Random(3), GPU_SAMPLES, 4)
    table, options = pa.ipc.open_stream(first).read_all(), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema, options=options) as writer:
        writer.write_table(table)
    # The schema stays byte for byte a collector's.
    stream = bytes(sink.getvalue())
    compressed = first[: ipc.head_bytes(first)] + stream[ipc.head_bytes(stream) :]
    entries = [Message(Partition(GPU_SAMPLES.topic, 0), 0, 0, data) for data in (compressed, *rest)]
    alone, *others = intake.decode_all(entries)
    assert intake.joined([alone.rows]).table.equals(table)
    assert len({id(one.rows.table) for one in others}) == 1


def test_damaged_message_is_refused_or_sound_and_never_changes_the_others():
    rng = random.Random(2)
    sent = list(messages(rng, GPU_SAMPLES, 9))
    others = pa.concat_tables(wire.decode(data).batch.table for data in sent[1:])
    batch_at, refused = len(sent[0]) - 8 - len(bulk.peek(sent[0]).batch), 0
    for _ in range(150):
        damaged = bytearray(sent[0])
        for _ in range(rng.choice([1, 4])):
            damaged[rng.randrange(batch_at, len(damaged))] = rng.choice([0, 1, 128, 255])
        entries = [
            Message(Partition(GPU_SAMPLES.topic, 0), 0, 0, data) for data in (bytes(damaged), *sent[1:])
        ]
        first, *rest = intake.decode_all(entries)
        assert intake.joined([arrival.rows for arrival in rest]).table.equals(others)
        if first.refusal:
            refused += 1
        elif first.rows:
            GPU_SAMPLES.conform(intake.joined([first.rows]).table).validate(full=True)
    assert 10 < refused < 140
