"""Replays, repeats and bad messages, in every kind of task."""

import dataclasses
import random
from unittest import mock

import pyarrow as pa
import pytest

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.connections import CAPTURES
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.detect.windows.stages import NodeWindows
from hoplens_streams.match.stage import MatchStage
from hoplens_streams.worker import protocol, snapshot
from hoplens_streams.worker.coordinator import STEPS_IN_FLIGHT
from hoplens_streams.worker.layout import internal_topics
from hoplens_streams.worker.messages import COORDINATOR, ROUTERS, Output, Partition
from hoplens_streams.worker.shuffle import Envelope, Shuffle
from hoplens_streams.worker.sources import Source
from tests.formats.sets import sample
from tests.streams.worker.chain import Chain
from tests.support.traffic import exchanges, reports, straight_run

TAPS = {tap: reports(tap, 300, steps=10) for tap in ("edge", "cluster")}


def published():
    """Both taps' messages, in turns."""
    chain = Chain(Site())
    for tap, sent in TAPS.items():
        chain.replay("a", tap, sent)
    return sorted(
        (m for log in chain.logs.values() for m in log), key=lambda m: wire.decode(m.value).sequence
    )


def send(chain, messages):
    for message in messages:
        chain.append(message.partition.topic, message.value, number=message.partition.number)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_with_repeats_and_crashes_gives_the_rows_of_a_straight_run(seed):
    rng = random.Random(seed)
    chain = Chain(Site(), partitions=rng.choice([1, 2, 3]))
    messages = published()
    messages += rng.sample(messages, 5)
    messages.sort(key=lambda message: wire.decode(message.value).sequence + rng.uniform(0, 3))
    saved = {partition: task.save() for partition, task in chain.tasks.items()}
    for message in messages:
        chain.append(message.partition.topic, message.value, number=rng.randrange(5))
        chain.offer()
        for partition in rng.sample(sorted(chain.tasks), len(chain.tasks)):
            chain.read(partition, rng.randrange(12))
            if rng.random() < 0.3:
                saved[partition] = chain.tasks[partition].save()
            elif rng.random() < 0.2:
                chain.tasks[partition] = chain.new_task(partition)
                chain.tasks[partition].restore(saved[partition])
    chain.run(1)
    assert chain.rows == straight_run(Site(), *TAPS.values())
    assert not chain.dead_letters


def test_backlog_is_taken_in_bounded_steps_and_in_order_of_time():
    site = Site.model_validate({"worker": {"step_mb": 1}})
    chain, taps = Chain(site), {tap: reports(tap, 8000, steps=40, seconds=400) for tap in TAPS}
    sources = {tap: chain.source(tap, tap, recorded=True) for tap in taps}
    for step in range(40):
        chain.now_ns += 10 * SECOND
        for tap, source in sources.items():
            source.publish(taps[tap][step])
    for source in sources.values():
        source.play([])
    chain.run()
    assert len(chain.logs[ROUTERS, 0]) > 3
    assert chain.rows == straight_run(site, *taps.values())


def test_tasks_with_one_partition_get_no_more_for_five_times_the_requests():
    def bytes_in(requests):
        chain = Chain(Site())
        for tap in TAPS:
            chain.replay("a", tap, reports(tap, requests, steps=10, seconds=10))
        chain.run()
        assert len(chain.rows[REQUESTS]) == requests
        single = [name for name in internal_topics() if name.endswith(("route", "gateway", "incidents"))]
        logs = (log for partition, log in chain.logs.items() if partition.topic in single)
        return sum(len(message.value) for log in logs for message in log)

    assert bytes_in(10_000) < 1.1 * bytes_in(2000)


def test_no_step_is_planned_while_the_stages_are_behind():
    chain = Chain(Site(), partitions=1)
    source = chain.source("edge", "edge")
    for _ in range(10):
        chain.now_ns += SECOND
        source.publish(Report((), chain.now_ns))
        chain.offer()
        chain.read(COORDINATOR)
        chain.read(Partition(ROUTERS, 0))
    plans = [protocol.decode(message.value) for message in chain.logs[ROUTERS, 0]]
    assert sum(bool(plan.watermarks) for plan in plans) == STEPS_IN_FLIGHT
    chain.run()
    assert chain.tasks[COORDINATOR].offsets == {Partition(topics.WATERMARKS, 1): 10}


def test_checkpoint_survives_an_edit_of_the_site_file():
    chain, messages = Chain(Site()), published()
    send(chain, messages[:10])
    chain.run()
    chain.site = Site.model_validate(
        {"services": {"chat": {"endpoints": ":8000"}}, "worker": {"partitions": 9}}
    )
    for partition, task in chain.tasks.items():
        chain.tasks[partition] = chain.new_task(partition)
        chain.tasks[partition].restore(task.save())
    send(chain, messages[10:])
    chain.run()
    found = chain.rows[REQUESTS]
    assert (len(found), found["switch_ms"].null_count) == (300, 0)
    assert "chat" in found["service"].to_pylist()


def test_missing_message_is_a_gap_and_does_not_hold_the_rest():
    chain, messages = Chain(Site()), published()
    del messages[4]
    send(chain, messages)
    chain.run(10)
    assert GAPS not in chain.rows
    chain.run(6)
    gap = chain.rows[GAPS].select(["cause", "place", "first", "messages"]).to_pylist()
    assert gap == [{"cause": "missing", "place": "a/edge", "first": 2, "messages": 1}]
    assert len(chain.rows[REQUESTS]) == 300


def test_message_that_was_given_up_is_still_taken_once():
    source = Source()
    assert [source.take(n, 0, 0) for n in (0, 5)] == [True, True]
    assert source.give_up(10, 10) == [range(1, 5)]
    assert [source.take(n, 0, 0) for n in (3, 3, 1, 0, 5, 4)] == [True, False, True, False, False, True]


def message(**changes):
    whole = wire.Message("odd", 0, END, Batch(EXCHANGES, exchanges("edge", 3, seed=9)))
    return wire.encode(dataclasses.replace(whole, **changes))


def with_column(name, value):
    table = exchanges("edge", 3, seed=9)
    index = table.schema.get_field_index(name)
    return Batch(
        EXCHANGES, table.set_column(index, table.field(index), pa.array([value] * 3, table[name].type))
    )


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"", "not a hoplens message"),
        (b'{"json": 1}', "not a hoplens message"),
        (message()[:-200], "not a hoplens message"),
        (bytes(topics.MAX_MESSAGE_BYTES + 1), "oversized"),
        (message().replace(b'"format": 1', b'"format": 9'), "wire format 9 is unknown"),
        (message().replace(b'"version": 1', b'"version": 7'), "exchanges version 7 is unknown"),
        (message().replace(b'"exchanges"', b'"exchangez"'), "record 'exchangez' is unknown"),
        (message(source="\ud800"), "printable"),
        (message(sequence=2**70), "between 0 and"),
        (message(watermark_ns=-1), "between 0 and"),
        (message(labels={"taps": "7"}), "JSON list"),
        (message(batch=Batch(REQUESTS, REQUESTS.empty())), "does not belong"),
        (message(batch=with_column("server_ip", "db.example")), "not an IP address"),
        (message(batch=with_column("start", -1)), "before 1970"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_message_is_set_aside_and_spoils_nothing(value, reason):
    chain = Chain(Site())
    chain.append("hoplens.packets", value)
    send(chain, published())
    chain.run(31)
    (letter,) = chain.dead_letters
    assert reason in letter["reason"].decode()
    assert letter["origin"] == b"hoplens.packets/0@0"
    assert chain.rows == straight_run(Site(), *TAPS.values())


def test_impossible_value_costs_only_its_message_and_leaves_no_gap():
    batches = [Batch(EXCHANGES, exchanges("edge", 3, seed=seed)) for seed in range(5)]
    batches[2], batches[3] = with_column("server_ip", "db.example"), Batch(EXCHANGES, EXCHANGES.empty())
    chain, values = Chain(Site()), [message(sequence=at, batch=batch) for at, batch in enumerate(batches)]
    for value in values:
        chain.append("hoplens.packets", value)
    chain.run(65)
    assert [letter.value for letter in chain.logs[topics.DEAD_LETTERS, 0]] == [values[2]]
    assert len(chain.rows[REQUESTS]) == 9
    assert not any(batch.record is GAPS for batch in chain.batches)


def test_damaged_messages_never_stop_the_chain():
    rng, chain = random.Random(5), Chain(Site(), partitions=1)
    for number in range(200):
        value = bytearray(message(source=f"s{number}"))
        for _ in range(rng.choice([1, 1, 8])):
            value[rng.randrange(len(value))] = rng.randrange(256)
        chain.append("hoplens.packets", bytes(value))
    chain.run(65)
    assert 20 < len(chain.dead_letters) < 200
    assert len(chain.rows[REQUESTS])
    assert not chain.timelines.open


def test_stage_that_fails_sets_its_state_aside_and_goes_on(monkeypatch):
    chain = Chain(Site(), partitions=1)
    messages = published()
    send(chain, messages[:4])
    with monkeypatch.context() as patch:
        patch.setattr(MatchStage, "advance", lambda *_: 1 / 0)
        chain.run()
    assert "ZeroDivisionError" in chain.dead_letters[0]["reason"].decode()
    kept = [snapshot.unpack(p.value)[1] for p in chain.logs[topics.DEAD_LETTERS, 0]]
    assert sum(len(t) for tables in kept for t in tables.values() if "seq" in t.column_names) == 120
    send(chain, messages[4:])
    chain.run()
    assert len(chain.rows[REQUESTS]) >= 240


def test_stage_that_fails_takes_no_rows_from_the_one_that_shares_its_partition(monkeypatch):
    chain, expected = Chain(Site(), partitions=1), straight_run(Site(), *TAPS.values())
    messages = published()
    with monkeypatch.context() as patch:
        patch.setattr(NodeWindows, "advance", lambda *_: 1 / 0)
        for part in (messages[:8], messages[8:]):
            send(chain, part)
            chain.run()
    assert {letter["stage"] for letter in chain.dead_letters} == {b"node_windows"}
    assert chain.rows[REQUESTS] == expected[REQUESTS]


@pytest.mark.parametrize("method", ["keys", "feed", "advance"])
@pytest.mark.parametrize("error", [OSError, ImportError, MemoryError])
def test_fault_of_the_machine_ends_the_worker_and_sets_no_row_aside(monkeypatch, method, error):
    chain = Chain(Site(), partitions=1)
    send(chain, published()[:4])
    monkeypatch.setattr(MatchStage, method, mock.Mock(side_effect=error))
    with pytest.raises(error):
        chain.run()
    assert not chain.dead_letters


def test_replay_sends_the_same_messages_in_whatever_order_a_stage_gives_its_records():
    def sent(batches):
        shuffle = Shuffle(Site(), "source", 0, 4)
        for batch in batches:
            shuffle.add("timeline", batch)
        shuffle.send(output := Output(), 7, {})
        return sorted(output.messages)

    batches = [sample(CAPTURES), Batch(EXCHANGES, exchanges("edge", 3000))]
    assert sum(len(p.read().table) for m in sent(batches) for p in Envelope.decode(m.value).batches) == 3001
    assert sent(batches) == sent(batches[::-1])
