"""Pieces of SQL that the rollups, the dashboards, the report and the advice must agree on."""

from hoplens_schemas.records.flow_fields import FAILED_ENDINGS, UNSEEN_ENDINGS

PARTS = ("client_network", "upload", "switch", "gateway", "storage", "cluster")
"""Their columns NAME_ms add up to wait_ms."""

# gRPC's status 1 is a cancellation, and a client that leaves is no failure.
FAILED = (
    "toFloat32(multiIf("
    "ifNull(status >= 500 OR status = 429 OR grpc_status > 1, false), 1, "
    f"ending IN {FAILED_ENDINGS}, 1, ending IN {UNSEEN_ENDINGS}, NULL, 0))"
)
"""SQL for whether a request failed: 1, 0, or NULL where its end was not seen."""

FAILURES = f"countIf(ifNull({FAILED}, 0) = 1)"


def between(column: str, start_ns: int, end_ns: int) -> str:
    """SQL for a time from the start up to, but not including, the end."""
    start, end = (f"fromUnixTimestamp64Nano(toInt64({time:d}))" for time in (start_ns, end_ns))
    return f"{column} >= {start} AND {column} < {end}"
