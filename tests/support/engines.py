"""Recordings of real engines behind real gateways, set against the clients' own record."""

import json
from collections import defaultdict
from functools import cache, partial
from typing import NamedTuple

import pyarrow as pa

from hoplens_collectors.merge import merge
from hoplens_collectors.packets.collector import collect_frames
from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.outcomes import FAILED
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.request_ids import request_id_hash
from hoplens_schemas.site import Site
from hoplens_schemas.site.values import join_endpoint
from hoplens_streams.columns import NO_TIME, integers, with_columns
from hoplens_streams.pipeline import Pipeline
from tests.support import needs
from tests.support.corpus import RECORDINGS, by_record

SHARED = (
    "mixed",
    "replica-killed",
    "replica-killed-retries",
    "replica-slow",
    "tls-both",
    "h2",
    "litellm",
    "dynamo",
)
RECORDED = ("timeouts", "rejections", "tls-both-errors", "haproxy-held", "sglang-router", "vllm-router")
"""Those in tests/recordings, from `python -m benchmarks.gateways`."""
STARVED = ("triton", "tls-both-killed", "litellm-busy", "h2-traefik", "h2-killed")
"""The same, from a machine so busy that the gateway often stalled for tens of milliseconds."""
TAPS = {"edge": {}, "cluster": {}}
_SAME_START_NS = 20_000_000


class Share(NamedTuple):
    count: int
    of: int

    @property
    def ratio(self):
        return self.count / self.of

    def __str__(self):
        return f"{self.count}/{self.of}" if self.of else ""


def share(results):
    results = list(results)
    return Share(sum(map(bool, results)), len(results))


def folder_of(scenario):
    return needs.shared("engines", scenario) if scenario in SHARED else RECORDINGS / scenario


@cache
def truth_of(scenario):
    return json.loads((folder_of(scenario) / "truth.json").read_text())


@cache
def collected(scenario, tap):
    """A tap's reports. They are the same with any of the sites below."""
    path = next(folder_of(scenario).glob(f"{tap}.pcap*"))
    return list(collect_frames(tap, read_capture(str(path)), Site(taps=TAPS)))


def exchanges(scenario, tap):
    batches = (batch for report in collected(scenario, tap) for batch in report.batches)
    return pa.concat_tables(batch.table for batch in batches if batch.record is EXCHANGES)


def shifted(table, shift_ns):
    """Exchanges on a clock that is this far ahead."""
    times = {f.name: integers(table, f.name) for f in EXCHANGES.arrow if pa.types.is_timestamp(f.type)}
    return with_columns(
        table, **{name: pa.array(t + shift_ns, mask=t == NO_TIME) for name, t in times.items()}
    )


def site_of(scenario):
    """What an operator would write."""
    truth = truth_of(scenario)
    inside = [replica["address"] for replica in truth["replicas"]]
    return Site(
        taps=TAPS,
        address_maps={"gateway": {"outside": truth["gateway"]["listen"], "inside": inside, "mode": "proxy"}},
        replicas={
            r["address"]: {"endpoints": r["address"], "model": r["models"][0]} for r in truth["replicas"]
        },
    )


def staged(sources, site, every=16):
    """The stored rows, with one step of the stages for so many reports."""
    pipeline, reports, results = Pipeline(site), list(merge(map(iter, sources))), []
    for first in range(0, len(reports), every):
        some = reports[first : first + every]
        results += pipeline.step(
            [batch for report in some for batch in report.batches], some[-1].watermark_ns
        )
    return by_record(results)


@cache
def analyzed(scenario, with_site=False):
    site = site_of(scenario) if with_site else Site(taps=TAPS)
    return staged([collected(scenario, tap) for tap in TAPS], site)


def with_truth(truth, rows):
    """Each inference request that a client made, and the row on its connection that starts with it, or {}."""
    by_connection = defaultdict(list)
    for row in rows:
        by_connection[row["client_ip"], row["client_port"]].append(row)
    pairs = []
    for true in truth["requests"]:
        near = by_connection[true["client_ip"], true["client_port"]]
        near.sort(key=lambda row, true=true: -abs(row["start"] - true["start_ns"]))
        row = near.pop() if near and abs(near[-1]["start"] - true["start_ns"]) < _SAME_START_NS else {}
        if true["api"] != "health":
            pairs.append((true, row))
    return pairs


def measures(truth, rows):
    pairs = with_truth(truth, rows)
    failures = [(true, row) for true, row in pairs if FAILED[true["outcome"]]]
    served = [(true, row) for true, row in pairs if true["replica"]]
    by_api = defaultdict(list)
    for true, row in pairs:
        if true["stream"] and true["ttft_ms"] is not None:
            by_api[true["api"]].append(abs((row.get("ttft_ms") or -100) - true["ttft_ms"]) <= 10)
    return {
        "counted": Share(sum(row["kind"] != "probe" for row in rows), len(pairs)),
        "outcome": share(row.get("outcome") == true["outcome"] for true, row in pairs),
        "failed": share(row.get("failed") is FAILED[true["outcome"]] for true, row in pairs),
        "failures_seen": share(row.get("failed") for _, row in failures),
        "false_failures": share(row.get("failed") for true, row in pairs if not FAILED[true["outcome"]]),
        "replica": share(row.get("replica") == true["replica"] for true, row in served),
        "wrong_replica": share(row.get("replica") not in (None, true["replica"]) for true, row in served),
        "attempts": share(
            row.get("attempts") == true["attempts"] for true, row in served if true["attempts"]
        ),
        "model": share(row.get("model") == true["model"] for true, row in pairs),
        "ttft": {api: share(within) for api, within in sorted(by_api.items())},
    }


def _unlikeness(true, leg):
    """By the request's id, else its prompt's tokens, else its times on the recording's single clock."""
    late, early = leg["start"] - true["start_ns"], true["start_ns"] + true["e2e_ms"] * 1e6 - leg["end"]
    other_id = leg["request_id"] != request_id_hash(true["request_id"])
    counts = {leg["prompt_tokens"], true["prompt_tokens"]} - {None}
    # A gateway that stalls on the way in still passes the end on at once.
    return other_id, late < 0, len(counts) > 1, late + abs(early) * (10 if leg["inferred"] else 1)


def gateway_shares(scenario, rows):
    """The gateway's share of the streams' wait: as found, and by the truth.

    The true time is the client's TTFT less the wait on the inside leg to the replica in the gateway's log.
    If that leg is encrypted, the differences at its two ends stand in.
    """
    inside = by_record(batch for report in collected(scenario, "cluster") for batch in report.batches)
    legs = defaultdict(list)
    for leg in inside["exchanges"]:
        if leg["first_content"]:
            legs[join_endpoint(leg["server_ip"], leg["server_port"])].append(leg)
    found = waited = true_gateway = true_wait = 0
    for true, row in with_truth(truth_of(scenario), rows):
        if not (true["stream"] and true["outcome"] == "ok" and legs[true["replica"]]):
            continue
        start, end = true["start_ns"], true["start_ns"] + true["e2e_ms"] * 1e6
        leg = min(legs[true["replica"]], key=partial(_unlikeness, true))
        at_ends = (leg["request_end"] - start + end - leg["end"]) / 1e6
        by_wait = true["ttft_ms"] - (leg["first_content"] - leg["request_end"]) / 1e6
        true_gateway, true_wait = (
            true_gateway + (at_ends if leg["inferred"] else by_wait),
            true_wait + true["ttft_ms"],
        )
        found, waited = found + (row.get("gateway_ms") or 0), waited + (row.get("wait_ms") or 0)
    return (found / waited, true_gateway / true_wait) if waited else (0, 0)
