"""What a worker shows at /metrics. Work that is replayed after a crash counts again."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Counter, Gauge

ROWS_IN = Counter("hoplens_worker_rows_in", "Rows that a router or a stage took", ["stage", "record"])
ROWS_OUT = Counter("hoplens_worker_rows_out", "Rows that a stage gave", ["stage", "record"])
ROWS_STORED = Counter("hoplens_worker_rows_stored", "Rows that ClickHouse confirmed", ["record"])
EVENTS = Counter("hoplens_worker_events", "Rows that were late or dropped, by cause", ["stage", "event"])
SECONDS = Counter("hoplens_worker_stage_seconds", "CPU time of each task", ["stage", "partition"])
REPEATS = Counter("hoplens_worker_repeated_messages", "Messages dropped as repeats", ["stage"])
DEAD_LETTERS = Counter("hoplens_worker_dead_letters", "Messages sent to the dead-letter topic", ["stage"])
GAPS = Counter("hoplens_worker_gap_messages", "Messages that never arrived", ["cause"])
REFETCHED = Counter("hoplens_worker_refetched_messages", "Messages read to catch up from a checkpoint")
RETRIES = Counter("hoplens_worker_store_retries", "Requests to ClickHouse that failed and were repeated")
CHECKPOINTS = Counter("hoplens_worker_checkpoints", "Checkpoints written, one for each partition")
CHECKPOINT_BYTES = Gauge("hoplens_worker_checkpoint_bytes", "Size of the last checkpoint", ["partition"])
LAG = Gauge("hoplens_worker_lag_messages", "Unread messages in this worker's partitions", ["topic"])
WATERMARK_LAG = Gauge("hoplens_worker_watermark_lag_seconds", "How far live results lag, at the coordinator")
SOURCES = Gauge("hoplens_worker_sources", "Collectors that results wait for", ["timeline"])
PARTITIONS = Gauge("hoplens_worker_partitions", "Partitions that this worker holds")
BUFFERED = Gauge("hoplens_worker_buffered_bytes", "Results that wait to be written", ["to"]).labels("store")


@contextmanager
def timed(stage: str, partition: int) -> Iterator[None]:
    began_s = time.thread_time()
    yield
    SECONDS.labels(stage, partition).inc(time.thread_time() - began_s)
