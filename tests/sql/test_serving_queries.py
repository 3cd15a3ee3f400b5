"""Who is served, by the named queries and the rollups."""

import pytest

from hoplens_schemas.clock import SECOND
from hoplens_sql import terms
from hoplens_sql.answers import ask, rows_of
from hoplens_sql.migrate import sql_files
from hoplens_sql.store import Store
from tests.support import story
from tests.support.story import ERROR, T0, put, request

UNKNOWN = {"outcome": "unknown", "failed": None}


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("story")) as store:
        story.tell(store)
        yield store


def answer(store, name, *columns, since=0, until=600, **values):
    rows = rows_of(store, name, T0 + since * SECOND, T0 + until * SECOND, **values)
    return [tuple(row[column] for column in columns) for row in rows]


def test_each_model_has_its_verdict_for_the_range_that_is_asked(told):
    def verdicts(**span):
        return dict(answer(told, "model_health", "model", "verdict", **span))

    assert verdicts() == {"atlas": "degraded", "borei": "some fail"}
    assert verdicts(since=150, until=280) == {"atlas": "served", "borei": "served"}
    assert verdicts(since=90, until=200) == {"atlas": "cannot tell", "borei": "cannot tell"}
    assert answer(told, "model_health", "failed", "answered", "wait_p50_ms", model="borei") == [
        (17, 583, 110)
    ]


@pytest.mark.parametrize(
    ("day", "last", "models", "verdicts"),
    [
        (1, ERROR, "m", [("m", "not served")]),
        (2, UNKNOWN, "m", [("m", "cannot tell")]),
        (3, ERROR, "mn", [(None, "not served"), ("m", "cannot tell"), ("n", "cannot tell")]),
        (4, {"outcome": "client_error"}, "m", [("m", "served")]),
    ],
)
def test_requests_that_show_no_model_are_not_left_out_of_its_verdict(told, day, last, models, verdicts):
    start = day * 86_400
    good = [request(start + n, n, model=models[n % len(models)]) for n in range(80)]
    put(told, "requests", good + [request(start + n, n, **last) for n in range(80, 100)])
    assert answer(told, "model_health", "model", "verdict", since=start, until=start + 100) == verdicts


def test_model_on_many_endpoints_is_one_model(told):
    start = 5 * 86_400
    put(
        told,
        "requests",
        [request(start + n, n, model="m", service=f"10.0.0.{n % 50}:80") for n in range(100)],
    )
    found = answer(told, "model_health", "model", "service", "requests", since=start, until=start + 100)
    assert found == [("m", None, 100)]


def test_replicas_are_ranked_by_failed_attempts_then_against_their_peers(told):
    found = answer(told, "replica_health", "replica", "failed", "times_peers", since=300, top=2)
    assert found == [("b-0", 33, 1), ("a-0", 0, 5.29)]


def test_failures_tenants_objectives_and_changes(told):
    assert answer(told, "failed_requests", "result", "replica", "requests") == [("server_error", "b-0", 17)]
    assert answer(told, "tenant_usage", "tenant", "requests", "failures", model="borei") == [
        ("acme", 450, 9),
        ("zeta", 150, 8),
    ]
    assert answer(told, "objectives", "model", "tenant", "verdict", "budget_left") == [
        ("atlas", None, "missed", 0.25),
        (None, "zeta", "cannot tell", 1),
    ]
    assert answer(told, "recent_changes", "change") == [("silence",), ("silence",), ("rollout",)]
    assert answer(told, "hop_breakdown", "requests", replica="b-0", tenant="zeta")[0] == (42,)


def test_later_silence_replaces_the_one_before(told):
    spans = told.rows("SELECT covers, dateDiff('s', start, end) AS s FROM incident_silences ORDER BY start")
    assert spans == [{"covers": "replica b-0", "s": 30}] * 2


@pytest.mark.parametrize("view", ["minutes", "hours", "minute_sketches", "hour_sketches"])
def test_rollups_have_replica_model_and_tenant(told, view):
    assert told.rows(
        f"SELECT replica, model, tenant, sum(errors) AS n FROM request_{view} "
        "WHERE errors > 0 AND replica IS NOT NULL GROUP BY ALL ORDER BY tenant"
    ) == [
        {"replica": "b-0", "model": "borei", "tenant": name, "n": n} for name, n in (("acme", 9), ("zeta", 8))
    ]


def test_error_is_no_quick_answer_in_the_rollups(told):
    assert told.rows(
        "SELECT sum(answered) AS n, max(wait_max_ms) AS ms, "
        "isNaN(quantileBFloat16Merge(wait_sketch)) AS empty "
        "FROM request_minute_sketches WHERE kind = 'unary'"
    ) == [{"n": 0, "ms": None, "empty": 1}]
    assert terms.ANSWERED in sql_files("views")["05_answered_requests"][0]


@pytest.mark.parametrize("values", [{}, {"since": "15m"}])
def test_clock_that_runs_ahead_hides_no_other_nodes_xid(told, values):
    ahead_s = 400 * 86_400
    put(told, "gpu_samples", [(ahead_s + second, {"node": "ahead"}) for second in range(60)])
    put(told, "gpu_events", [(30, {"node": "right", "xid": 79}), (ahead_s, {"node": "ahead", "xid": 48})])
    found = ask(told, "gpu_faults", values).rows
    assert [(row["node"], row["xids"]) for row in found] == [("ahead", [48]), ("right", [79])]
    exact = ask(told, "gpu_faults", values | {"until": "2028-01-01"})
    assert (exact.until - exact.since).total_seconds() == (900 if values else 3600)
