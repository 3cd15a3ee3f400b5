"""How the collectors' watermarks are combined."""

import pyarrow as pa
import pytest

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.incidents import INCIDENTS
from hoplens_schemas.records.late import LATE_RECORDS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from tests.streams.worker.chain import NOW_NS, Chain
from tests.support.traffic import START_NS, apart, exchanges, reports, straight_run

DECLARED = Site.model_validate({"taps": {"edge": {}, "cluster": {}}})


def recording(**options):
    return {tap: reports(tap, 200, steps=4, **options) for tap in ("edge", "cluster")}


def requests(chain):
    return chain.rows.get(REQUESTS, REQUESTS.empty())


def matched(chain):
    return len(requests(chain)) - requests(chain)["switch_ms"].null_count


def second(tap, now_ns, seed):
    """What a live tap reports at `now_ns`: five requests that ended in the last second."""
    table = exchanges(tap, 5, seed=seed, start_ns=now_ns - 3 * SECOND, seconds=1)
    table = table.set_column(0, EXCHANGES.arrow.field("time"), pa.array([now_ns - 1] * 5, table["time"].type))
    return Report([Batch(EXCHANGES, table)], now_ns)


def capture(chain, taps, seconds, others=()):
    """Run live taps, and others that have only a watermark, each with its clock's error in seconds."""
    for _ in range(seconds):
        chain.now_ns += SECOND
        for tap, source in taps.items():
            source.publish(second(tap, chain.now_ns, seed=(chain.now_ns - NOW_NS) // SECOND))
        for source, error_s in others:
            source.publish(Report((), chain.now_ns + error_s * SECOND))
        chain.step()
    chain.run()


def live_taps(chain, run=""):
    return {tap: chain.source(tap + run, tap) for tap in ("edge", "cluster")}


@pytest.mark.parametrize("site", [Site(), DECLARED])
@pytest.mark.parametrize("order", [("edge", "cluster"), ("cluster", "edge")])
def test_tap_that_starts_after_the_other_has_ended_is_matched(site, order):
    chain, taps = Chain(site), recording()
    chain.replay("a", order[0], taps[order[0]])
    chain.run(25)
    chain.replay("a", order[1], taps[order[1]])
    chain.run()
    assert chain.rows == apart(Site(), taps)
    assert matched(chain) == 200


def test_storage_tap_is_waited_for_unless_one_collector_brought_the_others():
    site, taps = Site.model_validate({"storage_servers": "10.9.9.9"}), recording()
    separate, together = Chain(site), Chain(site)
    for tap, sent in taps.items():
        separate.replay("a", tap, sent)
    both = [Report(report.batches, 0) for sent in taps.values() for report in sent]
    together.source("a", "edge", "cluster", recorded=True).play(both)
    for chain, count in ((separate, 0), (together, 200)):
        chain.run(20)
        assert matched(chain) == count


def test_tap_that_the_collector_declares_is_waited_for():
    chain, taps = Chain(Site()), recording()
    for tap, sent in taps.items():
        chain.replay("a", tap, sent, expects=("edge", "cluster", "storage"))
    chain.run(20)
    assert not len(requests(chain))
    chain.replay("a", "storage", [Report((), START_NS)])
    chain.run()
    assert matched(chain) == 200


@pytest.mark.parametrize("site", [Site(), DECLARED])
def test_tap_that_never_comes_does_not_hold_results_for_ever(site):
    chain, edge = Chain(site), recording()["edge"]
    chain.replay("a", "edge", edge)
    chain.run(31)
    assert chain.rows == straight_run(site, edge)
    assert not chain.timelines.open


@pytest.mark.parametrize(
    ("seconds", "later_s", "timelines"), [(40, 48, 2), (40, -48, 2), (40, 30, 1), (4, 9, 1), (4, -9, 1)]
)
def test_recording_next_to_another_joins_it_only_if_skew_can_explain_that(seconds, later_s, timelines):
    chain = Chain(Site.model_validate({"storage_servers": "10.9.9.9"}))
    for name, tap, start_s in (("a", "edge", 0), ("b", "cluster", later_s)):
        chain.replay(
            name, tap, reports(tap, 200, steps=4, start_ns=START_NS + start_s * SECOND, seconds=seconds)
        )
        chain.run(2)
    assert len(chain.timelines.open) == timelines


def test_slow_tap_is_waited_for_as_long_as_it_moves():
    chain, taps = Chain(Site()), recording()
    chain.replay("a", "edge", taps["edge"])
    cluster = chain.source("cluster", "cluster", recorded=True)
    for report in [*taps["cluster"], Report((), END)]:
        cluster.publish(report)
        chain.run(25)
    assert chain.rows == apart(Site(), taps)


@pytest.mark.parametrize("backlog", [False, True])
@pytest.mark.parametrize("older_s", [100, 1000, 10**7])
def test_older_recording_after_the_first(backlog, older_s):
    chain = Chain(Site())
    both = recording(), recording(seed=1, start_ns=START_NS - older_s * SECOND)
    for name, taps in enumerate(both):
        for tap, sent in taps.items():
            chain.replay(name, tap, sent)
            if not backlog:
                chain.run(2)
    chain.run()
    assert chain.rows == apart(Site(), *both)


@pytest.mark.parametrize("later_s", [230, -230])
def test_recording_does_not_complete_one_that_it_does_not_overlap(later_s):
    chain = Chain(Site())
    lone, later = recording()["edge"], recording(seed=1, start_ns=START_NS + later_s * SECOND)
    chain.replay("a", "edge", lone)
    for tap in ("cluster", "edge"):
        chain.replay("b", tap, later[tap])
    chain.run(31)
    assert chain.rows == apart(Site(), {"edge": lone}, later)


@pytest.mark.parametrize("order", [("edge", "cluster"), ("cluster", "edge")])
def test_taps_whose_captures_began_far_apart_are_matched(order):
    chain = Chain(Site())
    taps = {tap: reports(tap, 200, steps=40, seconds=2000) for tap in order}
    del taps["edge"][:20]
    for tap, sent in taps.items():
        chain.replay("a", tap, sent)
        chain.run(2)
    assert matched(chain) == 100


def test_old_recording_beside_live_sources_disturbs_neither():
    chain, taps = Chain(Site()), recording(seed=150)
    live, host = live_taps(chain), [(chain.source("host"), 0)]
    capture(chain, live, 5, host)
    for tap, sent in taps.items():
        chain.replay("a", tap, sent)
        capture(chain, live, 2, host)
    assert matched(chain) == len(requests(chain)) == 200 + 9 * 5
    assert LATE_RECORDS not in chain.rows


@pytest.mark.parametrize("error_s", [10**9, 86_400, 100, -86_400, -(10**9)])
def test_wild_clock_neither_closes_nor_holds_the_windows_of_others(error_s):
    chain = Chain(Site())
    wild = [(chain.source("wild"), error_s)]
    capture(chain, {}, 35, wild)
    # A clock within the tolerance may lead by max_skew_s, until another source is there to wait for.
    others = [*wild, (chain.source("sane"), 0)]
    capture(chain, {}, 11, others)
    capture(chain, live_taps(chain), 5, others)
    assert matched(chain) == 25
    assert LATE_RECORDS not in chain.rows


def test_source_rejoins_the_live_ones_when_its_clock_is_mended():
    chain = Chain(Site())
    host = chain.source("host")
    capture(chain, {}, 3, [(host, -86_400)])
    capture(chain, {}, 65, [(host, 0)])
    assert [(t.live, list(t.members)) for t in chain.timelines.open.values()] == [(True, ["host"])]


def test_silent_source_holds_results_only_for_idle_s():
    chain = Chain(Site())
    live = live_taps(chain)
    capture(chain, live, 2, [(chain.source("dies"), 0)])
    capture(chain, live, 28)
    assert matched(chain) == 10
    capture(chain, live, 2)
    assert matched(chain) == 160


def test_last_requests_come_out_when_every_source_is_silent():
    chain = Chain(DECLARED)
    capture(chain, {"edge": chain.source("edge", "edge")}, 3)
    chain.run(45)
    assert len(requests(chain)) == 15
    assert chain.timelines.open
    assert chain.rows[INCIDENTS]["summary"].to_pylist() == [
        "Monitoring fault: tap edge was not watched for 30 s."
    ]


def test_lone_live_tap_waits_for_no_copy_until_another_tap_appears():
    chain = Chain(Site())
    live = live_taps(chain)
    # A request waits 3 s for a gateway's other leg, where a copy would be given 10.
    capture(chain, {"edge": live["edge"]}, 3)
    capture(chain, {}, 3, [(live["edge"], 0)])
    assert len(requests(chain)) == 15
    capture(chain, live, 3)
    assert (len(requests(chain)), matched(chain)) == (30, 15)


def test_restarted_collector_keeps_its_timeline_and_a_stopped_one_closes_it():
    chain = Chain(Site())
    names = set()
    for run in "ab":
        live = live_taps(chain, run)
        capture(chain, live, 3)
        names |= chain.timelines.open.keys()
        for source in live.values():
            source.play([])
        chain.run(5)
    assert len(names) == 1
    chain.run(30)
    assert matched(chain) == 30
    assert LATE_RECORDS not in chain.rows
    assert not chain.timelines.open


def test_spools_that_drain_one_after_the_other_are_matched():
    chain = Chain(Site())
    live = live_taps(chain)
    capture(chain, live, 2)
    away_since = chain.now_ns
    chain.now_ns += 3600 * SECOND
    for tap, source in live.items():
        for step in range(1, 4):
            made_ns = away_since + step * 1000 * SECOND
            source.age_ms = (chain.now_ns - made_ns) // 10**6
            source.publish(second(tap, made_ns, seed=100 + step))
        chain.run(5)
    assert matched(chain) == len(requests(chain)) == 25
    assert LATE_RECORDS not in chain.rows


def test_rows_held_for_a_missing_tap_are_bounded():
    chain = Chain(Site.model_validate({"worker": {"max_held_rows": 60}}))
    edge = chain.source("edge", "edge", recorded=True)
    for report in recording()["edge"]:
        edge.publish(report)
        chain.run()
    assert 100 < len(requests(chain)) < 200
