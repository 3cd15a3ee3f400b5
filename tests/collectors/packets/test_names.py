"""Which text from the wire is kept: routes, methods, user agents, models, tenants and ids."""

import json
import random
import re
import string
import struct

import pytest
from pydantic import ValidationError

from hoplens_collectors.packets import names
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.records.sessions import SESSIONS
from hoplens_schemas.request_ids import request_id_hash
from hoplens_schemas.site import Site
from tests.collectors.packets.test_http2 import GRPC, INFER, SSE, Talk
from tests.support import turns
from tests.support.needs import ROOT
from tests.support.packets import (
    LAST_CHUNK,
    SERVER,
    SSE_HEAD,
    Connection,
    block,
    chat,
    chunk,
    collect,
    collect_blocks,
    event,
    exchanges,
    in_order,
    pick,
    post,
    whole,
)

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def asked(path="/v1/completions", headers="", body=b"{}", answer=b"{}", status="200 OK", mss=1400, **site):
    c = Connection().open().ask(0, post(path, body, headers), mss).say(50, whole(answer, status), mss)
    return exchanges(c, site=Site(**site))[0]


def text(**fields):
    return json.dumps(fields).encode()


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/sk-abc/v1/completions", "/*/v1/completions"),
        ("/t/hunter/v1/chat/completions", "/*/*/v1/chat/completions"),
        ("/users/jo/chat", "/*/*/chat"),
        ("/v2/models/llama/versions/1/generate_stream", "/v2/models/*/versions/*/generate_stream"),
        ("/v1/responses/resp_5f2a9c1d7e3b4a60/cancel", "/v1/responses/*/cancel"),
        ("/v1beta/models/hunter:generateContent?key=x", "/v1beta/models/*:generateContent"),
        ("/V1/Chat/completions;token=abc", "/v1/chat/completions"),
        ("http://user:password@llm/v1/models#part", "/v1/models"),
        ("/health_hunter", "/health*"),
        ("/" + "a" * 91 + "/chat_hunter", "/*/*"),
        ("llm:443", None),
    ],
)
def test_route_keeps_only_known_segments(path, route):
    assert asked(path)["route"] == route


def test_site_adds_routes_and_agents_and_its_rules_still_match():
    site = {
        "capture": {"routes": ["/summarize/*/draft"], "user_agents": ["billing"]},
        "workloads": {"rules": [{"workload": "A1", "routes": ["/tools/v?"], "user_agents": ["crew*"]}]},
    }
    row = asked("/summarize/jo/draft", "User-Agent: billing/2\r\n", **site)
    assert pick(row, "route", "user_agent") == ("/summarize/*/draft", "billing")
    row = asked("/tools/v7", "User-Agent: CrewHunter/2\r\n", **site)
    assert pick(row, "route", "user_agent") == ("/tools/v?", "crew*")


@pytest.mark.parametrize("seed", range(3))
def test_random_words_in_any_place_are_in_no_row(seed):
    rng, talks, words = random.Random(seed), [], []
    for number in range(30):
        alphabet = rng.choice([string.ascii_lowercase, string.ascii_letters + string.digits, "abc.-_"])
        word = "q" + "".join(rng.choices(alphabet, k=rng.choice([6, 12, 40])))
        path = rng.choice(
            [f"/{word}/v1/completions", f"/t/{word}/chat", f"/{word}.Api/{word}", f"/health{word}"]
        )
        fields = dict.fromkeys(
            ["user-agent", "x-request-id", "traceparent", "x-forwarded-for", "x-tenant"], word
        )
        body, answer = text(model=word), text(id=word, content=[{"model": word}], error=word)
        if number % 2:
            talk = Talk(ports=(number, 80)).do(
                0, 0, "send_headers", 1, [*_pseudo(word[:8], path), *fields.items()]
            )
            talk.do(1, 0, "send_data", 1, body, end_stream=True).do(9, SERVER, "send_headers", 1, SSE)
            talks.append(talk.do(9000, SERVER, "send_data", 1, event(answer), end_stream=True))
        else:
            lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            talk = Connection(ports=(number, 80)).open().ask(0, post(path, body, lines))
            talks.append(talk.say(9000, whole(answer)))
        words.append(word[:7])
    rows = collect(*talks)
    assert (len(rows["exchanges"]), len(rows["request_progress"])) == (30, 30)
    assert [word for word in words if word in repr(rows)] == []


def _pseudo(method, path):
    return [(":method", method), (":scheme", "http"), (":authority", "llm"), (":path", path)]


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("GET /team/health/ HTTP/1.1", "probe"),
        ("GET /v1/models HTTP/1.1", "probe"),
        ("GET /get_server_info HTTP/1.1", "probe"),
        ("GET /v2/models/m HTTP/1.1", "probe"),
        ("OPTIONS / HTTP/1.0", "probe"),
        ("POST /etcdserverpb.Lease/LeaseKeepAlive HTTP/1.1", "probe"),
        ("POST /v1/completions HTTP/1.1\r\nUser-Agent: hoplens-probe", "probe"),
        ("GET /x HTTP/1.1\r\nUser-Agent: kube-probe/1.33", "probe"),
        ("POST /v2/models/health/infer HTTP/1.1", "unary"),
        ("POST /v1/models/m:predict HTTP/1.1", "unary"),
        ("POST /v1/embeddings HTTP/1.1", "unary"),
    ],
)
def test_checks_and_internal_calls_are_probes(line, kind):
    c = Connection().open().ask(0, f"{line}\r\n\r\n".encode()).say(5, whole())
    assert exchanges(c)[0]["kind"] == kind


@pytest.mark.parametrize("mss", [1400, 17, 23])
@pytest.mark.parametrize(
    ("answer", "model"),
    [
        (text(id="a", model="meta-llama/Llama-3.1-8B"), "meta-llama/Llama-3.1-8B"),
        (text(content=[{"input": {"model": "Golf"}, "text": '\\","model":"x\\'}], model="m"), "m"),
        (text(model_name="ensemble", outputs=[]), "ensemble"),
        (b'{"model":"org\\/m:8b"}', "org/m:8b"),
        (text(model="/cache/snapshots/" + "0e9e39f2" * 5), "/cache/snapshots/*"),
        (text(metadata={"model": "x"}, model=None, user="y"), None),
        (text(model="sk-proj-abcdefgh"), None),
        (text(model="zqxB7kQ2mN9pL4-xR8tV3wY6zA1c_E5"), "*-*_E5"),
        (text(model="CohereForAI/Mixtral8x7B-AceInstruct72B"), "CohereForAI/Mixtral8x7B-AceInstruct72B"),
        (text(model="=cmd()"), None),
        (b'The model said {"model": "x"}', None),
    ],
)
def test_model_is_the_one_that_the_answer_names(answer, model, mss):
    assert asked(body=text(model="asked"), answer=answer, mss=mss)["model"] == model


def test_model_in_an_unlisted_apis_answer_may_be_the_answer_itself():
    assert asked("/extract", answer=text(model="Golf"))["model"] is None
    assert asked("/extract", answer=text(model="m"), capture={"routes": "/extract"})["model"] == "m"


@pytest.mark.parametrize("first", [{"model": "m"}, {"message": {"model": "m"}}, {"response": {"model": "m"}}])
def test_stream_names_its_model_in_its_first_event(first):
    c = Connection().open().ask(0, post()).say(9, SSE_HEAD + chunk(b': "\n\n' + event(first)) + LAST_CHUNK)
    assert exchanges(c)[0]["model"] == "m"


def test_failed_request_gets_its_model_only_once_an_answer_has_confirmed_it_however_blocks_are_cut():
    c = Connection().open()
    turns_ = [("m", "503 No"), ("m", "200 OK"), ("m", "503 No"), ("typo", "404 No"), ("typo", "404 No")]
    for number, (name, status) in enumerate(turns_):
        body = text(messages=[{"content": 'say "model": "x"', "model": "y"}], model=name)
        c.ask(number * 100, post(body=body)).say(number * 100 + 50, whole(text(model=name), status))
    for blocks in ([in_order(c)], [[frame] for frame in in_order(c)]):
        rows = collect_blocks(map(block, blocks))["exchanges"]
        assert [row["model"] for row in rows] == [None, "m", "m", None, None]


def test_tritons_grpc_answer_names_its_model():
    answer = b"\x12\x09" + b"\x0a\x04chat" + b"\x12\x011"
    talk = Talk().request(0, 1, INFER, GRPC).do(9, SERVER, "send_headers", 1, [(":status", "200"), *GRPC])
    talk.do(50, SERVER, "send_data", 1, struct.pack(">BI", 0, len(answer)) + answer, end_stream=True)
    assert pick(exchanges(talk)[0], "model", "first_content") == ("chat", 50)


def test_models_and_tenants_past_their_limits_share_one_name(monkeypatch):
    monkeypatch.setattr(names, "MAX_MODELS", 2)
    monkeypatch.setattr(names, "MAX_TENANTS", 2)
    c = Connection().open()
    for number, name in enumerate("abca"):
        c.ask(number * 100, post(headers=f"X-Team: {name}\r\n")).say(
            number * 100 + 50, whole(text(model=name))
        )
    rows = exchanges(c, site=Site(capture={"tenant_header": "x-team"}))
    assert [pick(row, "model", "tenant") for row in rows] == [(n, n) for n in ("a", "b", "(other)", "a")]


@pytest.mark.parametrize(
    ("headers", "tenant"),
    [
        ("x-TENANT: Acme Café\r\n", "Acme Café"),
        ("X-Tenant: forged-by-the-client\r\nX-Tenant: set\r\n", "set"),
        ("X-Tenant: Bearer hunter\r\n", "sha256:[0-9a-f]{12}"),
        ("X-Tenant: sk-proj-abcdefgh\r\n", "sha256:[0-9a-f]{12}"),
        ("X-Other: acme\r\n", "None"),
    ],
)
def test_tenant_is_in_the_header_that_the_site_names(headers, tenant):
    assert re.fullmatch(tenant, str(asked(headers=headers, capture={"tenant_header": "X-Tenant"})["tenant"]))
    assert asked(headers=headers)["tenant"] is None


@pytest.mark.parametrize("header", ["Authorization", "x-api-key", "Cookie", "X-Auth-Token", "X Tenant"])
def test_tenant_header_may_not_be_a_credentials(header):
    with pytest.raises(ValidationError, match=header):
        Site(capture={"tenant_header": header})


@pytest.mark.parametrize("id", ["a", "req-12345", "é" * 9, "7" * 300])
def test_ids_are_the_same_on_both_versions_of_http_and_as_typed(id):
    fields = [
        ("x-request-id", id),
        ("traceparent", f"00-{TRACE.upper()}-00f067aa0ba902b7-01"),
        ("x-t", "acme"),
    ]
    talk = Talk(ports=(9, 80)).request(0, 1, "/chat", fields)
    talk.do(9, SERVER, "send_headers", 1, SSE, end_stream=True)
    plain = chat(Connection().open(), headers="".join(f"{name}: {value}\r\n" for name, value in fields))
    rows = exchanges(talk, plain, site=Site(capture={"tenant_header": "X-T"}))
    assert [pick(row, "request_id", "trace_id", "tenant") for row in rows] == [
        (request_id_hash(id), TRACE, "acme")
    ] * 2


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("-f0f067aa0ba902b7-01", (TRACE, 0xF0F067AA0BA902B7, True)),
        ("-00f067aa0ba902b7-02", (TRACE, 0xF067AA0BA902B7, False)),
        ("-0000000000000000-01", (TRACE, None, None)),
        ("-00f067aa0ba902bx-01", (None, None, None)),
        ("-00f067aa0ba902b7-0", (None, None, None)),
    ],
)
def test_traceparent_gives_its_parent_span_and_whether_it_is_sampled(rest, expected):
    row = asked(headers=f"traceparent: 00-{TRACE}{rest}\r\n")
    assert pick(row, "trace_id", "parent_span_id", "trace_sampled") == expected


def test_request_id_that_only_the_response_has_is_kept():
    row = asked(headers="traceparent: 00-hunter\r\n", status="200 OK\r\nX-Request-Id: made")
    assert pick(row, "request_id", "trace_id") == (request_id_hash("made"), None)


def test_changelogs_statements_clear_the_stored_routes(store):
    table = turns.requests([0, 10], route="/hunter/chat", user_agent="hunter", method="hunter")
    store.insert(Batch(REQUESTS, table))
    store.insert(Batch(SESSIONS, SESSIONS.from_rows(turns.sessions(table))))

    def holding():
        return [
            name for name in ("requests", "sessions") if "hunter" in repr(store.rows(f"SELECT * FROM {name}"))
        ]

    assert holding() == ["requests", "sessions"]
    for statement in re.findall(
        r'hoplens sql "(ALTER [^"]*route[^"]*)"', (ROOT / "CHANGELOG.md").read_text()
    ):
        store.client.command(statement)
    assert holding() == []
    assert store.rows("SELECT count() AS n FROM requests") == [{"n": 2}]
