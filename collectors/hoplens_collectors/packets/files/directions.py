"""Finds how far apart the clocks are of two files that each hold one direction, as an optical tap's do.

An acknowledgement cannot pass the tap before its data. Where the files say that it does, their clocks
differ. That bounds the difference only to within a round trip, so the tap is taken to be next to the servers.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.state.packet import ACK, FIN, SYN, TCP
from hoplens_collectors.packets.wire.summary import Headers, headers_of
from hoplens_schemas.clock import MICROSECOND

_SERVER_RTT_NS = 50 * MICROSECOND
# Not the very least, since the tap may have lost a first copy.
_LEAST_QUANTILE = 0.02


def clock_leads(heads: Mapping[str, Frames], beginning: Callable[[str], Frames]) -> dict[str, int]:
    """For the files from the servers' side, how far their clock is ahead. Empty if nothing says that it is.

    `heads` has each file's first frames, the earliest file first.
    """
    one_way = {path: tcp for path, head in heads.items() if _is_one_way(tcp := _tcp(headers_of(head)))}
    if len(one_way) < 2:
        return {}
    first = next(iter(one_way.values()))
    sources, destinations = _endpoints(first, "source"), _endpoints(first, "destination")
    back = [
        path
        for path, tcp in one_way.items()
        if len(_endpoints(tcp, "source") & destinations) + len(_endpoints(tcp, "destination") & sources)
        > len(_endpoints(tcp, "source") & sources) + len(_endpoints(tcp, "destination") & destinations)
    ]
    forth = [path for path in one_way if path not in back]
    if not back:
        return {}
    asking, answering = (forth, back) if _is_from_clients(first) else (back, forth)
    requests, answers = beginning(asking[0]), beginning(answering[0])
    to_server, to_client = _least_to_ack(requests, answers), _least_to_ack(answers, requests)
    if to_server is None or to_client is None or min(to_server, to_client) >= 0:
        return {}
    return dict.fromkeys(answering, to_server - min(max(to_server + to_client, 0) // 2, _SERVER_RTT_NS))


def _tcp(headers: Headers) -> Headers:
    return headers.compress(headers["transport"] == TCP)


def _is_one_way(tcp: Headers) -> bool:
    return len(tcp) > 0 and len(np.unique(tcp["sender"])) == len(np.unique(tcp["flow"]))


def _endpoints(tcp: Headers, end: str) -> set[Any]:
    return set(tcp[[end, f"{end}_port"]].tolist())


def _is_from_clients(tcp: Headers) -> bool:
    syns = tcp["flags"][tcp["flags"] & SYN != 0]
    votes = syns & ACK == 0 if len(syns) else tcp["destination_port"] < tcp["source_port"]
    return bool(votes.mean() >= 0.5)


def _least_to_ack(sent: Frames, answers: Frames) -> int | None:
    """The least time from a segment in one file to its acknowledgement in the other."""
    data, acks = headers_of(sent), headers_of(answers)
    sizes = data["size"] + (data["flags"] & (SYN | FIN) != 0)
    sending, acking = (data["transport"] == TCP) & (sizes > 0), acks["flags"] & ACK != 0
    ends = (data["flow"] ^ ((data["seq"] + sizes) & 0xFFFFFFFF))[sending]
    _, here, there = np.intersect1d(ends, (acks["flow"] ^ acks["ack"])[acking], return_indices=True)
    waits = answers.index["time"][acking][there] - sent.index["time"][sending][here]
    return int(np.quantile(waits, _LEAST_QUANTILE, method="lower")) if len(waits) else None
