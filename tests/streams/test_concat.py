"""Joining batches as bytes gives what Arrow gives, and takes nothing that Arrow refuses."""

import random

import pyarrow as pa
import pytest

from hoplens_schemas import ipc
from hoplens_schemas.records import all_records
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_streams import concat
from tests.streams.worker.test_bulk import value


def serialized(rng, record, count):
    nulls = rng.choice([0, 0.4, 1])
    rows = [
        {f.name: None if f.nullable and rng.random() < nulls else value(rng, f.type) for f in record.arrow}
        for _ in range(count + 3)
    ]
    first = rng.randrange(4)
    return record.from_rows(rows).slice(first, count).to_batches()[0].serialize().to_pybytes()


def by_arrow(record, batches):
    table = pa.Table.from_batches(pa.ipc.read_record_batch(batch, record.arrow) for batch in batches)
    table.validate(full=True)
    return table


@pytest.mark.parametrize("record", all_records().values(), ids=lambda record: record.name)
def test_every_record_is_joined_to_the_same_rows(record):
    rng, sizes = random.Random(1), [1, 7, 56, 64, 1, 70]
    batches = [serialized(rng, record, size) for size in sizes]
    table, counts = concat.join(record, batches)
    table.validate(full=True)
    assert table.equals(by_arrow(record, batches))
    assert counts.tolist() == sizes


@pytest.mark.parametrize("record", [GPU_SAMPLES, EXCHANGES], ids=lambda record: record.name)
def test_damaged_batch_is_taken_only_as_arrow_takes_it(record):
    rng, taken = random.Random(2), 0
    sound = [serialized(rng, record, 5) for _ in range(8)]
    for _ in range(4000):
        before, damaged, after = (rng.choice(sound) for _ in range(3))
        damaged = bytearray(damaged)
        at = rng.randrange(rng.choice([100, ipc.head_bytes(before), len(damaged)]))
        damaged[at] = rng.choice([0, 1, 8, 128, 255, (damaged[at] + rng.choice([-8, -1, 1, 8])) % 256])
        batches = [before, bytes(damaged), after]
        try:
            table, _ = concat.join(record, batches)
            table.validate(full=True)
        except ValueError:
            continue
        taken += 1
        # As bytes, since a NaN equals nothing.
        assert ipc.write_table(table.take(list(range(15)))) == ipc.write_table(
            by_arrow(record, batches).take(list(range(15)))
        )
    assert 400 < taken < 3600


def test_batches_with_another_head_are_left_to_arrow():
    rng = random.Random(3)
    batches = [serialized(rng, GPU_SAMPLES, 5), pa.RecordBatch.from_pylist([], GPU_SAMPLES.arrow).serialize()]
    with pytest.raises(ValueError, match="not laid out"):
        concat.join(GPU_SAMPLES, batches)
    assert concat.table_of(GPU_SAMPLES, batches).equals(by_arrow(GPU_SAMPLES, batches))
