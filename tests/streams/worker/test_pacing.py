"""When the router waits, and when state is saved."""

import asyncio
from types import SimpleNamespace

import pyarrow as pa
import pytest

from hoplens_streams.worker import checkpoints, snapshot, throttle
from hoplens_streams.worker.effects import INTERNAL, TICKS, Place

MATCH, DETECT = Place(INTERNAL + "match", 1), Place(INTERNAL + "detect", 0)
PARTITIONS = 3


def looks_until_the_router_goes_on(*states):
    """Each state is what Kafka says at one look: the logs' ends, and the commits. The router is at tick 5."""
    seen = []

    def ends(places):
        seen.append(states[len(seen)])
        return {place: seen[-1][0].get(place, 0) for place in places}

    logs = SimpleNamespace(ends=ends, committed=lambda: seen[-1][1])
    asyncio.run(throttle.Throttle(logs, PARTITIONS).wait(5))
    return len(seen)


@pytest.mark.parametrize(("place", "senders"), [(MATCH, 1), (DETECT, PARTITIONS)])
def test_router_waits_until_the_slowest_stage_is_within_two_windows(place, senders):
    end = {place: 1000 + 2 * senders * throttle.WINDOW_PER_SENDER}
    assert looks_until_the_router_goes_on((end, {}), (end, {place: 1000}), (end, {place: 1001})) == 3


def test_router_goes_on_when_queued_ticks_could_starve_the_stages():
    behind = [({MATCH: 1000, TICKS: 5 + throttle.MAX_TICKS_QUEUED + more}, {}) for more in (0, 1)]
    assert looks_until_the_router_goes_on(*behind) == 2


def test_busy_worker_puts_the_next_tick_off_but_not_for_long(monkeypatch):
    pace = throttle.Throttle(None, PARTITIONS)

    def may_tick(now_s, cpu_s, behind=False):
        monkeypatch.setattr(
            throttle, "time", SimpleNamespace(monotonic=lambda: now_s, process_time=lambda: cpu_s)
        )
        return pace.may_tick(stages_behind=behind)

    assert [may_tick(100, 0), may_tick(100.4, 0.05)] == [True, True]
    assert [may_tick(100.8, 0.55), may_tick(101.2, 0.55), may_tick(101.6, 0.55)] == [False, False, True]
    assert [may_tick(102, 0.55, behind=True), may_tick(103.2, 1.5, behind=True)] == [False, True]


def saved_in_rounds(size, rounds, urgent=()):
    """The rounds in which a unit that always changes is saved."""
    unit, saved = SimpleNamespace(version=0, save=lambda: bytes(size)), []
    schedule = checkpoints.Checkpoints(round_s=0)
    schedule.note_loaded(MATCH, unit)
    for unit.version in range(1, rounds + 1):
        saved += [checkpoint.version for checkpoint in schedule.take({MATCH: unit}, urgent)[1]]
    return saved


def test_large_state_is_saved_less_often_unless_it_is_being_handed_over():
    assert saved_in_rounds(1000, 3) == [1, 2, 3]
    assert saved_in_rounds(2 * checkpoints.ROUND_BYTES, 7) == [1, 4, 7]
    assert saved_in_rounds(2 * checkpoints.ROUND_BYTES, 3, urgent={MATCH}) == [1, 2, 3]


def test_state_that_is_too_large_is_not_saved_and_says_so(caplog):
    assert saved_in_rounds(snapshot.MAX_BYTES + 1, 30) == []
    assert caplog.text.count("1024 MB, too much to save") == 2


def test_any_damaged_byte_of_a_checkpoint_is_noticed():
    data = snapshot.pack({"offset": 12}, {"rows": pa.table({"n": [1, 2]})})
    assert snapshot.unpack(data) == ({"offset": 12}, {"rows": pa.table({"n": [1, 2]})})
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(ValueError):  # noqa: PT011
                snapshot.unpack(damaged)
