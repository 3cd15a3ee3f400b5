"""Turning reports into numbered messages."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from hoplens_collectors.publish import metrics
from hoplens_collectors.publish.outlet import FileOutlet, Letter, Outlet
from hoplens_schemas import topics, wire
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.site.worker import Worker

log = logging.getLogger(__name__)


class Publisher:
    """One source of messages. Use it from one thread."""

    def __init__(self, source: str, outlet: Outlet, labels: Mapping[str, str]) -> None:
        self.source = source
        self._outlet = outlet
        self._labels = labels
        self._sequence = 0
        self.watermark_ns = BEGINNING

    def publish(self, report: Report) -> None:
        """Send a report's rows, then its watermark. A live source never waits here for Kafka."""
        pieces = [Batch(b.record, table) for b in report.batches for table in topics.cut(b.table)]
        watermark_ns = max(self.watermark_ns, report.watermark_ns)
        letters = []
        sent_ns = self.watermark_ns
        for piece in pieces:
            # The report's own rows may be older than its watermark, so only the last piece carries it.
            promise_ns = watermark_ns if piece is pieces[-1] else self.watermark_ns
            if letter := self._letter(piece, promise_ns):
                letters.append(letter)
                sent_ns = promise_ns
        if sent_ns < watermark_ns and (letter := self._letter(None, watermark_ns)):
            letters.append(letter)
        self.watermark_ns = watermark_ns
        if letters:
            self._outlet.send(letters)

    def start_over(self) -> None:
        """End this source, and go on as a new one that has promised nothing, as after a restart."""
        self.publish(Report((), END))
        self.source = f"{self.source.rpartition('@')[0]}@{secrets.token_hex(8)}"
        self._sequence, self.watermark_ns = 0, BEGINNING

    def problem(self) -> str | None:
        """Why rows are not getting out, for /healthz."""
        return self._outlet.problem()

    def _letter(self, batch: Batch | None, watermark_ns: int) -> Letter | None:
        value = wire.encode(wire.Message(self.source, self._sequence, watermark_ns, batch, self._labels))
        topic, rows = topics.WATERMARKS, 0
        if batch is not None:
            if batch.record.topic is None:
                raise ValueError(f"{batch.record.name} has no topic, so collectors cannot publish it")
            topic, rows = batch.record.topic, len(batch.table)
            if len(value) > topics.MAX_MESSAGE_BYTES:
                log.warning("dropped a row of %s that takes %d bytes", batch.record.name, len(value))
                metrics.DROPPED.labels("oversized").inc(rows)
                return None
            metrics.ROWS_OUT.labels(batch.record.name).inc(rows)
        self._sequence += 1
        return Letter(topic, self.source, time.time_ns(), rows, value)


@contextmanager
def open_publisher(
    source: str,
    *,
    kafka: str | None,
    out: Path | None,
    settings: Worker | None = None,
    stop: threading.Event | None = None,
    recording: str | None = None,
    labels: Mapping[str, str] | None = None,
) -> Iterator[Publisher]:
    """Publish as `source`, such as "host/gpu-7", to the file `out` if it is given, else to Kafka.

    Leaving the block without an error announces the source's end, and waits until all is delivered.
    Once `stop` is set that wait is short, and the rest stays in the spool for the next run.

    A source that reads files names them in `recording`. It then waits for Kafka instead of spooling, and
    workers drop whatever an earlier run under that name has already sent.
    """
    outlet: Outlet
    if out is not None:
        outlet = FileOutlet(out)
    elif kafka:
        from hoplens_collectors.publish.sender import Sender

        outlet = Sender(kafka, settings or Worker(), stop or threading.Event(), spools=recording is None)
    else:
        raise InputError("give --kafka ADDR or --out FILE")
    all_labels = dict(labels or {})
    if recording is not None:
        all_labels["recorded"] = "true"
    elif "taps" in all_labels:
        # Workers tell by it which collector takes the place of one that has gone.
        all_labels["host"] = socket.gethostname()
    publisher = Publisher(f"{source}@{recording or secrets.token_hex(8)}", outlet, all_labels)
    try:
        yield publisher
        # A recording that was interrupted has not ended: its next run goes on from here.
        if recording is None or not (stop and stop.is_set()):
            publisher.publish(Report((), END))
    finally:
        outlet.close()
