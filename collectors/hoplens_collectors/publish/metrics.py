"""What every collector shows at /metrics."""

from prometheus_client import Counter, Gauge

ROWS_OUT = Counter("hoplens_collector_rows_out", "Rows handed to Kafka or to the file", ["record"])
DROPPED = Counter(
    "hoplens_collector_dropped_rows",
    "Rows given up: spool_full, spool_failed, oversized or killed",
    ["reason"],
)
SPOOL_BYTES = Gauge("hoplens_collector_spool_bytes", "Size of the spool on disk")
LAG = Gauge("hoplens_collector_lag_seconds", "Age of the oldest message that Kafka has not confirmed")
