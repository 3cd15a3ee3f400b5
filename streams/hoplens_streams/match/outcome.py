"""Decides what a client got: first from one leg, then from both legs of a gateway."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.outcomes import FAILED
from hoplens_schemas.records.flow_fields import UNSEEN_ENDINGS
from hoplens_streams.columns import NO_TIME, equals, flags, floats, integers, span_ms
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.match.memory import Flags, Ints, Memory, Names
from hoplens_streams.match.usual import TINY_BYTES, Answer, Usual, compare
from hoplens_streams.runs import order_by
from hoplens_streams.stage import State

_NAMES = pa.array(list(FAILED))
_FAILED = pa.array(list(FAILED.values()))
OK, CLIENT_ERROR, CLIENT_LEFT, REJECTED, SERVER_ERROR, CUT_OFF, REFUSED, TIMEOUT, UNKNOWN = (
    list(FAILED).index(name)
    for name in (
        "ok", "client_error", "client_left", "rejected", "server_error", "cut_off", "refused", "timeout",
        "unknown",
    )
)  # fmt: skip
_IS_FAILURE = np.array([bool(failed) for failed in FAILED.values()])
_UNSAID = -1

_BY_STATUS = np.full(1000, _UNSAID)
_BY_STATUS[400:500], _BY_STATUS[500:600] = CLIENT_ERROR, SERVER_ERROR
_BY_STATUS[[408, 429, 504]] = TIMEOUT, REJECTED, TIMEOUT
_BY_GRPC_STATUS = np.full(257, CLIENT_ERROR)
_BY_GRPC_STATUS[[0, -1]] = _UNSAID
_BY_GRPC_STATUS[[1, 4, 8]] = CLIENT_LEFT, TIMEOUT, REJECTED
# UNKNOWN, ABORTED, INTERNAL, UNAVAILABLE and DATA_LOSS.
_BY_GRPC_STATUS[[2, 10, 13, 14, 15]] = SERVER_ERROR

BROKEN_ENDINGS = ("client_left", "server_closed", "stalled", "unanswered", "refused", "unreachable")
"""Such a request is over when it is reported, not at its last byte."""
_STALL_MS = 5_000


def outcome_columns(codes: Ints) -> dict[str, pa.Array]:
    return {"outcome": _NAMES.take(codes), "failed": _FAILED.take(codes)}


def is_failure(codes: Ints) -> Flags:
    return _IS_FAILURE[codes]


def is_multiplexed(table: pa.Table) -> Flags:
    return flags(table, "multiplexed") | equals(table, "ending", "multiplexed")


def payload_bytes(table: pa.Table, side: str) -> Ints:
    """The size of the request or response, without what TLS adds where the tap gave that."""
    bare = integers(table, f"{side}_payload_bytes")
    return np.where(bare >= 0, bare, integers(table, f"{side}_bytes"))


class Verdicts(NamedTuple):
    legs: dict[str, Any]
    """Columns of `legs`."""
    open_models: pa.Array
    open_direct: Flags


class Judge:
    """Judges each leg by its text, else by its shape beside the other answers of its endpoint."""

    def __init__(self, counters: Counter[str]) -> None:
        self._memory = Memory("usual", Usual, counters)
        self._models = Names()

    def judge(self, legs: pa.Table, time: Ints, both: Flags, still_open: pa.Table) -> Verdicts:
        """`legs` are exchanges with the column `closed`, and `still_open` are `request_progress` rows."""
        said, count = _said(legs), len(legs)
        answers = np.zeros(count + len(still_open), Answer.dtype)
        answers["time"] = np.concatenate([time, integers(still_open, "time")])
        answers["direct"][:count] = both & (integers(legs, "request_bytes") > 0)
        _describe(answers[:count], legs, said)
        shared = ["server_ip", "server_port", "seq", "start", "tap", "model"]
        rows = pa.concat_tables([legs.select(shared), still_open.select(shared)])
        keys = mix(hash_text(rows["server_ip"]), integers(rows, "server_port")).view(np.int64)
        (answers["place"],) = self._memory.places(keys)
        answers["model"] = self._models.hashes(rows["model"])
        ties = mix(integers(rows, "seq"), integers(rows, "start"), hash_text(rows["tap"]))
        order = order_by(answers["time"], ties)
        ordered = answers.take(order)
        compare(ordered, self._memory.records)
        answers = ordered.take(np.argsort(order))
        done, models = answers[:count], self._models.texts(answers["model"])
        outcome = _decide(legs, said, done)
        columns = {
            "outcome": outcome,
            "outcome_inferred": (said == _UNSAID) & flags(legs, "inferred") & (outcome != REFUSED),
            "brief": done["brief"].copy(),
            "direct": done["direct"].copy(),
            "usual_model": models[:count],
        }
        return Verdicts(columns, models[count:], answers["direct"][count:])

    def forget(self, watermark_ns: int) -> None:
        if self._memory.forget(watermark_ns):
            self._models.keep(self._memory.records["model"]["name"])

    def save(self) -> dict[str, pa.Table]:
        return self._memory.save() | self._models.save()

    def restore(self, state: State) -> None:
        self._memory.restore(state)
        self._models.restore(state)


def _said(legs: pa.Table) -> Ints:
    """What clear text says has gone wrong."""
    said = _BY_STATUS[np.clip(integers(legs, "status"), 0, len(_BY_STATUS) - 1)]
    said = np.where(said == _UNSAID, _BY_GRPC_STATUS[integers(legs, "grpc_status")], said)
    # vLLM gives the code 400 to any exception in a stream, so a 4xx there is not the client's mistake.
    in_body = np.where(integers(legs, "error_status") == 429, REJECTED, SERVER_ERROR)
    return np.where((said == _UNSAID) & flags(legs, "error_in_body"), in_body, said)


def _describe(answers: NDArray[np.void], legs: pa.Table, said: Ints) -> None:
    output = integers(legs, "first_content") != NO_TIME
    fit = (said == _UNSAID) & ~equals(legs, "kind", "probe")
    answers["client"] = hash_text(legs["client_ip"]).view(np.int64)
    answers["prompt"], answers["size"] = payload_bytes(legs, "request"), payload_bytes(legs, "response")
    answers["wait_ms"] = np.where(
        output, span_ms(legs, "request_end", "first_content"), span_ms(legs, "request_end", "closed")
    )
    answers["body_ms"] = np.nan_to_num(span_ms(legs, "first_byte", "end"))
    answers["stream"] = equals(legs, "kind", "stream")
    answers["whole"] = fit & output & equals(legs, "ending", "complete", "quiet") & ~is_multiplexed(legs)
    answers["by_shape"] = answers["whole"] & _is_unread(legs)
    answers["abandoned"] = fit & ~output & equals(legs, "ending", "client_left", "server_closed")


def _is_unread(legs: pa.Table) -> Flags:
    return flags(legs, "inferred") & (integers(legs, "status") < 0)


def _decide(legs: pa.Table, said: Ints, answers: NDArray[np.void]) -> Ints:
    overdue = answers["wait_ms"] > answers["patience_ms"]
    output = integers(legs, "first_content") != NO_TIME
    stalled = span_ms(legs, "last_content", "closed") > np.maximum(answers["patience_ms"], _STALL_MS)
    left, dropped = equals(legs, "ending", "client_left"), equals(legs, "ending", "server_closed")
    # gRPC calls it cancelled whether the caller lost interest or its own timer ran out.
    left |= said == CLIENT_LEFT
    rules = (
        (left & ~output & overdue, TIMEOUT),
        (said != _UNSAID, said),
        (equals(legs, "ending", "refused", "unreachable"), REFUSED),
        (equals(legs, "ending", "unanswered") | (answers["abandoned"] & overdue), TIMEOUT),
        (dropped & (integers(legs, "response_bytes") == 0), SERVER_ERROR),
        (dropped | equals(legs, "ending", "stalled", "truncated"), CUT_OFF),
        (left & stalled & answers["stream"] & ~is_multiplexed(legs), CUT_OFF),
        (left, CLIENT_LEFT),
        (equals(legs, "ending", *UNSEEN_ENDINGS) | is_multiplexed(legs), UNKNOWN),
        (~_is_unread(legs) | equals(legs, "kind", "probe"), OK),
        (answers["brief"] & overdue, TIMEOUT),
        (answers["erred"], SERVER_ERROR),
        (answers["brief"] | ~output | (answers["size"] <= TINY_BYTES), UNKNOWN),
    )
    return _first_that_applies(rules, OK)


def _first_that_applies(rules: Sequence[tuple[Flags, Ints | int]], otherwise: Ints | int) -> Ints:
    return np.select([applies for applies, _ in rules], [outcome for _, outcome in rules], otherwise)


def through_gateway(outer: pa.Table, inner: pa.Table) -> tuple[Ints, Flags]:
    """The outcome of requests whose last attempt is known, and whether it is inferred."""
    outside, inside = integers(outer, "outcome"), integers(inner, "outcome")
    unsure_outside = flags(outer, "outcome_inferred") | (outside == UNKNOWN)
    silent = integers(inner, "first_content") == NO_TIME
    answered = ~equals(outer, "ending", *BROKEN_ENDINGS) & (integers(outer, "first_byte") != NO_TIME)
    # Of an encrypted answer from a gateway that got none, only this much can be told.
    own_answer = answered & (integers(inner, "response_bytes") == 0)
    gave_up = (inside == CLIENT_LEFT) & silent & ~is_multiplexed(outer)
    waited = span_ms(inner, "start", "closed") > 1000
    delivered = payload_bytes(outer, "response") >= 0.9 * payload_bytes(inner, "response")
    rules = (
        # A gateway may end a stream in good order after its replica has broken it off.
        ((outside == OK) & (inside == CUT_OFF) & ~flags(inner, "outcome_inferred"), CUT_OFF),
        (~unsure_outside | (inside == UNKNOWN), outside),
        (gave_up & (outside == TIMEOUT), TIMEOUT),
        # The gateway closed both legs.
        ((inside == CLIENT_LEFT) & equals(outer, "ending", "server_closed"), outside),
        (gave_up & own_answer & waited, TIMEOUT),
        (equals(inner, "ending", "unreachable"), TIMEOUT),
        (inside == REFUSED, SERVER_ERROR),
        ((inside == OK) & ~answered & ~delivered & ~is_multiplexed(outer), outside),
    )
    outcome = _first_that_applies(rules, inside)
    return outcome, unsure_outside | (outcome != outside)


def of_attempt(legs: pa.Table, requests: pa.Table, last: Flags, retried: Flags) -> tuple[Ints, Flags]:
    """The same for attempts. Row i of `requests` is the request of attempt i."""
    own = integers(legs, "outcome")
    whole = pc.index_in(requests["outcome"], _NAMES).fill_null(UNKNOWN).to_numpy()
    inferred = flags(legs, "outcome_inferred")
    own_share = 2 * span_ms(legs, "start", "closed") >= floats(requests, "duration_ms")
    given_up = (own == CLIENT_LEFT) & (integers(legs, "first_content") == NO_TIME)
    timed_out = given_up & (retried | (last & (whole == TIMEOUT) & own_share))
    unread = (own == UNKNOWN) | (inferred & (integers(requests, "status") > 0) & (own != CLIENT_LEFT))
    outcome = np.select(
        [timed_out, retried & (own == UNKNOWN), last & unread], [TIMEOUT, SERVER_ERROR, whole], own
    )
    return outcome, inferred | (outcome != own)
