import re

import pytest

from hoplens.explain import explain
from hoplens.explain.incident import INCIDENTS, peers_question
from hoplens.explain.peers import beside_peers
from hoplens_schemas.errors import InputError
from hoplens_sql.store import Store
from tests.support import story


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("story")) as store:
        story.tell(store)
        yield store


def lines(store, wanted):
    return [" ".join(line.split()) for line in explain(store, str(wanted), "my db").splitlines()]


@pytest.mark.parametrize(
    "wanted",
    [
        story.FAILED,
        f'"{story.FAILED}"',
        f" req-{story.FAILED} ",
        f"{story.FAILED:032X}",
        f"00-{story.FAILED:032x}-00f067aa0ba902b7-01",
    ],
)
def test_failed_request_is_found_by_any_id_and_does_not_read_as_a_fast_one(told, wanted):
    text = lines(told, wanted)
    assert text[0] == "It failed: the server answered with an error (status 502). It ended after 2.0 ms."
    assert "1. b-0 refused +0 ms none unknown 0 ms" in text
    assert not any("waited" in line or line.startswith("wait ") for line in text)
    assert "b-0 refuses connections." in text


def test_retried_request_shows_each_attempt_and_the_incident_of_the_replica_that_failed_it(told):
    text = lines(told, story.RETRIED)
    assert text[0].startswith("It succeeded")
    assert text[0].endswith("It took 2 attempts.")
    assert [line.split()[1:3] for line in text if re.match(r"\d\. ", line)] == [
        ["b-0", "refused"],
        ["b-1", "ok"],
    ]
    assert [line for line in text if "fell into" in line and str(story.DOWN) in line]
    assert "a-0 waits" not in " ".join(text)


def test_slow_request_is_held_against_those_before_its_incident(told):
    text = lines(told, story.SLOWEST)
    assert text[1] == "It waited 910 ms for its first token, where 110 ms is usual; cluster added 800 ms."
    assert "of that, in queue ≈ 30 ms ≈ 30 ms" in text


def test_incident_gives_its_own_figures_and_its_table_agrees(told):
    text = lines(told, story.SLOW)
    assert "410 ms median wait, where 110 ms is expected" in text
    assert "a-0 100 0% 410 ms 410 ms ≈ 30 ms 25 ms" in text
    assert "2 peers 199 0% 110 ms 110 ms ≈ 30 ms 25 ms" in text
    assert f"The requests that it hit hardest: {story.SLOWEST}, 1300, 1303" in text
    assert "08:04:50 rollout of atlas to v2" in text


def test_questions_that_share_a_scan_get_their_own_answers(told):
    rows = told.rows(f"SELECT * FROM {INCIDENTS} WHERE notEmpty(replicas)")
    questions = [peers_question(row)._replace(step_s=10 * n) for n, row in enumerate(rows * 15, 1)]
    assert len(rows) > 1

    def figures(peers):
        return sorted((r["name"], r["step"], r["n"], r["failures"]) for r in (*peers.totals, *peers.steps))

    together = beside_peers(told, questions)
    for at in (0, 1, -1):
        assert figures(together[at]) == figures(beside_peers(told, [questions[at]])[0]) != []


def test_failed_attempts_count_against_the_replica_though_retries_saved_half(told):
    assert "b-0 33 100% unknown unknown unknown unknown" in lines(told, story.DOWN)
    assert "08:07:00 silence by kim: swapping its GPU" in lines(told, story.DOWN)


def test_many_replicas_at_fault_share_a_row_that_agrees_with_the_incident(told):
    names, start = [f"r{n}" for n in range(8)], 20_000
    rows = [story.request(start + n, n + 10, 100 * (n + 1), replica=name) for n, name in enumerate(names)]
    story.put(told, "requests", rows)
    incident = {"id": 7, "replicas": names[:7], "peers": names[7:], "time": story.T0 + (start + 9) * 10**9}
    story.put(told, "incidents", [(start, incident)])
    table = [line.split(" 0 unknown ") for line in lines(told, 7) if " 0 unknown " in line]
    assert [name for name, _ in table] == ["All 7 at fault", *names[:5], "1 peer"]
    assert (table[0][1][:6], table[-1][1][:6]) == ("410 ms", "810 ms")


def test_controls_are_suggested_only_for_an_open_incident(told):
    commands = re.findall(r"(?m): (hoplens incident .*)", "\n".join(lines(told, story.SLOW)))
    assert commands == [
        f"hoplens incident ack {story.SLOW} --why TEXT",
        "hoplens incident silence --replica a-0 --for 2h --why TEXT",
        f"hoplens incident accept {story.SLOW} --why TEXT",
    ]
    assert "hoplens incident" not in " ".join(lines(told, story.DOWN))


def test_packets_are_offered_only_where_some_are_kept(told):
    def offered(wanted):
        return re.findall(r"hoplens packets --db 'my db' (\d+)", " ".join(lines(told, wanted)))

    found = [offered(one) for one in (story.SLOW, story.SLOWEST, 1399, story.DOWN, story.FAILED)]
    assert found == [[str(story.SLOW)], [str(story.SLOWEST)], [str(story.SLOW)], [], []]


def test_inferred_and_unknown_outcomes_say_so_and_a_trace_lists_its_requests(told):
    trace = {"trace_id": "ab" * 16, "status": None}
    guessed = story.ERROR | trace | {"estimated": ["outcome"]}
    unknown = trace | {"outcome": "unknown", "failed": None, "estimated": ["wait_ms"]}
    story.put(told, "requests", [story.request(9000, 1, **unknown), story.request(9001, 2, **guessed)])
    text = lines(told, "ab" * 16)
    assert "(inferred, not read)" in text[0]
    assert text[-2:] == [
        "2 requests have this id. The worst is above; the next are:",
        "1 at 10:30:00: unknown",
    ]
    first, second = lines(told, 1)[:2]
    assert first.startswith("Whether it succeeded is unknown.")
    assert second.startswith("It waited ≈ 110 ms")


@pytest.mark.parametrize("wanted", ["", "x' OR 1 = 1 --", "\udcff", "9" * 30, "{a:String}"])
def test_any_other_text_is_an_unknown_id(told, wanted):
    with pytest.raises(InputError, match="no request has the X-Request-Id or trace id"):
        explain(told, wanted)
