"""Everyday faults of 13 replicas that serve 4 models under one service, four of them on each node."""

import random
from dataclasses import replace

import pyarrow as pa
import pytest

from benchmarks.support.fleet import packets, rows, scoring
from benchmarks.support.fleet.cluster import Replica
from benchmarks.support.fleet.engines import Model
from benchmarks.support.fleet.traffic import Request
from benchmarks.support.incident_cases import revisions
from hoplens_schemas.record import Batch
from hoplens_schemas.records.host import HOST_SAMPLES
from hoplens_schemas.records.probes import PROBE_FINDINGS
from hoplens_schemas.site import Site, load_site
from hoplens_streams.columns import with_columns
from tests.support.corpus import run_stages
from tests.support.detect import at, batch, samples

MODELS = [*["atlas"] * 4, *["birch"] * 4, *["cedar"] * 3, *["delta"] * 2]
ATLAS = range(4)
START, END, UNTIL = 200, 380, 400


def traffic(change, until_s, seed=1):
    """Each replica answers by itself, as slowly as its model is large, whatever else it has to do."""
    rng = random.Random(seed)
    for number, model in enumerate(MODELS):
        time_s, size = 0, 1 + sorted({*MODELS}).index(model)
        while (time_s := time_s + rng.expovariate(0.5)) < until_s:
            own = Request(time_s, int(rng.lognormvariate(6.5, 0.6)), rng.randrange(20, 120), 0)
            own.replica, own.start_s, own.tokens, own.outcome = number, time_s, own.output, "ok"
            own.first_s = time_s + size * (0.05 + own.prompt / 10_000) * rng.lognormvariate(0, 0.1)
            own.last_s = own.end_s = own.first_s + own.tokens * 0.02 * rng.lognormvariate(0, 0.05)
            yield change(own, rng)


def run(change, *more, until_s=UNTIL, extra=()):
    """Every revision. Replicas beyond the thirteenth are `atlas` in a new version."""
    models = [*MODELS, *["atlas"] * 4]
    replicas = [Replica(Model("", 0), version="v1" if n < len(MODELS) else "v2") for n in range(len(models))]
    given = rows.batches([*traffic(change, until_s), *extra], replicas, True, until_s, 0)
    numbers = {rows.name(number): number for number in range(len(models))}

    def renamed(table):
        own = [numbers[name] for name in table["replica"].to_pylist()]
        names = {"replica": [f"r{n}" for n in own], "node": [f"n{n // 4}" for n in own]}
        names["model"] = [models[n] for n in own]
        return with_columns(table, **{name: pa.array(texts) for name, texts in names.items()})

    given = [Batch(one.record, renamed(one.table)) for one in given]
    return revisions(Site(), [*scoring.with_queue_times(given), *more])


def last(found):
    return list({row["id"]: row for row in found}.values())


def verdicts(found):
    return sorted((row["cause"], row["model"], row["replicas"]) for row in last(found))


def on(replicas, fault, share=1):
    def change(own, rng):
        hit = rng.random() < share
        return fault(own) if hit and own.replica in replicas and START <= own.start_s < END else own

    return change


def slower(prefill, decode, added_s=0):
    def fault(own):
        first_s = own.start_s + prefill * (own.first_s - own.start_s) + added_s
        last_s = first_s + decode * (own.last_s - own.first_s)
        return replace(own, first_s=first_s, last_s=last_s, end_s=last_s)

    return fault


def ends(outcome, after_s):
    return lambda own: replace(
        own, outcome=outcome, first_s=None, last_s=None, tokens=0, end_s=own.start_s + after_s
    )


def held(own):
    """It is answered when the hang is over, long before its client would give up."""
    return slower(1, 1, END - own.start_s)(own)


@pytest.mark.parametrize(
    ("change", "cause", "replicas", "within_s"),
    [
        pytest.param(on([1], ends("timeout", 30)), "hung_replica", ["r1"], 30, id="a hang"),
        pytest.param(on([1], held), "hung_replica", ["r1"], 30, id="a hang under a long timeout"),
        pytest.param(on([1], slower(4, 4)), "slow_replica", ["r1"], 60, id="four times slower"),
        pytest.param(on([1], ends("refused", 0)), "replica_down", ["r1"], 30, id="refusals"),
        pytest.param(on([1], ends("server_error", 0.01), 0.3), "errors", ["r1"], 90, id="30% 503 on one"),
        pytest.param(on(ATLAS, ends("server_error", 0.01), 0.3), "errors", None, 60, id="30% 503 on all"),
        pytest.param(on(ATLAS, ends("rejected", 0.01)), "overload", [], 60, id="all 429"),
        pytest.param(on([1], slower(10, 10), 0.3), "slow_replica", ["r1"], 120, id="30% far slower on one"),
        pytest.param(on(ATLAS, slower(10, 10), 0.3), "slow_replica", None, 90, id="30% far slower on all"),
    ],
)
def test_a_fault_is_one_incident_from_its_start_to_its_end(change, cause, replicas, within_s):
    (row,) = last(run(change, until_s=END + 4 * within_s))
    assert (row["cause"], row["model"], row["resolution"]) == (cause, "atlas", "recovered")
    assert (
        row["replicas"] == replicas
        if replicas is not None
        else {*row["replicas"]} <= {"r0", "r1", "r2", "r3"}
    )
    assert at(START - 10) <= row["start"] <= row["opened"] <= at(START + within_s)
    assert at(END - 60) <= row["end"] <= at(END + 30)


@pytest.mark.parametrize(("prefill", "decode", "said"), [(3, 1, "prefill"), (1, 3, "decoding")])
def test_slow_prefill_and_slow_decoding_are_told_apart(prefill, decode, said):
    (row,) = last(run(on([1], slower(prefill, decode))))
    assert [word for word in ("prefill", "decoding") if word in " ".join(row["evidence"])] == [said]
    assert (row["nodes"], row["peers"]) == (["n0"], ["r0", "r2", "r3"])


def test_a_rolling_deploy_to_a_slower_version_stays_open_when_the_last_old_replica_has_gone():
    def change(own, _):
        new = own.replica in ATLAS and own.start_s >= START + 30 * own.replica
        return replace(slower(3, 3)(own), replica=len(MODELS) + own.replica) if new else own

    (row,) = last(run(change, until_s=900))
    assert (row["cause"], row["resolution"]) == ("bad_deploy", "input_ended")
    assert row["replicas"] == ["r13", "r14", "r15", "r16"]


def test_a_hang_shows_in_one_tap_s_tls_headers_while_its_clients_still_wait(tmp_path):
    def hangs(own, _):
        return ends("timeout", 600)(own) if own.replica == 1 and own.start_s >= 60 else own

    attempts = sorted((own for own in traffic(hangs, 90) if own.replica in ATLAS), key=lambda a: a.start_s)
    packets.write(attempts, tmp_path / "edge.pcap", 90)
    site = load_site(None, [rows.name(number) for number in ATLAS], [])
    (row,) = run_stages({"edge": tmp_path / "edge.pcap"}, site)["incidents"]
    assert (row["cause"], row["replicas"]) == ("hung_replica", [rows.name(1)])


def test_every_refusal_that_an_incident_counts_lies_between_its_start_and_its_end():
    change = on([1], ends("refused", 0))
    starts = [at(own.start_s) for own in traffic(change, UNTIL) if own.outcome == "refused"]
    (row,) = last(run(change))
    assert (row["start"], row["end"]) == pytest.approx((starts[0], starts[-1]), abs=1000, rel=0)
    assert row["affected_requests"] == len(starts)


def test_clients_that_leave_early_are_no_hang():
    assert run(on([1], ends("client_left", 0.05), 0.3)) == []


def test_two_faults_that_begin_together_on_one_node_or_one_service_are_two_incidents():
    faults = on([1], slower(4, 4)), on([2], ends("refused", 0)), on([5], slower(4, 4))

    def change(own, rng):
        for fault in faults:
            own = fault(own, rng)
        return own

    assert verdicts(run(change)) == [
        ("replica_down", "atlas", ["r2"]),
        ("slow_replica", "atlas", ["r1"]),
        ("slow_replica", "birch", ["r5"]),
    ]


def test_an_added_delay_is_told_as_that_delay_in_the_summary_and_the_columns():
    (row,) = last(run(on(ATLAS, slower(1, 1, 0.5))))
    usual, observed = row["baseline_wait_ms"], row["observed_wait_ms"]
    assert (usual, observed - usual) == pytest.approx((117, 500), rel=0.1)
    assert f"rose from {usual:.0f} to {observed:.0f} ms" in row["summary"]


def test_more_demand_without_a_queue_does_not_excuse_a_delay_of_all():
    more = [own for own in traffic(lambda own, _: own, UNTIL, seed=2) if own.start_s >= START - 30]
    later = on(ATLAS, slower(1, 1, 0.5))
    found = run(later, extra=[later(own, random.Random(0)) for own in more if own.replica in ATLAS])
    assert [(row["cause"], row["model"]) for row in last(found)] == [("slow_replica", "atlas")]


def test_a_probe_s_finding_is_evidence_only_on_its_own_replica_or_node_and_opens_nothing():
    findings = [
        (-1000, "host", "n0", "long ago"),
        (190, "network", "n0", "2% of probes were lost"),
        (230, "replica", "r1", "one token took 300 ms"),
        (260, "replica", "r1", "one token took 400 ms"),
        (260, "replica", "r2", "another replica"),
        (260, "host", "n1", "another node"),
    ]
    probes = batch(
        PROBE_FINDINGS, [dict(zip(("time", "kind", "subject", "text"), own, strict=True)) for own in findings]
    )
    (row,) = last(run(on([1], slower(4, 4)), probes))
    assert row["causes"] == ["slow_replica"]
    assert sorted(text for text in row["evidence"] if "probe" in text) == [
        "n0: a probe found: 2% of probes were lost",
        "r1: a probe found: one token took 400 ms",
    ]


@pytest.mark.parametrize(
    ("starved_s", "expected"),
    [
        pytest.param({"n0": 0, "n1": 15}, [("cpu_starvation", ["n0", "n1"])], id="later on the second"),
        pytest.param({"n0": 10, "n1": 0}, [("cpu_starvation", ["n0", "n1"])], id="later on the first"),
        pytest.param(
            {"n0": 10, "n1": 15}, [("cpu_starvation", ["n0", "n1"])], id="after slowness has opened it"
        ),
        pytest.param({"n0": 0}, [("cpu_starvation", ["n0"]), ("slow_replica", ["n1"])], id="only on one"),
    ],
)
def test_a_cause_that_is_certain_on_one_node_and_suspected_on_another_is_one_incident(starved_s, expected):
    def host(t, node):
        return {"cpu_pressure": 0.7 * (START + starved_s.get(node, END) <= t < END)}

    found = last(run(on(range(8), slower(4, 1)), samples(HOST_SAMPLES, UNTIL, host, ["n0", "n1"])))
    assert sorted((row["cause"], row["nodes"]) for row in found) == expected
