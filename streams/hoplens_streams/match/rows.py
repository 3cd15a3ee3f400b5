"""Makes the rows of requests and attempts from `legs`."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.flow_fields import DESCRIPTION, PROGRESS
from hoplens_schemas.records.requests import MATCHED_ATTEMPTS, MATCHED_REQUESTS, OPEN_ATTEMPTS
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, flags, has_column, integers, label_lists, rows_where, span_ms
from hoplens_streams.directory import flow_hash
from hoplens_streams.hashing import mix
from hoplens_streams.match.hops import Floats, best_account, split_wait, transit_ms
from hoplens_streams.match.memory import Flags, Ints, is_known
from hoplens_streams.match.outcome import (
    BROKEN_ENDINGS,
    CUT_OFF,
    is_failure,
    is_multiplexed,
    outcome_columns,
)
from hoplens_streams.pairing import Paired

_FROM_EITHER_LEG = (
    "method",
    "route",
    "user_agent",
    "status",
    "grpc_status",
    "prompt_tokens",
    "output_tokens",
)


class Passage(NamedTuple):
    """What only both legs together show of each request."""

    outcome: Ints
    inferred: Flags
    proxied: Flags
    attempts: Ints
    """0 where they were not seen."""
    retry_ms: Floats


def direct_rows(paired: Paired, site: Site) -> list[Batch]:
    """For requests that both taps saw on one connection. Each is its own one attempt."""
    inner, none = paired.inner, np.zeros(len(paired.both), bool)
    served = ~equals(inner, "kind", "probe") & ~equals(paired.outer, "kind", "probe")
    passage = Passage(
        integers(inner, "outcome"), flags(inner, "outcome_inferred"), none, served * 1, none * 0.0
    )
    whole = requests(paired, passage, site)
    tries = attempts(rows_where(inner, served), rows_where(whole, served), none[served])
    return [Batch(MATCHED_REQUESTS, whole), tries]


def requests(paired: Paired, passage: Passage, site: Site) -> pa.Table:
    outer, inner, proxied = paired.outer, paired.inner, passage.proxied
    told = best_account(paired)
    description = {field.name: told[field.name] for field in DESCRIPTION}
    description |= {name: pc.coalesce(outer[name], inner[name]) for name in _FROM_EITHER_LEG}
    times, unsure = _times(paired, passage, told, site)
    end = _end(outer)
    confirmed = pc.coalesce(inner["model"], outer["model"])
    model = pc.if_else(equals(told, "kind", "probe"), None, pc.coalesce(confirmed, inner["usual_model"]))
    # A gateway's own address says nothing of who pays.
    vouched = pc.is_valid(inner["real_client"])
    by_client = pc.coalesce(pc.if_else(vouched, inner["client_tenant"], None), outer["client_tenant"])
    inferred = flags(told, "inferred")
    columns = {
        "id": mix(flow_hash(outer), integers(outer, "seq"), integers(outer, "start")),
        "start": outer["start"],
        "end": end,
        "time": paired.time,
        "client_id": pc.coalesce(inner["real_client"], outer["client_ip"]),
        **{name: outer[name] for name in ("client_ip", "client_port", "request_bytes", "response_bytes")},
        **{
            name: inner[name]
            for name in ("service", "node", "server_ip", "server_port", "replica", "version")
        },
        "taps": _taps(paired),
        "retransmits": np.maximum(integers(outer, "retransmits"), integers(inner, "retransmits")),
        "microburst": pc.coalesce(outer["microburst"], inner["microburst"]),
        "duration_ms": np.maximum(end - integers(outer, "start"), 0) / MILLISECOND,
        **outcome_columns(passage.outcome),
        "attempts": pa.array(np.minimum(passage.attempts, 255).astype(np.uint8), mask=passage.attempts == 0),
        "model": model,
        "tenant": pc.coalesce(inner["tenant"], outer["tenant"], by_client),
        **{
            name: pc.coalesce(outer[name], inner[name])
            for name in ("trace_id", "parent_span_id", "trace_sampled")
        },
        "x_request_id_hash": pc.coalesce(outer["request_id"], inner["request_id"]),
        "estimated": label_lists(
            {
                "kind": inferred,
                "ending": inferred,
                "response_bytes": is_multiplexed(outer),
                "chunks": inferred & (integers(told, "chunks") >= 0),
                **unsure,
                "outcome": passage.inferred,
                "replica": proxied & ~_share_an_id(paired) & is_known(inner["replica"]),
                "model": is_known(model) & ~is_known(confirmed),
            }
        ),
        "inner_tap": inner["tap"],
        "inner_start": inner["start"],
    }
    return MATCHED_REQUESTS.from_columns(description | times | columns)


def _times(
    paired: Paired, passage: Passage, told: pa.Table, site: Site
) -> tuple[dict[str, Any], dict[str, Flags]]:
    """The hops, and which of them are estimates."""
    outer, inner, proxied = paired.outer, paired.inner, passage.proxied
    hops, stream = split_wait(paired, same_bytes=~proxied), equals(told, "kind", "stream")
    blank = np.where(_is_error(told, passage.outcome), np.nan, 0)
    wait, between, inner_wait = hops.wait + blank, hops.between + blank, hops.inner_wait + blank
    # Time in a replica that failed is not the gateway's.
    retries = np.fmin(passage.retry_ms, np.nan_to_num(between))
    way_in, way_out = transit_ms(paired, "first_byte")
    one_way = site.clocks.synchronised & ~proxied
    wait_start = integers(inner, "request_end")
    wait_end = wait_start + np.round(np.nan_to_num(inner_wait) * MILLISECOND).astype(np.int64)
    has_wait, has_between = ~np.isnan(wait), ~np.isnan(between)
    either_inferred = flags(outer, "inferred") | flags(inner, "inferred")
    unsure_inside = has_wait & (flags(told, "inferred") | hops.doubtful)
    unsure_wait = unsure_inside | (has_wait & proxied & flags(outer, "inferred"))
    times = {
        "client_network_ms": hops.client_network,
        "upload_ms": hops.upload,
        "switch_ms": np.where(proxied, np.nan, between),
        "gateway_ms": np.where(proxied, between - retries, np.nan),
        "cluster_ms": inner_wait + retries,
        "wait_ms": wait,
        "ttft_ms": np.where(stream, wait, np.nan),
        "one_way_in_ms": np.where(one_way, way_in, np.nan),
        "one_way_out_ms": np.where(one_way, way_out, np.nan),
        "clock_offset_ms": np.where(proxied, np.nan, (way_in - way_out) / 2),
        "wait_start": wait_start,
        "wait_end": pa.array(wait_end, mask=~has_wait),
    }
    return times, {
        "client_network_ms": flags(outer, "client_rtt_carried"),
        "switch_ms": has_between & ~proxied & hops.doubtful,
        "gateway_ms": has_between & proxied & (hops.doubtful | either_inferred | ~_share_an_id(paired)),
        "cluster_ms": unsure_inside,
        "wait_ms": unsure_wait,
        "ttft_ms": unsure_wait & stream,
    }


def attempts(legs: pa.Table, whole: pa.Table, amends: Flags) -> Batch:
    """Row i of `whole` is the request of leg i. It is all NULL where that is not known."""
    outcome, inferred = integers(legs, "outcome"), flags(legs, "inferred")
    wait = np.where(
        _is_error(legs, outcome), np.nan, np.maximum(span_ms(legs, "request_end", "first_content"), 0)
    )
    model = pc.coalesce(legs["model"], whole["model"], legs["usual_model"])
    columns = {name: legs[name] for name in MATCHED_ATTEMPTS.types if has_column(legs, name)} | {
        "id": _attempt_ids(legs),
        "request_id": whole["id"],
        "model": model,
        "tenant": pc.coalesce(whole["tenant"], legs["tenant"]),
        **outcome_columns(outcome),
        "upload_ms": np.maximum(span_ms(legs, "start", "request_end"), 0),
        "wait_ms": wait,
        "duration_ms": np.maximum(_end(legs) - integers(legs, "start"), 0) / MILLISECOND,
        "estimated": label_lists(
            {
                "kind": inferred,
                "wait_ms": (inferred | flags(legs, "disturbed")) & ~np.isnan(wait),
                "outcome": flags(legs, "outcome_inferred"),
                "model": is_known(model) & ~is_known(legs["model"]),
            }
        ),
        "amends": amends,
    }
    for name in ("prompt_tokens", "output_tokens"):
        columns[name] = pc.coalesce(legs[name], pc.if_else(is_failure(outcome), None, whole[name]))
    return Batch(MATCHED_ATTEMPTS, MATCHED_ATTEMPTS.from_columns(columns))


def open_attempts(legs: pa.Table) -> Batch:
    copied = ("time", "service", "node", "replica", "version", *(field.name for field in PROGRESS))
    columns = {name: legs[name] for name in copied}
    columns |= {"id": _attempt_ids(legs), "model": pc.coalesce(legs["model"], legs["usual_model"])}
    return Batch(OPEN_ATTEMPTS, OPEN_ATTEMPTS.from_columns(columns))


def _attempt_ids(legs: pa.Table) -> Any:
    """The same at every tap."""
    return mix(flow_hash(legs), integers(legs, "seq"))


def _is_error(table: pa.Table, outcome: Ints) -> Flags:
    """Whether what was timed as first content is an error message. It must not pass for a quick answer."""
    output = equals(table, "kind", "stream") & (~flags(table, "inferred") | (outcome == CUT_OFF))
    error: Flags = is_failure(outcome) & ~output
    return error


def _end(table: pa.Table) -> Ints:
    return np.where(
        equals(table, "ending", *BROKEN_ENDINGS), integers(table, "closed"), integers(table, "end")
    )


def _share_an_id(paired: Paired) -> Flags:
    names = "request_id", "response_id", "trace_id"
    same = [pc.equal(paired.outer[name], paired.inner[name]).fill_null(False).to_numpy() for name in names]
    shared: Flags = np.logical_or.reduce(same)
    return shared


def _taps(paired: Paired) -> pa.Array:
    count = len(paired.both)
    names = pa.concat_arrays([paired.outer["tap"].combine_chunks(), paired.inner["tap"].combine_chunks()])
    positions = np.column_stack([np.arange(count), np.arange(count) + count])
    second = paired.both & pc.not_equal(paired.outer["tap"], paired.inner["tap"]).to_numpy()
    offsets = np.concatenate([[0], (1 + second).cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(
        offsets, names.take(positions[np.column_stack([np.ones(count, bool), second])])
    )
