"""Spans, as OpenTelemetry's own decoder reads them."""

import contextlib
import random

import pytest
from prometheus_client import REGISTRY

from hoplens.cli import worker
from hoplens_schemas.clock import END, MILLISECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.export import otlp
from hoplens_streams.pipeline import Pipeline
from tests.support import packets
from tests.support.otlp import Receiver, attributes
from tests.support.stack import wait_for
from tests.support.story import ERROR, T0, batch, request

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", 0xF0F067AA0BA902B7
TRACED = {"trace_id": TRACE, "parent_span_id": PARENT, "trace_sampled": True}


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


def requests(rows):
    return batch("requests", [request(0, 2**63 + n, **TRACED | row) for n, row in enumerate(rows)])


def send(receiver, *rows, share=1):
    with contextlib.closing(otlp.Traces(f"{receiver.url}/v1/traces", share)) as traces:
        traces.add(requests(rows))
    wait_for(lambda: not traces._sender.is_alive(), "the last spans")
    return receiver.spans


def fate(result):
    return REGISTRY.get_sample_value("hoplens_export_traced_requests_total", {"result": result})


def test_a_request_is_a_span_under_its_callers_with_a_child_for_each_known_hop(receiver):
    named = {"route": "/v1/chat/completions", "model": "llama", "replica": "llm/a-0", "output_tokens": 12}
    whole, *children = send(receiver, named | {"estimated": ["gateway_ms"]})

    def times_ms(span):
        return tuple((ns - T0) / MILLISECOND for ns in (span.start_time_unix_nano, span.end_time_unix_nano))

    assert (whole.name, whole.parent_span_id, times_ms(whole)) == (
        "chat llama",
        PARENT.to_bytes(8),
        (-4, 1004),
    )
    assert [(child.name, *times_ms(child)) for child in children] == [
        ("client_network", -4, 4),
        ("upload", 4, 4),
        ("gateway", 4, 6),
        ("cluster", 6, 106),
        ("response", 106, 1004),
    ]
    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE}
    assert {child.parent_span_id for child in children} == {whole.span_id}
    assert len({span.span_id for span in receiver.spans}) == 6
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "llama",
        "gen_ai.usage.output_tokens": 12,
        "gen_ai.response.time_to_first_chunk": 0.11,
        "hoplens.replica": "llm/a-0",
        "hoplens.request_id": str(2**63),
    }.items() <= attributes(whole).items()
    assert [list(attributes(child)) for child in children[2:4]] == [
        ["hoplens.estimated"],
        ["hoplens.queue_ms"],
    ]
    assert (whole.status.code, receiver.last[2]["service.name"]) == (
        whole.status.STATUS_CODE_UNSET,
        "hoplens",
    )


def test_a_traceparent_on_the_wire_puts_the_request_under_that_span(receiver):
    calls = [
        packets.chat(
            packets.Connection().open(), headers=f"traceparent: 00-{TRACE}-{PARENT:016x}-{flags}\r\n"
        )
        for flags in ("01", "00")
    ]
    with contextlib.closing(otlp.Traces(receiver.url, 1)) as traces:
        for call in calls:
            rows = Batch(EXCHANGES, EXCHANGES.from_rows(packets.collect(call)["exchanges"]))
            for stored in Pipeline(Site()).step([rows], END):
                traces.add(stored)
    wait_for(lambda: not traces._sender.is_alive(), "the spans")
    (whole,) = (span for span in receiver.spans if span.kind == span.SPAN_KIND_SERVER)
    assert (whole.trace_id.hex(), whole.parent_span_id) == (TRACE, PARENT.to_bytes(8))
    assert {"cluster", "response"} < {span.name for span in receiver.spans}


def test_a_failure_is_an_error_without_a_first_chunk(receiver):
    whole, *children = send(receiver, ERROR | {"wait_ms": None, "ttft_ms": 2})
    assert (whole.status.code, attributes(whole)["error.type"]) == (
        whole.status.STATUS_CODE_ERROR,
        "server_error",
    )
    assert "gen_ai.response.time_to_first_chunk" not in attributes(whole)
    assert [child.name for child in children] == ["client_network", "upload", "gateway", "cluster"]


def test_only_what_the_caller_sampled_is_sent_and_a_share_keeps_traces_whole(receiver):
    untraced = dict.fromkeys(TRACED)
    assert (
        send(receiver, {"trace_sampled": False}, {"kind": "probe"}, {"parent_span_id": None}, untraced) == []
    )
    traces = [random.Random(seed).randbytes(16) for seed in range(200)]
    spans = send(receiver, *({"trace_id": trace.hex()} for trace in traces * 2), share=0.25)
    sent = [span.trace_id for span in spans if span.parent_span_id == PARENT.to_bytes(8)]
    assert 30 < len(set(sent)) < 70
    assert len(sent) == 2 * len(set(sent))


def test_an_endpoint_that_hangs_holds_nothing_up_and_what_is_dropped_is_counted(receiver, monkeypatch):
    monkeypatch.setattr(otlp, "MAX_WAITING", 5)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    before = fate("sent"), fate("dropped")
    receiver.answers.clear()
    with contextlib.closing(otlp.Traces(receiver.url, 1)) as traces:
        traces.add(requests([{}]))
        wait_for(lambda: hasattr(receiver, "last"), "the first post")
        for _ in range(3):
            traces.add(requests([{}] * 4))
        assert (fate("sent"), fate("dropped")) == (before[0], before[1] + 7)
        receiver.answers.set()
        wait_for(lambda: fate("sent") == before[0] + 6, "the rest")


def test_a_token_is_sent_and_never_logged_and_a_refusal_is_told_once(receiver, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20hunter2,no name hunter3")
    monkeypatch.setattr(otlp, "MAX_PER_S", 1)
    receiver.status, before = 401, fate("failed")
    send(receiver, {}, {}, {})
    assert (receiver.last[1]["Authorization"], fate("failed")) == ("Bearer hunter2", before + 3)
    assert (caplog.text.count("401"), "hunter" in caplog.text) == (1, False)


@pytest.mark.parametrize(
    "url", ["collector:4318", "http://", "http://a:b", "http://me:hunter2@a", "http://a?k=hunter2"]
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(InputError, match="--otlp: ") as raised:
        otlp.Traces(url, 1)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("flag", "variables", "expected"),
    [
        (None, {}, None),
        ("http://a:4318/", {}, "http://a:4318/v1/traces"),
        ("http://a/v1/traces", {"TRACES_ENDPOINT": "http://b"}, "http://a/v1/traces"),
        ("http://a", {"ENDPOINT": "http://a", "TRACES_ENDPOINT": "http://b/own"}, "http://b/own"),
    ],
)
def test_it_is_off_until_a_flag_or_variable_names_a_receiver(monkeypatch, flag, variables, expected):
    for name in ("ENDPOINT", "TRACES_ENDPOINT"):
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", variables.get(name, ""))
    assert (worker.traces_url(flag) or None) == expected
