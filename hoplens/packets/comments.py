"""Comments on the packets that matter. Headers cannot show a request's parts, so those come from its row."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hoplens.packets.find import Slice
from hoplens_collectors.packets.state.packet import ACK, RST, SYN
from hoplens_collectors.packets.wire.summary import Headers, headers_of
from hoplens_schemas.clock import MILLISECOND
from hoplens_sql.analyses import from_to
from hoplens_sql.store import Store

# A row's durations are 32-bit floats, and were perhaps adjusted for loss.
_NEAR_NS = 100_000
_LEGS = """
SELECT id, toUnixTimestamp64Nano(start) AS start_ns, upload_ms,
    wait_ms - ifNull(client_network_ms, 0) AS content_ms
FROM requests WHERE {during}
UNION ALL
SELECT request_id, toUnixTimestamp64Nano(start), upload_ms, upload_ms + wait_ms FROM attempts WHERE {during}
"""

Comments = dict[int, list[str]]


def comments_on(store: Store, slices: Mapping[str, Slice]) -> dict[str, Comments]:
    """For each tap, by the packet's number in its slice."""
    headers = {tap: headers_of(each.frames) for tap, each in slices.items()}
    times = np.concatenate([each.frames.index["time"] for each in slices.values()])
    legs = store.rows(_LEGS.format(during=from_to("start", times.min(), times.max()))) if len(times) else []
    # A leg's times are one tap's. The other taps' copies of its packets are known by their TCP headers.
    by_content: defaultdict[int, dict[str, None]] = defaultdict(dict)
    for tap, each in slices.items():
        for number, text in _parts_of_requests(each.frames.index["time"], headers[tap], legs):
            by_content[int(headers[tap]["content"][number])][text] = None
    comments: dict[str, Comments] = {}
    for tap, each in slices.items():
        own = comments[tap] = defaultdict(list)
        for number in np.flatnonzero(np.isin(headers[tap]["content"], list(by_content))).tolist():
            own[number] += by_content[int(headers[tap]["content"][number])]
        for number in np.flatnonzero(each.resent).tolist():
            own[number].append("Retransmission")
        for number in _refusals(headers[tap]):
            own[number].append("Connection refused")
    return comments


def _parts_of_requests(times: Any, headers: Headers, legs: list[dict[str, Any]]) -> Iterator[tuple[int, str]]:
    carrying = np.flatnonzero(headers["size"] > 0)
    times, flows, senders = times[carrying], headers["flow"][carrying], headers["sender"][carrying]
    for leg in legs:
        first = int(np.searchsorted(times, leg["start_ns"]))
        if first == len(times) or times[first] != leg["start_ns"]:
            continue
        name = "A request" if leg["id"] is None else f"Request {leg['id']}"
        yield int(carrying[first]), f"{name}: first byte"
        for after_ms, asks, what in (
            (leg["upload_ms"], True, "last byte"),
            (leg["content_ms"], False, "first content"),
        ):
            if after_ms is None:
                continue
            due = leg["start_ns"] + round(after_ms * MILLISECOND)
            near = np.arange(*np.searchsorted(times, (due - _NEAR_NS, due + _NEAR_NS)))
            near = near[(flows[near] == flows[first]) & ((senders[near] == senders[first]) == asks)]
            if len(near):
                yield int(carrying[near[abs(times[near] - due).argmin()]]), f"{name}: {what}"


def _refusals(headers: Headers) -> list[int]:
    """The resets that answer a SYN."""
    syns = headers[headers["flags"] & (SYN | ACK) == SYN]
    accepted = headers[headers["flags"] & (SYN | ACK) == SYN | ACK]
    asked = np.setdiff1d(syns["flow"] ^ ((syns["seq"] + 1) & 0xFFFFFFFF), accepted["flow"] ^ accepted["ack"])
    refusals: list[int] = np.flatnonzero(
        (headers["flags"] & RST != 0) & np.isin(headers["flow"] ^ headers["ack"], asked)
    ).tolist()
    return refusals
