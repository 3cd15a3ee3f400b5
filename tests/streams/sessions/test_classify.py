import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hoplens_schemas.errors import InputError
from hoplens_schemas.site import load_site
from tests.support import needs
from tests.support.turns import requests, sessions


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def paced(thinks, duration_s=2.0, **columns):
    return requests(np.cumsum([0, *(np.asarray(thinks) + duration_s)]), duration_s, **columns)


def label(*tables, **settings):
    row = sessions(*tables, **settings)[-1]
    assert row["reasons"]
    assert (row["confidence"] >= 0.6) == (row["actor"] != "unknown")
    return row["actor"], row["workload"], row["shared"]


HUMAN = [70, 45, 200, 95, 130]
QUICK = [0.4, 2, 0.1, 7, 1]
GROWING = [4000, 5200, 9000, 9400, 15_000, 15_900]
MIXED = [700, 400, 950, 520, 480, 800]


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (paced(HUMAN, request_bytes=MIXED, kind="unary"), ("user", "U1")),
        (paced([15, 22, 12, 30, 18], request_bytes=MIXED, kind="unary"), ("user", "U1")),
        (paced(HUMAN, request_bytes=GROWING), ("user", "U2")),
        (paced([14, 25, 11, 19, 23], request_bytes=500 + 110 * np.arange(6), chunks=20), ("user", "U2")),
        (
            paced(HUMAN, request_bytes=MIXED, kind="unary", response_bytes=900_000, wait_ms=2e3),
            ("user", "U3"),
        ),
        (paced(QUICK, request_bytes=GROWING), ("agent", "A1")),
        (paced([3, 400, 6, 2, 9], request_bytes=np.array(GROWING) * 100), ("agent", "A1")),
        (
            paced(HUMAN, request_bytes=np.array(MIXED) * 500, kind="unary", response_bytes=900),
            ("agent", "A2"),
        ),
        (paced([300, 301, 299, 300, 302], request_bytes=1000), ("agent", "A4")),
        (paced([0.01] * 5, request_bytes=MIXED), ("agent", "unknown")),
        (paced(HUMAN, request_bytes=MIXED, kind="unknown"), ("user", "unknown")),
        (paced([60]), ("unknown", "unknown")),
        (paced([20, 60], request_bytes=[4000, 9000, 16_000]), ("unknown", "unknown")),
    ],
)
def test_pattern_gets_its_type(turns, expected):
    assert label(turns) == (*expected, False)


def test_reasons_give_the_measured_numbers():
    (row,) = sessions(paced([3] * 5, request_bytes=GROWING, duration_s=2.0, response_bytes=1)[:3])
    assert row["reasons"] == [
        "it pauses 3.4 s at the median after an answer",
        "2 of 2 turns came too soon for a person",
        "it grows by erratic amounts, as from tool output",
        "100% of its requests are larger than the one before",
    ]


@pytest.mark.parametrize(("workers", "lag_s"), [(2, 0.01), (8, 0.05), (64, 0.1)])
def test_pool_of_workers_is_a_batch_even_with_varied_streamed_requests(rng, workers, lag_s):
    durations = rng.lognormal(1, 0.5, (workers, 20))
    starts = np.cumsum(durations + rng.uniform(0, lag_s, durations.shape), axis=1) - durations
    turns = requests(starts.ravel(), durations.ravel(), rng.lognormal(7, 0.8, durations.size))
    assert label(turns) == ("agent", "A3", False)


def test_waves_of_requests_are_a_batch_even_on_a_period(rng):
    starts = np.arange(6)[:, None] * 9 + rng.uniform(0, 0.3, (6, 12))
    assert label(requests(starts.ravel(), rng.lognormal(1, 0.3, 72))) == ("agent", "A3", False)


def test_requests_fired_at_a_fixed_rate_are_a_batch(rng):
    turns = requests(np.arange(200) * 0.5, rng.lognormal(1.5, 0.2, 200), rng.lognormal(7, 0.8, 200))
    assert label(turns) == ("agent", "A3", False)


@pytest.mark.parametrize("people", [8, 40, 400])
def test_people_behind_one_address_are_a_shared_client(rng, people):
    durations = rng.lognormal(2, 0.5, (people, 8))
    starts = np.cumsum(durations + rng.lognormal(4.2, 0.8, durations.shape), axis=1)
    sizes = rng.lognormal(7, 1, (people, 1)) + np.cumsum(durations * 200, axis=1)
    assert label(requests(starts.ravel(), durations.ravel(), sizes.ravel())) == ("user", "U2", True)


def test_people_who_all_send_one_size_are_still_no_batch(rng):
    turns = requests(rng.uniform(0, 900, 1000), rng.lognormal(2, 0.5, 1000), rng.normal(2000, 100, 1000))
    assert label(turns) == ("user", "U2", True)


def test_crowd_with_very_long_contexts_is_shared_but_its_actor_is_unknown(rng):
    turns = requests(rng.uniform(0, 600, 300), rng.lognormal(2, 0.5, 300), rng.lognormal(13, 1, 300))
    assert label(turns) == ("unknown", "unknown", True)


@pytest.mark.parametrize("name", ["azure_2023_conv.csv", "azure_2023_code.csv"])
def test_real_users_of_a_whole_service_behind_one_address_are_shared(name):
    trace = pd.read_csv(needs.shared("public", "traces", name), parse_dates=["TIMESTAMP"])
    starts = (trace["TIMESTAMP"] - trace["TIMESTAMP"][0]).dt.total_seconds()
    turns = requests(starts, 0.2 + 0.02 * trace["GeneratedTokens"], 200 + 4 * trace["ContextTokens"])
    assert label(turns) == ("user", "U2", True)


def test_real_chats_behind_one_address_are_shared():
    chats = pd.read_csv(needs.shared("public", "traces", "sessions.csv")).query("source == 'chat'")
    turns = requests(chats["start_s"], 0.2 + 0.02 * chats["output_tokens"], 4 * chats["input_tokens"])
    assert label(turns) == ("user", "U2", True)


def test_schedule_is_remembered_across_sessions_and_survives_a_missed_run():
    hours = np.array([0, 1, 2, 3, 4, 5, 7, 8])
    rows = sessions(requests(hours * 3600 + [0, 2, 1, 0, 3, 1, 2, 0]))
    assert [row["workload"] for row in rows] == ["unknown"] * 3 + ["A4"] * 5
    assert rows[-1]["period_s"] == pytest.approx(3600, abs=2)


def test_job_that_sends_several_requests_on_each_run_is_scheduled(rng):
    starts = np.arange(6)[:, None] * 120 + np.cumsum(rng.uniform(2.1, 5, (6, 4)), axis=1)
    assert label(requests(starts.ravel())) == ("agent", "A4", False)


def test_people_are_rarely_taken_for_a_schedule(rng):
    tables = [
        paced(
            rng.lognormal(4.5, 0.8, 7),
            request_bytes=rng.lognormal(6.5, 0.5, 8),
            client=f"10.1.{n // 250}.{n % 250}",
        )
        for n in range(500)
    ]
    assert sum(row["actor"] != "user" for row in sessions(*tables)) <= 5


def test_nobody_chats_around_the_clock(rng):
    assert label(paced(rng.uniform(20, 90, 1500), request_bytes=rng.lognormal(7, 1, 1501)))[0] != "user"


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"user_agent": "Mozilla"}, ("user", "U2")),
        ({"user_agent": "claude-cli"}, ("agent", "A1")),
        ({"route": "/v1/embeddings"}, ("agent", "A1")),
        ({"user_agent": "Mozilla", "route": "/v1/images/generations"}, ("user", "U3")),
    ],
)
def test_tags_settle_a_pace_that_fits_both(tags, expected):
    assert label(paced([20, 60], request_bytes=[4000, 9000, 16_000], **tags))[:2] == expected


def test_site_can_tune_the_types():
    turns = paced(HUMAN, request_bytes=np.array(MIXED) * 40, kind="unary", response_bytes=900)
    assert label(turns)[1] == "U1"
    assert label(turns, large_request_bytes=20_000)[1] == "A2"
    assert label(turns, human_pause_s=3000)[0] == "agent"
    assert label(turns, min_requests=7)[0] == "unknown"


@pytest.mark.parametrize(
    ("condition", "matched"),
    [
        ({"clients": "10.1.0.0/24"}, True),
        ({"clients": ["10.2.0.1", "fd00::/8"]}, False),
        ({"services": "[fd00::5]:*"}, True),
        ({"routes": "/v1/emb*", "user_agents": "INDEXER"}, True),
        ({"routes": "/v1/emb*", "user_agents": "curl"}, False),
        ({"jobs": "search/*"}, True),
        ({"jobs": "train/*"}, False),
        ({"when": {"mean_request_bytes": {"min": 800, "max": 800}}}, True),
        ({"when": {"mean_request_bytes": {"max": 799}}}, False),
        ({"when": {"think_mean_s": {"max": 1e9}}}, False),
    ],
)
def test_rule_gives_a_type_of_the_site_from_the_first_request(condition, matched):
    tags = {"route": "/v1/embeddings", "user_agent": "indexer", "jobs": pa.array([["7", "search/rag-0"]])}
    turns = requests([0], service="[fd00::5]:8000", **tags)
    rules = [{"workload": "RAG", **condition}, {"workload": "U2", "shared": True, "services": "*"}]
    expected = ("agent", "RAG", False) if matched else ("user", "U2", True)
    assert label(turns, types={"RAG": {"actor": "agent"}}, rules=rules) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[[workloads.rules]]\nworkload = "A9"\nclients = "10.0.0.1"',
            r"workloads: rules\[0\].workload: 'A9' is no",
        ),
        ('[[workloads.rules]]\nworkload = "A1"', r"workloads.rules\[0\]: expected a condition"),
        (
            '[[workloads.rules]]\nworkload = "A1"\nclient = "10.0.0.1"',
            r"rules\[0\].client: .*did you mean clients",
        ),
        (
            '[[workloads.rules]]\nworkload = "A1"\nclients = "ci-box"',
            r"rules\[0\].clients\[0\]: expected an IP",
        ),
        (
            '[[workloads.rules]]\nworkload = "A1"\nwhen.reqests.min = 1',
            r"rules\[0\].when: .*did you mean requests",
        ),
        (
            '[[workloads.rules]]\nworkload = "A1"\nwhen.requests = {min = 2, max = 1}',
            r"when.requests: min \(2\)",
        ),
        ('[workloads.types.U1]\nactor = "user"', "workloads.types: 'U1' is built in"),
        ('[workloads.types.RAG]\nactor = "robot"', "workloads.types.RAG.actor: expected 'user' or 'agent'"),
        ('[workloads]\ntime_zone = "Mars/Olympus"', "workloads.time_zone: expected a time zone"),
        (
            '[services.a]\nendpoints = ":80"\nobjectives.target = 95',
            "services.a.objectives.target: expected less",
        ),
    ],
)
def test_wrong_setting_names_its_key(tmp_path, text, message):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_site(tmp_path / "site.toml")
