"""What the rollups, the dashboards, the report and the advice must agree on about a request."""

PARTS = ("client_network", "upload", "switch", "gateway", "storage", "cluster")
"""Their columns NAME_ms add up to wait_ms."""

# gRPC's status 1 is a cancellation, and a client that leaves is no failure.
FAILED = (
    "toFloat32(multiIf("
    "ifNull(status >= 500 OR status = 429 OR grpc_status > 1, false), 1, "
    "ending IN ('stalled', 'unanswered', 'server_closed'), 1, "
    "ending IN ('multiplexed', 'capture_end', 'evicted', 'lost'), NULL, 0))"
)
"""SQL for whether a request failed: 1, 0, or NULL where its end was not seen."""

FAILURES = f"countIf(ifNull({FAILED}, 0) = 1)"
