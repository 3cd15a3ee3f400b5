"""Spans in which a tap was not watched, and what reaches every partition of a stage."""

import itertools

import pyarrow as pa
import pytest

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.controls import INCIDENT_CONTROLS
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.site import Site
from hoplens_streams.pipeline import STAGES
from hoplens_streams.worker.coverage import Coverage
from tests.streams.worker.chain import NOW_NS, Chain


def watch(chain, seconds, *sources):
    for _ in range(seconds // 2):
        chain.now_ns += 2 * SECOND
        for source in sources:
            source.publish(Report((), chain.now_ns))
        chain.step()


def unwatched(chain):
    """Each span's tap, and its seconds since the start. Pieces that follow each other are one."""
    table, spans = chain.rows.get(GAPS, GAPS.empty()), []
    assert set(table["cause"].to_pylist()) <= {"unwatched"}
    times = (
        [(ns - NOW_NS) // SECOND for ns in table[n].cast(pa.int64()).to_pylist()] for n in ("start", "end")
    )
    for tap, start, end in sorted(zip(table["tap"].to_pylist(), *times, strict=True)):
        joins = spans and spans[-1][::2] == (tap, start)
        spans.append((tap, spans.pop()[1] if joins else start, end))
    return spans


@pytest.fixture
def heard(monkeypatch):
    """What each partition of the last stage is given of gaps and controls, and each time that it advances."""
    last, events = STAGES[-1], []
    feed, advance = last.feed, last.advance

    def noting_feed(stage, batch):
        if batch.record in (GAPS, INCIDENT_CONTROLS):
            events.append((stage, batch.record))
        else:
            feed(stage, batch)

    monkeypatch.setattr(last, "broadcast", (GAPS, INCIDENT_CONTROLS))
    monkeypatch.setattr(last, "feed", noting_feed)
    monkeypatch.setattr(last, "advance", lambda stage, ns: events.append((stage, ns)) or advance(stage, ns))
    return events


@pytest.mark.parametrize("away_s", [4, 100])
@pytest.mark.parametrize("killed", [True, False])
@pytest.mark.parametrize("host", ["a", "b"])
def test_span_between_a_collectors_end_and_the_next_ones_start_is_a_gap(heard, killed, away_s, host):
    chain = Chain(Site(), partitions=1)
    first, other = chain.source("packets@1", "edge", host="a"), chain.source("packets@0", "cluster")
    watch(chain, 10, first, other)
    if not killed:
        first.play([])
    watch(chain, away_s, other)
    watch(chain, 32, chain.source("packets@2", "edge", host=host), other)
    assert unwatched(chain) == [("edge", 10, 12 + away_s)]
    assert GAPS in [what for _, what in heard]


def test_gap_is_told_while_it_lasts_and_survives_a_checkpoint():
    chain = Chain(Site(), partitions=1)
    watch(chain, 10, chain.source("packets@1", "edge", "cluster"))
    for partition, task in chain.tasks.items():
        chain.tasks[partition] = chain.new_task(partition)
        chain.tasks[partition].restore(task.save())
    watch(chain, 62)
    assert unwatched(chain) == [("cluster", 10, 70), ("edge", 10, 70)]


def test_one_of_many_nodes_is_missed_when_it_is_killed_or_returns_but_not_when_it_retires():
    chain = Chain(Site(), partitions=1)
    a, b, c, d = (chain.source(f"packets@{host}", "cluster", host=host) for host in "abcd")
    watch(chain, 4, a, b, c, d)
    b.play([])
    watch(chain, 6, a, c, d)
    c.play([])
    watch(chain, 40, a, d, new := chain.source("packets@e", "cluster", host="e"))
    assert unwatched(chain) == []
    watch(chain, 32, a, new, chain.source("packets@b2", "cluster", host="b"))
    assert unwatched(chain) == [("cluster", 4, 52), ("cluster", 50, 80)]


def test_overlapping_runs_hosts_and_recordings_leave_no_gap():
    chain = Chain(Site(), partitions=1)
    old, new = (chain.source(f"packets@{run}", "edge") for run in "12")
    others = chain.source("host"), chain.source("file", "cluster", recorded=True)
    watch(chain, 4, old, *others)
    watch(chain, 4, old, new)
    old.play([])
    watch(chain, 70, new)
    assert unwatched(chain) == []


def test_command_reaches_every_partition_at_once_and_later_timelines_too(heard):
    chain, count = Chain(Site(), partitions=2), itertools.count()

    def command():
        row = {"time": 5, "id": next(count), "action": "ack", "who": "me", "why": "seen"}
        batch = Batch(INCIDENT_CONTROLS, INCIDENT_CONTROLS.from_rows([row]))
        value = wire.encode(wire.Message(f"c{row['id']}", 0, END, batch, {topics.COMMAND_LABEL: "true"}))
        for _ in range(2):
            chain.append(INCIDENT_CONTROLS.topic, value)
        chain.step()

    command()
    watch(chain, 2, chain.source("packets@1", "edge"))
    command()
    stages = {stage for stage, _ in heard}
    assert len(stages) == 2
    for stage in stages:
        assert [what for who, what in heard if who is stage] == [INCIDENT_CONTROLS, chain.now_ns] * 2
    assert chain.rows[INCIDENT_CONTROLS]["id"].to_pylist() == [0, 1]
    assert [timeline.live for timeline in chain.timelines.open.values()] == [True]


@pytest.mark.parametrize("ahead_s", [0, 30, 90])
def test_a_killed_collector_leaves_a_gap_even_if_its_clock_had_run_ahead(ahead_s):
    coverage = Coverage()
    coverage.heard("packets@1", "a", ["edge"], (1000 + ahead_s) * SECOND, 1000 * SECOND)
    coverage.heard("packets@2", "a", ["edge"], 1009 * SECOND, 1010 * SECOND)
    coverage.left("packets@1", ended=False)
    assert list(coverage.gaps(1040 * SECOND)) == [("packets@1", "edge", 1000 * SECOND, 1009 * SECOND)]
