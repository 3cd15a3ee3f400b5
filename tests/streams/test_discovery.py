"""The look-up of who had an address when."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.records.discovery import ENDPOINTS
from hoplens_streams import discovery
from hoplens_streams.discovery import Discovery


def row(name, time, address="10.0.0.1", port=0, role="engine", **more):
    times = {"time": time, "start": time} | {k: more.pop(k) for k in ("start", "end", "expires") if k in more}
    named = {"name": name, "address": address, "port": port, "role": role, "state": "ready"}
    return named | {key: at * SECOND for key, at in times.items()} | more


def knowing(*rows):
    known = Discovery(Counter())
    known.feed(ENDPOINTS.from_rows(rows))
    return known


def ask(known, *times, address="10.0.0.1", port=8000, column="name"):
    count = len(times)
    found = known.at(pa.array([address] * count), np.full(count, port), np.array(times) * SECOND)
    return found[column].to_pylist()


def test_reused_address_never_takes_another_pods_history():
    known = knowing(row("a/old", 10), row("a/old", 50, start=10, end=50), row("b/new", 70))
    assert ask(known, 9, 10, 60, 70) == [None, "a/old", "a/old", "b/new"]
    assert ask(known, 49, 50, 70, column="state") == ["ready", "gone", "ready"]


def test_name_is_not_believed_long_after_the_pod_ended_or_the_collector_fell_silent():
    assert ask(knowing(row("a/p", 10, end=50)), 349, 350) == ["a/p", None]
    assert ask(knowing(row("a/p", 10, expires=100)), 99, 100) == ["a/p", None]


def test_pod_on_the_hosts_network_has_only_its_own_port():
    known = knowing(row("gpu-1", 0, role="node"), row("a/p", 10, port=8000))
    assert (ask(known, 20), ask(known, 20, port=22), ask(known, 20, port=0)) == (
        ["a/p"],
        ["gpu-1"],
        ["gpu-1"],
    )


def test_port_of_an_ended_pod_does_not_hide_the_next_owner_of_its_address():
    assert ask(knowing(row("a/old", 10, port=8000, end=50), row("a/new", 60)), 55, 60) == ["a/old", "a/new"]


def test_pod_is_found_by_name_and_not_confused_with_a_service():
    known = knowing(row("a/p", 10, gpu_kind="H100"), row("a/p", 20, address="10.96.0.1", role="service"))
    found = known.named(pa.array(["a/p", "a/q", None]), np.full(3, 30 * SECOND))
    assert found["gpu_kind"].to_pylist() == ["H100", None, None]


def test_repeats_take_no_room_and_the_end_clears_all():
    known = knowing(*(row("a/p", at, start=0, expires=at + 360) for at in range(0, 7200, 120)))
    known.advance(7200 * SECOND)
    assert len(known.save()["discovery"]) == 1
    assert ask(known, 4000, 7439, 7440) == ["a/p", "a/p", None]
    known.advance(END)
    assert not known
    assert ask(known, 4000) == [None]


def test_past_the_limit_engines_are_kept(monkeypatch):
    monkeypatch.setattr(discovery, "MAX_ROWS", 3)
    counters = Counter()
    known = Discovery(counters)
    others = [row(f"a/{n}", 20, address=f"10.0.1.{n}", role="other") for n in range(5)]
    known.feed(ENDPOINTS.from_rows([row("a/engine", 10), *others]))
    assert ask(known, 30) == ["a/engine"]
    assert counters == {"endpoints_evicted": 3}


@pytest.mark.parametrize("seed", range(5))
def test_answers_depend_neither_on_batches_nor_on_checkpoints(seed):
    rng, rows, start = random.Random(seed), [], 0
    for time in sorted(rng.sample(range(20_000), 150)):
        start = time if rng.random() < 0.2 else start
        rows.append(row(f"a/{start}", time, start=start, expires=time + 360))

    def expected(time):
        last = [r for r in rows if r["time"] <= time * SECOND][-1:]
        return last[0]["name"] if last and time * SECOND < last[0]["expires"] else None

    known, fed = Discovery(Counter()), 0
    for now in range(0, 21_000, 700):
        due = sum(r["time"] < (now + rng.randrange(900)) * SECOND for r in rows)
        known.feed(ENDPOINTS.from_rows(rng.sample(rows[fed:due], len(rows[fed:due]))))
        fed = max(fed, due)
        known.advance(now * SECOND)
        if rng.random() < 0.3:
            saved, known = known.save(), Discovery(Counter())
            known.restore(saved)
        times = [now - 1 - rng.randrange(3000) for _ in range(20)]
        assert ask(known, *times) == [expected(time) for time in times]
