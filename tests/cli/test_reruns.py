"""A rerun of `analyze` leaves one result, and loses nothing of other captures."""

import shutil

import pytest

from hoplens import demo
from hoplens.analysis.run import Run
from hoplens.analysis.warnings import warnings_of
from hoplens.simulator import Scenario, simulate
from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.site import Site, load_site
from hoplens_sql.analyses import Analyses
from hoplens_sql.store import Store
from tests.support.captures import moved, saved
from tests.support.packets import Connection, chat, in_order

SITE = load_site(demo.SITE_FILE)
SWAPPED = demo.TAPS | {"edge": demo.TAPS["cluster"], "cluster": demo.TAPS["edge"]}
NOT_RESULTS = ("analyzed_files", "schema_history", "checkpoints")


def analyze(store, site, taps, telemetry=()):
    return warnings_of(Run(site, taps, telemetry).into(store), store)


def contents(store):
    """Every view's rows, as a count and a checksum."""
    views = store.rows("SELECT name FROM system.tables WHERE database = 'hoplens' AND engine = 'View'")
    names = [
        row["name"]
        for row in views
        if f"{row['name']}_data" in tables(store) and row["name"] not in NOT_RESULTS
    ]
    parts = (
        f"SELECT '{name}' AS view, count() AS n, sum(cityHash64(toString(tuple(*)))) AS sum FROM {name}"
        for name in names
    )
    return {row["view"]: (row["n"], row["sum"]) for row in store.rows(" UNION ALL ".join(parts)) if row["n"]}


def tables(store):
    if not hasattr(store, "tables"):
        store.tables = {
            row["name"] for row in store.rows("SELECT name FROM system.tables WHERE database = 'hoplens'")
        }
    return store.tables


def chats(first, count, client="10.0.1.9"):
    return in_order(
        *(
            chat(
                Connection(client, ports=(40000 + n, 8000), isn=(n * 9973, n * 7919)).open(n * 1000 - 30),
                n * 1000,
            ).close(n * 1000 + 500)
            for n in range(first, first + count)
        )
    )


def counts(store):
    return store.rows(
        "SELECT (SELECT count() FROM requests) AS requests, "
        "(SELECT sum(requests) FROM request_minutes) AS minutes, "
        "(SELECT sum(requests) FROM request_hours) AS hours, (SELECT sum(frames) FROM captures) AS frames"
    )[0]


def test_rerun_with_the_taps_the_right_way_round_leaves_only_the_right_rows(tmp_path):
    with Store(tmp_path / "clean") as store:
        assert analyze(store, SITE, demo.TAPS) == []
        expected = contents(store)
    assert {"requests", "incidents", "request_minutes", "packet_slices"} <= expected.keys()
    with Store(tmp_path / "db") as store:
        analyze(store, Site(), SWAPPED)
        assert contents(store) != expected
        (said,) = analyze(
            store, SITE, demo.TAPS | {"edge": shutil.copy(demo.TAPS["edge"], f"{tmp_path}/renamed")}
        )
        assert contents(store) == expected
        assert said.startswith("Replaced the earlier analysis of ")
        assert "edge.pcap.zst" in said
        assert store.rows("SELECT count() AS n FROM analyzed_files") == [{"n": 3}]


def test_other_captures_of_the_same_time_and_tap_keep_their_rows(store, tmp_path):
    ours, theirs = chats(0, 10), moved(chats(0, 7, "10.0.7.7"), MILLISECOND)
    analyze(store, Site(), {"edge": saved(tmp_path / "ours", ours)})
    assert analyze(store, Site(), {"edge": saved(tmp_path / "theirs", theirs)}) == []
    (said, *_) = analyze(store, load_site(servers=["10.9.9.9"]), {"cluster": str(tmp_path / "ours")})
    assert "10 requests" in said
    assert counts(store) == {"requests": 7, "minutes": 7, "hours": 7, "frames": len(ours) + len(theirs)}


def test_rotated_files_that_have_moved_on_keep_the_older_files_rows(store, tmp_path):
    files = [saved(tmp_path / f"cap{n}", chats(10 * n, 10)) for n in range(4)]
    analyze(store, Site(), {"edge": tuple(files[:3])})
    analyze(store, Site(), {"edge": tuple(files[1:])})
    assert counts(store) == {"requests": 40, "minutes": 40, "hours": 40, "frames": pytest.approx(960, abs=5)}
    analyze(store, load_site(servers=["10.9.9.9"]), {"edge": files[2]})
    assert [counts(store)[name] for name in ("requests", "minutes", "hours")] == [30, 30, 30]


def test_rows_of_an_earlier_release_are_replaced_too(store, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(Analyses, "insert", lambda _, batch, analysis: store.insert(batch))
        analyze(store, SITE, SWAPPED)
        store.client.command("TRUNCATE TABLE analyzed_files_data")
    (said,) = analyze(store, SITE, demo.TAPS)
    assert said.startswith("Replaced the earlier analysis of these captures: 32 requests")
    assert counts(store) == {"requests": 32, "minutes": 32, "hours": 32, "frames": 27_264}
    assert [row["hop"] for row in store.rows("SELECT hop FROM incidents")] == ["storage"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("cluster"), Scenario(duration_s=40, sessions_per_minute=30))


def test_rerun_without_telemetry_joins_what_is_stored(store, cluster):
    site, taps = load_site(cluster.config), {tap: str(path) for tap, path in cluster.taps.items()}
    analyze(store, site, taps, [str(cluster.telemetry)])
    expected = contents(store)
    assert store.rows("SELECT count(gpu_utilization) > 0 AS joined FROM requests") == [{"joined": 1}]
    for telemetry in ((), (), [str(cluster.telemetry)]):
        said = analyze(store, site, taps, telemetry)
        assert contents(store) == expected
        assert any("is joined again" in sentence for sentence in said) == (not telemetry)


def test_passing_max_clients_is_said(store, tmp_path, monkeypatch):
    monkeypatch.setattr("hoplens_streams.sessions.stage.ROUND", 16)
    frames = in_order(*(chats(n, 1, f"10.0.1.{n + 1}") for n in range(30)))
    site = Site(workloads={"max_clients": 10})
    said = analyze(store, site, {"edge": saved(tmp_path / "many", frames)})
    assert any("raise workloads.max_clients" in sentence for sentence in said)
