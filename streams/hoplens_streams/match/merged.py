"""Two HTTP/2 requests that are sent at once under TLS look like the headers and the body of one.

Such a leg waits together with its two halves, and the legs inside the gateway decide between them.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from hoplens_schemas.jit import kernel
from hoplens_schemas.records.legs import LEGS
from hoplens_streams.columns import equals, integers, joined, rows_where, with_columns
from hoplens_streams.match.legs import FIRST_HALF, MERGED, RELAYED, SECOND_HALF, legs_of
from hoplens_streams.match.memory import Names, Records
from hoplens_streams.match.outcome import UNKNOWN, payload_bytes
from hoplens_streams.runs import order_by

_BODILESS_BYTES = 100
_OF_THE_ANSWER = (
    *("first_byte", "first_content", "content_offset", "last_content", "chunks", "response_payload_bytes"),
    *("inter_chunk_mean_ms", "inter_chunk_stddev_ms", "inter_chunk_max_ms"),
)


def with_halves(rows: pa.Table, names: Names) -> tuple[pa.Table, Records]:
    """The rows and their legs in order of time, each merged one followed by its halves."""
    legs = legs_of(rows, names)
    doubtful = (integers(rows, "lead_bytes") > 0) & ~equals(rows, "role", "cluster")
    if doubtful.any():
        legs["part"][doubtful] = MERGED
        whole = rows_where(rows, doubtful)
        first = integers(whole, "lead_bytes")
        halves = pa.concat_tables(
            [
                _half(whole, "start", first),
                _half(whole, "request_end", payload_bytes(whole, "request") - first),
            ]
        )
        more = legs_of(halves, names)
        more["part"] = np.repeat([FIRST_HALF, SECOND_HALF], len(whole))
        more["order"] = np.tile(legs["order"][doubtful], 2)
        rows, legs = pa.concat_tables([rows, halves]), joined(legs, more)
    order = order_by(legs["time"], legs["order"], legs["part"])
    return rows.take(order), legs.take(order)


def _half(whole: pa.Table, sent: str, size: np.ndarray) -> pa.Table:
    framing = (integers(whole, "request_bytes") - payload_bytes(whole, "request")) // 2
    alike = {"ending": "multiplexed", "multiplexed": True, "outcome": UNKNOWN}
    alike |= {"brief": False, "response_bytes": 0, "chunk_times_us": [], **dict.fromkeys(_OF_THE_ANSWER)}
    columns = {name: pa.repeat(pa.scalar(v, whole[name].type), len(whole)) for name, v in alike.items()}
    columns["kind"] = pa.array(np.where(size <= _BODILESS_BYTES, "probe", "unknown"))
    columns |= dict.fromkeys(("start", "request_end", "end"), whole[sent])
    return LEGS.conform(
        with_columns(whole, **columns, request_payload_bytes=size, request_bytes=size + framing)
    )


@kernel
def settle(legs: Any, at: int) -> None:
    """This leg has proved real. If it is merged its halves are dropped, and if it is a half the whole."""
    part = legs[at].part
    if part != 0:
        first = at - (part - MERGED)
        for leg in legs[first : first + SECOND_HALF]:
            leg.fate = RELAYED if (leg.part == MERGED) != (part == MERGED) else leg.fate
            leg.part = 0
