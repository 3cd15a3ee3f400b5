"""Advice from rows with a known answer, through the sessions stage and the store."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hoplens.advice import Advice, Scope, advise, compare, render
from hoplens.advice.comparison import compare_requests
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.bursts import MICROBURSTS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from hoplens_streams.columns import with_columns
from hoplens_streams.sessions.stage import SessionStage
from tests.support.turns import EPOCH, address, requests

PROMISES = {
    "endpoints": [f"10.0.2.{n}" for n in (1, 2, 3)],
    "objectives": {"ttft_ms": 500, "error_ratio": 0.01},
}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("db")) as store:
        yield store


@pytest.fixture
def rng():
    return np.random.default_rng(11)


@pytest.fixture
def ask(database, request):
    """Store rows under a service of this test's own, and give its advice on one topic."""

    def run(topic, *tables, promises=None, nodes=(), **options):
        service = f"{request.node.name}-{len(run.services)}"
        run.services.append(service)
        fill(database, service, *tables)
        site = Site.model_validate(
            {"services": {service: promises} if promises else {}, "nodes": dict(nodes)}
        )
        return [
            piece
            for piece in advise(database, site, Scope(service=service), **options)
            if piece.topic == topic
        ]

    run.services = []
    return run


def fill(store, service, *tables):
    table = pa.concat_tables(tables)
    ids = np.random.default_rng(list(service.encode())).integers(0, 2**63, len(table))
    batch = Batch(REQUESTS, with_columns(table, service=[service] * len(table), id=ids))
    stage = SessionStage(Site())
    stage.feed(batch)
    for rows in (batch, *stage.advance(END)):
        if rows.record.stored:
            store.insert(rows)


def chats(rng, count, ttft=lambda pause, context: 100 + 0 * pause, storage=None, turns=8):
    """People who pause 45 to 245 s, evenly spread, so that 90% are back within 225 s."""
    pauses = rng.uniform(45, 245, (count, turns))
    starts = rng.uniform(0, 600, (count, 1)) + np.cumsum(pauses + 2, axis=1)
    sizes = np.linspace(5e3, 4e4, count)[:, None] + 500 * np.arange(turns)
    pauses[:, 0] = 0
    waits = ttft(pauses, sizes - 500).ravel() + rng.exponential(20, pauses.size)
    columns = {"storage_ms": storage(pauses, sizes - 500).ravel()} if storage else {}
    clients = np.repeat([address(n) for n in range(count)], turns)
    return requests(starts.ravel(), 2, sizes.ravel(), clients, ttft_ms=waits, wait_ms=waits, **columns)


def strangers(starts, **columns):
    return requests(starts, client=np.array([address(1000 + n) for n in range(len(starts))]), **columns)


def reload_ms(pause, context):
    return (pause > 100) * context / 100


@pytest.mark.parametrize("storage", [None, reload_ms])
def test_kv_advice_finds_the_present_retention_and_the_cost_of_a_miss(ask, rng, storage):
    (piece,) = ask("kv_cache", chats(rng, 80, lambda *turn: 100 + reload_ms(*turn), storage))
    assert piece.numbers["retention_s"] == pytest.approx(225, abs=8)
    assert piece.numbers["current_retention_s"] == pytest.approx(100, abs=2)
    assert piece.numbers["miss_cost_ms"] == pytest.approx(240, rel=0.1)
    assert piece.numbers["saving_ms"] == pytest.approx(240 * 125 / 200, rel=0.12)
    assert ("from storage" in piece.evidence[1]) == bool(storage)


def test_kv_advice_follows_the_share_to_catch_and_invents_no_cost(ask, rng):
    (piece,) = ask(
        "kv_cache", chats(rng, 80, storage=lambda pause, _: rng.uniform(5, 50, pause.shape)), catch=0.5
    )
    assert piece.numbers["retention_s"] == pytest.approx(145, abs=12)
    assert "saving_ms" not in piece.numbers
    assert "not known" in piece.evidence[-1]


def test_thin_data_gives_no_advice(database, rng):
    fill(database, "thin", chats(rng, 3))
    assert (
        advise(database, Site.model_validate({"services": {"thin": PROMISES}}), Scope(service="thin")) == []
    )
    assert advise(database, Site(), Scope(end=datetime(2001, 1, 1, tzinfo=UTC))) == []


def test_objectives_are_judged_with_their_uncertainty(ask):
    count = np.arange(600)
    table = strangers(
        count,
        ttft_ms=np.where(count < 30, 900.0, 100.0),
        inter_chunk_max_ms=20.0,
        failed=count % 40 < 2,
    )
    promises = PROMISES | {"objectives": PROMISES["objectives"] | {"chunk_gap_ms": 100}}
    pieces = ask("objectives", table, promises=promises)
    assert [tuple(piece.numbers.values())[:3] for piece in pieces] == [
        ("ttft_ms", "too close to call", 28 / 570),
        ("chunk_gap_ms", "met", 0),
        ("error_ratio", "missed", 0.05),
    ]


def test_an_objective_is_never_met_on_unknown_outcomes_or_fast_errors(ask):
    count = np.arange(600)
    unseen = strangers(count, ttft_ms=100.0, failed=[None if n % 20 == 0 else False for n in count])
    pieces = ask("objectives", unseen, promises=PROMISES)
    assert [piece.numbers["verdict"] for piece in pieces] == ["met", "unknown"]
    assert "cannot tell" in pieces[1].text
    errors = count >= 40
    outage = strangers(count, ttft_ms=np.where(errors, 3.0, 900.0), failed=errors)
    assert ask("objectives", outage, promises=PROMISES)[0].numbers["missed_share"] == 1


def test_replicas_of_other_models_and_of_a_rollout_are_not_uneven(ask):
    count = np.arange(900)
    small = count % 9 == 0
    names = {"replica": np.where(small, "b", "a"), "model": np.where(small, "birch", "atlas")}
    assert ask("replicas", strangers(count, **names)) == []
    assert ask("replicas", strangers(count, replica=np.where(count < 800, "old", "new"))) == []
    (piece,) = ask("replicas", strangers(count, **names | {"model": "atlas"}))
    assert (piece.numbers["busiest"], piece.numbers["idlest"]) == ("a", "b")


def test_priority_puts_people_first_and_shows_what_batches_cost_them(ask, rng):
    people = chats(rng, 60)
    starts = (people["start"].cast(pa.int64()).to_numpy() - EPOCH) / SECOND
    slowed = with_columns(people, ttft_ms=people["ttft_ms"].to_numpy() + 400 * (starts % 100 < 20))
    batch = requests(np.repeat(np.arange(0, 2500, 100), 4), 21, client="10.9.0.1", kind="unary", wait_ms=2e4)
    loop = requests(np.cumsum(rng.uniform(2.1, 4, 40)), 2, 5000 + 900 * np.arange(40), client="10.9.0.2")
    (piece,) = ask("priority", slowed, batch, loop)
    assert piece.numbers["classes"] == {"interactive": ["U2"], "standard": ["A1"], "batch": ["A3"]}
    assert "priorities can win back" in piece.evidence[-1]
    assert ask("priority", people) == []


@pytest.mark.parametrize(
    ("weights", "expected"),
    [((6, 2, 1), [("a", "c")]), ((5, 4, 0), [("a", "c")]), ((1, 1, 1), []), ((4, 3, 3), [])],
)
def test_uneven_replicas_are_named_and_an_idle_one_too(ask, rng, weights, expected):
    table = strangers(np.arange(900), node=rng.choice(list("abc"), 900, p=np.divide(weights, sum(weights))))
    nodes = {name: {"addresses": f"10.0.2.{n}"} for n, name in enumerate("abc", 1)}
    pieces = ask("replicas", table, promises=PROMISES, nodes=nodes)
    assert [(piece.numbers["busiest"], piece.numbers["idlest"]) for piece in pieces] == expected


def test_one_busy_spell_is_not_an_uneven_replica(ask):
    steady = strangers(np.arange(400), node=np.tile(["a", "b"], 200))
    assert ask("replicas", steady, requests(np.linspace(0, 30, 600), node="a")) == []


def test_buffer_and_ecn_thresholds_follow_the_bursts(database):
    def burst(n, port, tap, peak):
        sizes = {
            "packets": 9,
            "bytes": peak,
            "peak_queue_bytes": peak,
            "senders": 7,
            "retransmits": int(peak > 6e5),
        }
        rates = {"rate_bps": 1e10, "peak_rate_bps": 4e10, "duration_us": 500.0, "incast": True, "requests": 0}
        return {"start": EPOCH + n, "time": EPOCH + n, "port": port, "tap": tap, **sizes, **rates}

    rows = [burst(n, "leaf1", "edge", 100_000 * n) for n in range(1, 9)]
    rows += [
        burst(n, port, "cluster", 40_000)
        for port, count in (("leaf1", 20), ("rare", 4))
        for n in range(count)
    ]
    database.insert(Batch(MICROBURSTS, MICROBURSTS.from_rows(rows)))
    (piece,) = (piece for piece in advise(database, Site(), Scope(end=at(1))) if piece.topic == "buffers")
    assert piece.subject == "leaf1"
    assert piece.numbers == {"buffer_bytes": 1_000_000, "ecn_min_bytes": 125_000, "ecn_max_bytes": 500_000}
    assert piece.evidence[-1] == "2 came with retransmissions, the smallest at 700 kB"


def at(seconds):
    return datetime.fromtimestamp(EPOCH // SECOND + seconds, UTC)


def test_comparison_finds_a_change_and_warns_of_a_different_load(database, rng):
    before = strangers(
        np.arange(600), ttft_ms=rng.normal(300, 30, 600), inter_chunk_mean_ms=rng.normal(20, 1, 600)
    )
    after = strangers(1000 + np.arange(300) * 2, ttft_ms=rng.normal(200, 30, 300), inter_chunk_mean_ms=25.0)
    fill(database, "changed", before, after)
    (piece,) = compare(database, Scope(at(0), at(1000), "changed"), Scope(at(1000), at(2000), "changed"))
    mean = piece.numbers["changes"][0]
    assert -110 < mean["low"] < -100 < mean["high"] < -90
    assert piece.text == "Better: TTFT mean, TTFT p50, TTFT p95. Worse: gap between chunks p50."
    assert "caution: the load also went from 1.00 to 0.50" in piece.evidence[-1]


@pytest.mark.parametrize("alike", ["session", "moment"])
def test_intervals_hold_their_level_when_requests_are_correlated(rng, alike):
    def frame():
        groups = {"session": rng.integers(0, 25, 300), "moment": np.arange(300) // 12}
        ttft = 300 + rng.normal(0, 50, 25)[groups[alike]] + rng.normal(0, 10, 300)
        unknown = dict.fromkeys(("wait_ms", "storage_ms", "inter_chunk_mean_ms", "failed"), np.nan)
        same = {"kind": "stream", "workload": "unknown", "size": 1.0, **unknown}
        return pd.DataFrame(
            {"start_s": np.arange(300.0), "session": groups["session"], "ttft_ms": ttft, **same}
        )

    verdicts = [
        next(compare_requests("a", frame(), frame())).numbers["changes"][0]["verdict"] for _ in range(60)
    ]
    assert verdicts.count("unclear") >= 53


def test_names_from_the_wire_cannot_steer_the_terminal():
    assert (
        render([Advice("priority", "a\x1b[2J\nb", "Text.", ["µs"], {})])
        == "[priority] a\\x1b[2J\\nb\n  Text.\n    - µs"
    )
