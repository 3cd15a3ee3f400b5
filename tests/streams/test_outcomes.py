"""What one leg says of its outcome: by its text, or under TLS by its shape beside the others."""

import random

import pytest

from hoplens_schemas.outcomes import FAILED
from hoplens_schemas.site import Site
from tests.support.legs import ENCRYPTED, REFUSED, SILENT, requests
from tests.support.packets import pick
from tests.support.rows import at, exchange

ONE_TAP = Site(taps={"edge": {}})
LATER = 60_000
UNARY = {"kind": "unary", "chunks": 1}
LEFT = {"ending": "client_left"}


def usual(count=20, **changes):
    return [exchange("edge", n * 1000, seq=n, **changes) for n in range(count)]


def answer(number, wait=2, size=200, client=None, **changes):
    """A tiny encrypted answer."""
    changes |= {"response_bytes": size, "client_ip": f"10.0.1.{number % 5 if client is None else client}"}
    return exchange(
        "edge", LATER + number * 100, wait, stream=0, seq=1000 + number, **UNARY | ENCRYPTED | changes
    )


CLEAR = [
    ({"status": 200}, "ok"),
    ({"status": 404} | UNARY, "client_error"),
    ({"status": 408} | UNARY, "timeout"),
    ({"status": 429} | UNARY, "rejected"),
    ({"status": 503} | UNARY, "server_error"),
    ({"status": 504} | UNARY, "timeout"),
    ({"status": 200, "error_in_body": True, "error_status": 400}, "server_error"),
    ({"status": 200, "error_in_body": True, "error_status": 429}, "rejected"),
    ({"status": 200, "grpc_status": 0}, "ok"),
    ({"status": 200, "grpc_status": 1}, "client_left"),
    ({"status": 200, "grpc_status": 3, "error_in_body": True}, "client_error"),
    ({"status": 200, "grpc_status": 8}, "rejected"),
    ({"status": 200, "grpc_status": 14}, "server_error"),
    ({"status": 200} | LEFT, "client_left"),
    ({"status": 200, "ending": "server_closed"}, "cut_off"),
    ({"status": 200, "ending": "truncated"}, "cut_off"),
    ({"status": 200, "ending": "stalled"}, "cut_off"),
    ({"status": 200, "ending": "capture_end"}, "unknown"),
    (SILENT | {"ending": "server_closed"}, "server_error"),
    (SILENT | {"ending": "unanswered"}, "timeout"),
    (REFUSED, "refused"),
    (REFUSED | {"ending": "unreachable"}, "refused"),
]


def test_clear_text_and_endings_give_the_outcome():
    legs = [exchange("edge", LATER + n * 2000, seq=100 + n, **leg) for n, (leg, _) in enumerate(CLEAR)]
    rows = requests(*usual(), *legs, site=ONE_TAP)[20:]
    assert [pick(row, "outcome", "failed") for row in rows] == [
        (outcome, FAILED[outcome]) for _, outcome in CLEAR
    ]
    assert not any("outcome" in row["estimated"] for row in rows)
    assert {row["wait_ms"] for row in rows if row["failed"] and row["kind"] != "stream"} == {None}


@pytest.mark.parametrize(
    ("waits", "outcomes"),
    [
        ([200, 900], ["client_left", "client_left"]),
        ([5000], ["timeout"]),
        ([800, 801, 650], ["client_left", "timeout", "client_left"]),
    ],
    ids=["soon", "after far longer", "by a timer"],
)
def test_client_that_got_no_output_timed_out_only_after_an_unusual_wait(waits, outcomes):
    legs = [
        exchange(
            "edge",
            LATER + n * 2000,
            wait,
            stream=0,
            seq=100 + n,
            **SILENT | LEFT,
            end=at(LATER + n * 2000 + 1),
        )
        for n, wait in enumerate(waits)
    ]
    rows = requests(*usual(), *legs, site=ONE_TAP)[20:]
    assert [pick(row, "outcome", "duration_ms") for row in rows] == [
        (o, w + 1) for o, w in zip(outcomes, waits, strict=True)
    ]


def test_client_that_leaves_a_stream_which_had_long_stopped_was_cut_off():
    stalled = exchange("edge", LATER, seq=100, time=at(LATER + 30_000), **LEFT)
    assert pick(requests(*usual(), stalled, site=ONE_TAP)[-1], "outcome", "ttft_ms") == ("cut_off", 311)


def test_one_tiny_encrypted_answer_is_unknown_and_many_alike_are_failures_from_the_first():
    others = usual(**ENCRYPTED)
    assert [row["outcome"] for row in requests(*others, answer(0), site=ONE_TAP)] == ["ok"] * 20 + ["unknown"]
    rows = requests(*others, *map(answer, range(10)), site=ONE_TAP)[20:]
    assert {pick(row, "outcome", "wait_ms") for row in rows} == {("server_error", None)}
    assert all("outcome" in row["estimated"] for row in rows)


def test_clients_own_rare_mistakes_under_tls_are_seldom_failures():
    rng = random.Random(1)
    legs = [
        answer(n, size=rng.choice((280, 287, 352)))
        if rng.random() < 0.05
        else exchange("edge", LATER + n * 100, seq=n, **ENCRYPTED)
        for n in range(3000)
    ]
    rows = requests(*legs, site=ONE_TAP)
    assert sum(row["outcome"] == "unknown" for row in rows) > 100
    assert sum(bool(row["failed"]) for row in rows) < 0.01 * len(rows)


def test_tiny_encrypted_answer_after_far_too_long_is_a_timeout():
    assert requests(*usual(**ENCRYPTED), answer(0, wait=30_000), site=ONE_TAP)[-1]["outcome"] == "timeout"


def test_tiny_encrypted_answers_that_took_as_long_as_their_prompts_need_are_no_failures():
    legs = [answer(n, wait=900 + 100 * n, size=359, request_bytes=30_000 + 2000 * n) for n in range(25)]
    rows = requests(*usual(**ENCRYPTED), *legs, site=ONE_TAP)
    assert [row["outcome"] for row in rows[20:]] == ["unknown"] * 25


def test_encrypted_headers_then_a_wait_and_next_to_nothing_is_an_error_event():
    leg = answer(0, wait=300, size=370, first_byte=at(LATER + 3))
    assert requests(*usual(**ENCRYPTED), leg, site=ONE_TAP)[-1]["outcome"] == "server_error"


def test_service_whose_answers_are_all_tiny_is_neither_failing_nor_well():
    assert {row["outcome"] for row in requests(*map(answer, range(30)), site=ONE_TAP)} == {"unknown"}
