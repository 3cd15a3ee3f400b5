"""Pieces of SQL that the rollups, the dashboards, the report and the advice must agree on."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa

PARTS = ("client_network", "upload", "switch", "gateway", "storage", "cluster")
"""Their columns NAME_ms add up to wait_ms."""

FAILURES = "countIf(ifNull(failed, false))"
UNKNOWNS = "countIf(isNull(failed))"

ANSWERED = "(isNotNull(wait_ms) AND NOT ifNull(failed, false) AND ifNull(outcome, '') != 'client_error')"
"""The requests or attempts whose times count as latency. An error comes fast, and is no quick answer."""


def answered(table: "pa.Table") -> Any:
    """`ANSWERED` for rows that are not read from the store, as an array of flags."""
    wrong = table["outcome"].to_numpy() == "client_error"
    return table["wait_ms"].is_valid().to_numpy() & ~table["failed"].fill_null(False).to_numpy() & ~wrong


def between(column: str, start_ns: int, end_ns: int) -> str:
    """SQL for a time from the start up to, but not including, the end."""
    start, end = (f"fromUnixTimestamp64Nano(toInt64({time:d}))" for time in (start_ns, end_ns))
    return f"{column} >= {start} AND {column} < {end}"


def within(column: str, spans: Iterable[tuple[int, int]]) -> str:
    """SQL for a time that is `between` the ends of any of these spans."""
    merged: list[list[int]] = []
    for start_ns, end_ns in sorted(spans):
        if merged and start_ns <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end_ns)
        else:
            merged.append([start_ns, end_ns])
    return f"({' OR '.join(between(column, *span) for span in merged)})"


def if_answered(column: str) -> str:
    return f"if({ANSWERED}, {column}, NULL)"
