"""Dynamo's request and response planes, and the other talk inside a cluster."""

import json
import struct

import pytest

from hoplens_schemas.site import load_site
from tests.support.packets import CLIENT, SERVER, Connection, collect, exchanges, in_order, pick
from tests.support.rows import at

FRONTEND, WORKER = "10.0.2.10", "10.0.2.21"
SUBJECTS = [f"{digit * 8}-597f-4215-8c6c-4673649db3c3" for digit in "123"]
LATER = [(at(700_000), bytes(14))]
TOKEN = b"\x82\xa4data\x81\xa4data\x82\xa9token_ids\x91\xcd\x07\xc9\xa4text\xc0\xaecomplete_final\xc2"
USAGE = b"\x82\xa9token_ids\x90\xadprompt_tokens\xcd\x01\x2c\xb1completion_tokens\x03"
USAGE += b"\xb5prompt_tokens_details\xc0"


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def message(header=None, data=b""):
    header = b"" if header is None else compact(header)
    return struct.pack(">QQQ", len(header), len(data), 0) + header + data


def request(subject, endpoint="generate", data=b"\x82\xa5model\xa4chat\xa9token_ids" + bytes(3000)):
    path = f"fcd7/shop/backend/{endpoint}".encode()
    payload = message({"connection_info": {"info": compact({"subject": subject}).decode()}}, data)
    return struct.pack(">H", len(path)) + path + b"\0\2{}" + struct.pack(">I", len(payload)) + payload


def dispatched(*requests, mss=1400, acknowledged=True):
    c = Connection(FRONTEND, WORKER, (33000, 9100)).open()
    for number, data in enumerate(requests):
        c.ask(number * 20, data, mss if number else 1400)
        if acknowledged:
            c.say(number * 20 + 1, bytes(4))
    return c


def answer(number, first=300, tokens=(TOKEN,) * 3, error=None, mss=1400):
    c = Connection(WORKER, FRONTEND, (50000 + number, 41937), rtt=(0.1, 0.1)).open(50)
    c.ask(51, message({"subject": SUBJECTS[number]})).ask(52, message({"error": error}), mss)
    for place, data in enumerate(tokens):
        c.ask(first + place * 20, message(data=data), mss)
    return c


def ended(c, ms=900):
    return c.ask(ms, message(data=USAGE + bytes(40)) + message("sentinel")).close(ms + 1, SERVER)


@pytest.mark.parametrize("mss", [1400, 11])
@pytest.mark.parametrize("servers", [[], [f"{WORKER}:9100"]])
def test_answers_on_connections_of_their_own_go_to_their_requests(servers, mss):
    asks = dispatched(request(SUBJECTS[2], "kv_query"), request(SUBJECTS[0]), request(SUBJECTS[1]), mss=mss)
    answers = ended(answer(0, 500, mss=mss)), ended(answer(1, 300, mss=mss)), ended(answer(2, 60))
    rows = exchanges(asks, *answers, LATER, site=load_site(servers=servers))
    assert [pick(row, "start", "first_content", "chunks") for row in rows] == [(20, 500, 3), (40, 300, 3)]
    expected = {
        "protocol": "dynamo",
        "client_ip": FRONTEND,
        "server_ip": WORKER,
        "server_port": 9100,
        "route": "/*/backend/generate",
        "ending": "complete",
        "model": "chat",
        "prompt_tokens": 300,
        "output_tokens": 3,
        "request_bytes": len(request(SUBJECTS[0])),
    }
    assert {name: rows[0][name] for name in expected} == expected


def test_json_payloads_are_read_too():
    tokens = [compact({"data": {"token_ids": ids, "text": None}}) for ids in ([], [5], [6])]
    asks = dispatched(request(SUBJECTS[0], data=compact({"model": "chat"})))
    (row,) = exchanges(asks, ended(answer(0, tokens=tokens)))
    assert pick(row, "model", "first_content", "chunks") == ("chat", 320, 2)


@pytest.mark.parametrize(
    ("talk", "expected"),
    [
        (answer(0).say(400, message("kill")).close(401, SERVER), ("client_left", False)),
        (answer(0).say(400, message("stop")).close(401, SERVER), ("complete", False)),
        (answer(0).close(400, CLIENT), ("server_closed", False)),
        (ended(answer(0, tokens=(), error="no memory")), ("complete", True)),
        (
            ended(answer(0, tokens=[b"\x81\xa4data\x82\xa5event\xa5error\xa7comment\x91\xa2no"])),
            ("complete", True),
        ),
        (answer(0), ("stalled", False)),
        (answer(0, tokens=()), ("unanswered", None)),
    ],
)
def test_how_a_dispatch_ended(talk, expected):
    rows = exchanges(dispatched(request(SUBJECTS[0])), talk, LATER)
    assert [pick(row, "ending", "error_in_body") for row in rows] == [expected]


@pytest.mark.parametrize(("acknowledged", "ending"), [(True, "lost"), (False, "unanswered")])
def test_answer_that_passes_another_tap_is_no_hang(acknowledged, ending):
    rows = collect(dispatched(request(SUBJECTS[0]), acknowledged=acknowledged), LATER)
    assert [row["ending"] for row in rows["exchanges"]] == [ending]
    assert bool(rows["request_progress"]) is not acknowledged


def test_connections_joined_mid_stream_are_recognised():
    asks = dispatched(request(SUBJECTS[0]), request(SUBJECTS[1]))
    frames = [frame for frame in in_order(asks) if frame[0] > at(0.5)]
    frames += [frame for frame in in_order(ended(answer(0))) if frame[0] > at(310)]
    assert [pick(row, "start", "first_content") for row in exchanges(frames, ended(answer(1)))] == [(20, 300)]


@pytest.mark.parametrize(
    ("protocol", "side", "greeting"),
    [
        ("zeromq", SERVER, b"\xff" + bytes(7) + b"\x01\x7f"),
        ("nats", SERVER, b'INFO {"server_id":"a"}\r\n'),
        ("postgres", CLIENT, struct.pack(">II", 8, 80877103)),
    ],
)
def test_internal_traffic_has_a_connection_and_no_requests(protocol, side, greeting):
    rows = collect(Connection().open().send(0, side, greeting).ask(20, b"x" * 50).say(40, b"y" * 50))
    assert ([row["protocol"] for row in rows["connections"]], rows["exchanges"]) == ([protocol], [])
