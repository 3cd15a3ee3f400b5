"""Unpacking Kafka's batches, and merging partitions. tests/live reads from the real broker."""

import asyncio
import random

import cramjam
import pytest
from aiokafka.errors import CorruptRecordException, NotLeaderForPartitionError

from hoplens_schemas.kafka import Kafka
from hoplens_streams.worker import batches, reader
from hoplens_streams.worker.effects import Entry, Place, Skip
from tests.support import capped
from tests.support.kafka_batches import CODECS, HEAD_BYTES, batch, sealed

A, B = Place("a", 0), Place("b", 0)
VALUES = [b"text " * 20_000, b"", b"last"]


def unpack(data):
    (whole,) = batches.split(data)
    return batches.Unpacker().unpack(A, whole)


@pytest.mark.parametrize("codec", CODECS)
def test_batch_gives_its_messages_with_their_offsets_times_and_ages(codec):
    data = batch(VALUES, 7, codec, headers=[("other", None), ("age_ms", b"25")])
    assert (len(data) < 50_000) == (codec != "none")
    assert unpack(data) == ([Entry(A, 7 + n, 10**9, value, 25) for n, value in enumerate(VALUES)], 10)


def test_batch_that_the_broker_cut_off_is_left_for_the_next_fetch():
    data = batch([b"one"]) + batch([b"two"], 1)
    assert [len(list(batches.split(data[:end]))) for end in (5, len(data) - 1, len(data))] == [0, 1, 2]


@pytest.mark.parametrize(
    "length", [b"\xfe" + b"\xff" * 8 + b"\x01", b"\xc0" + b"\xff" * 8 + b"\x01", b"\xff" * 11]
)
def test_message_with_a_huge_length_is_refused(length):
    sound = batch([b"value"])
    for field in (b"\x06key", b"\x0avalue"):
        (entry,) = unpack(sealed(sound.replace(field, length + field[1:]))).entries
        assert "unreadable" in entry.problem


def refuse_bombs():
    """Each would take 2 GB."""
    head, zeros = bytearray(batch([b""])[:HEAD_BYTES]), bytes(4 << 20)
    block = bytes(cramjam.snappy.compress_raw(zeros))
    bodies = {name: bytes(getattr(cramjam, name).compress(zeros)) * 500 for name in ("gzip", "zstd")}
    bodies["lz4"] = bytes(cramjam.lz4.compress(bytes(64 << 20)))
    bodies["snappy"] = b"\x82SNAPPY\0" + bytes(8) + (len(block).to_bytes(4, "big") + block) * 50
    problems = []
    for codec, body in bodies.items():
        head[22] = CODECS[codec]
        problems += [entry.problem for entry in unpack(sealed(head + body)).entries]
    problems += [entry.problem for entry in unpack(batch([b""] * (batches.MAX_MESSAGES + 1))).entries]
    return problems


def test_batch_past_a_limit_is_refused_in_little_memory_and_time():
    *large, many = capped.call(refuse_bombs, memory_mb=400, cpu_s=30)
    assert large == ["its batch is unreadable, or unpacks to over 16,777,216 bytes"] * 4
    assert many == "oversized: a batch of 65,537 messages, and the limit is 65,536"


@pytest.mark.parametrize("codec", CODECS)
def test_damage_fails_the_checksum_or_gives_messages_in_order_or_a_refusal(codec):
    rng, sound, refused = random.Random(codec), batch([b"ab" * 40, b"c"], 5, codec), 0
    for _ in range(300):
        data = bytearray(sound)
        data[rng.randrange(23, len(data))] ^= 1 << rng.randrange(8)
        with pytest.raises(CorruptRecordException):
            unpack(bytes(data))
        entries, end = unpack(sealed(data))
        offsets = [4, *(entry.offset for entry in entries), end]
        assert offsets == sorted(set(offsets))
        refused += any(entry.problem for entry in entries)
    assert 10 < refused < 290


class Leaders:
    """Gives one batch for each fetch. `faults` replace its next answers."""

    def __init__(self, logs, oldest=0, faults=()):
        self.logs, self.first, self.faults = logs, oldest, list(faults)

    async def fetch(self, place, starts):
        if self.faults:
            if isinstance(fault := self.faults.pop(0), Exception):
                raise fault
            return fault
        found = {
            place: next((data for data in self.logs[place] if unpack(data).end > start), None)
            for place, start in starts.items()
            if start >= self.first
        }
        return {place: data for place, data in found.items() if data}

    async def oldest(self, place):
        return self.first

    async def close(self):
        pass


@pytest.fixture
def read(monkeypatch):
    monkeypatch.setattr(reader, "_RETRY_S", 0)

    def read(leaders, *rounds):
        async def all_of():
            one = reader.Reader(Kafka("unused"))
            return [item for ranges in rounds async for item in one.read(ranges)]

        monkeypatch.setattr(reader, "Leaders", lambda kafka: leaders)
        return [item.value.decode() if isinstance(item, Entry) else item for item in asyncio.run(all_of())]

    return read


def test_partitions_are_merged_by_append_time_and_a_range_may_end_within_a_batch(read):
    logs = {
        A: [batch([b"a0", b"a1"], time_ms=1), batch([b"a2", b"a3"], 2, time_ms=3)],
        B: [batch([b"b0"], time_ms=2), batch([b"b1"], 1, time_ms=3)],
    }
    rounds = {B: range(2), A: range(1, 3)}, {A: range(3, 4), B: range(2, 2)}, {A: range(1)}
    assert read(Leaders(logs), *rounds) == ["a1", "b0", "a2", "b1", "a3", "a0"]


def test_offsets_without_a_message_are_skipped_and_only_lost_ones_count_as_expired(read):
    log = [
        batch([b"a3"], 3),
        batch([b"marker"], 4, control=True),
        batch([b"a7"], 7),
        batch([b""], 8, control=True),
    ]
    assert read(Leaders({A: log}, oldest=3), {A: range(1, 9)}) == [
        Skip(A, range(1, 3), expired=True),
        "a3",
        Skip(A, range(4, 5), expired=False),
        Skip(A, range(5, 7), expired=False),
        "a7",
        Skip(A, range(8, 9), expired=False),
    ]


def test_failed_empty_or_damaged_fetch_is_repeated_and_skips_nothing(read, caplog):
    sound = batch([b"a0"])
    faults = [
        NotLeaderForPartitionError(),
        {},
        {A: sound[:-1] + b"!"},
        {A: sound[:-1] + b"!"},
        TimeoutError(),
    ]
    assert read(Leaders({A: [sound]}, faults=faults), {A: range(1)}) == ["a0"]
    assert caplog.text.count("a/0@0 is damaged") == 1
