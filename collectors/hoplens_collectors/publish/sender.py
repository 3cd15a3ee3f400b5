"""Delivering messages to Kafka from a thread of their own."""

import logging
import threading
import time
from functools import partial
from pathlib import Path

from confluent_kafka import KafkaError, KafkaException, Producer

from hoplens_collectors.publish import metrics
from hoplens_collectors.publish.outlet import Letter
from hoplens_collectors.publish.spool import Spool
from hoplens_schemas import topics
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.errors import InputError, UnreachableError
from hoplens_schemas.kafka import Kafka, create_topics
from hoplens_schemas.site.worker import Worker

_MEMORY_BYTES = 4 << 20
_ATTEMPT_S = 4
_PATIENCE_S = 300
"""How long a collector that has nothing more to read waits for Kafka to come back."""
_NO_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION)

log = logging.getLogger(__name__)


class Sender:
    """Sends each message until Kafka confirms it. A repeat is harmless, since workers drop it.

    With `spools`, what cannot be sent goes to disk and `send` never waits. Without, `send` waits.
    """

    def __init__(self, address: str, settings: Worker, stop: threading.Event, *, spools: bool) -> None:
        self._kafka = Kafka.at(address)
        self._settings = settings
        self._stop = stop
        self._spools = spools
        self._spool = Spool(self._kafka.address)
        self._changed = threading.Condition()
        self._waiting: list[Letter] = []
        self._waiting_bytes = 0
        self._rows_in_memory = 0
        self._closing = self._abandoned = False
        self._topics: set[str] = set()
        self._unsent = False
        self._problem: str | None = None
        self._delivered_at = time.monotonic()
        try:
            self._prepare({topics.WATERMARKS})
        except InputError as error:
            # An address that has worked before is not a wrong one.
            if not (isinstance(error, UnreachableError) and self._spool.was_reached):
                self._spool.close()
                raise
            self._note(str(error))
        self._producer = Producer(
            self._kafka.settings()
            | {
                "acks": "all",
                "compression.type": "zstd",
                "max.in.flight": 1,
                "message.max.bytes": topics.MAX_MESSAGE_BYTES + 40_000,
                "message.timeout.ms": _ATTEMPT_S * 1000,
                "partitioner": "murmur2_random",
            }
        )
        self._thread = threading.Thread(target=self._run, name="kafka-sender", daemon=True)
        self._thread.start()

    def send(self, letters: list[Letter]) -> None:
        with self._changed:
            while not self._spools and self._waiting_bytes > _MEMORY_BYTES and not self._out_of_patience():
                self._changed.wait(0.2)
            if not self._thread.is_alive():
                raise RuntimeError("the thread that sends to Kafka has ended")
            if not self._spools and self._waiting_bytes > _MEMORY_BYTES and not self._stop.is_set():
                raise self._gave_up()
            self._waiting += letters
            self._waiting_bytes += sum(len(letter.value) for letter in letters)
            self._tally(_rows(letters))
            if self._spools and self._waiting_bytes > _MEMORY_BYTES:
                self._to_spool(self._take())
            self._changed.notify_all()

    def problem(self) -> str | None:
        return self._problem

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        while self._thread.is_alive() and not self._out_of_patience():
            self._thread.join(0.2)
        self._thread.join(0 if self._problem else _ATTEMPT_S)
        self._abandoned = True
        self._thread.join()
        self._spool.close()
        if self._spools and self._spool:
            log.warning("rows that Kafka has not taken stay in %s for the next run", self._spool.folder)
        elif self._unsent and not self._stop.is_set():
            raise self._gave_up()

    def _out_of_patience(self) -> bool:
        stuck = self._problem is not None and time.monotonic() - self._delivered_at > _PATIENCE_S
        return stuck or self._stop.is_set() or not self._thread.is_alive()

    def _gave_up(self) -> InputError:
        return InputError(f"{self._problem}. Run the same command again: nothing will be counted twice")

    def _prepare(self, names: set[str], timeout_s: float = 10) -> None:
        """Make topics as they are first used, since the account may have no right to any others."""
        partitions = dict.fromkeys(sorted(names), self._settings.partitions)
        create_topics(self._kafka.reach(timeout_s), partitions, self._settings)
        self._spool.note_reached()
        self._topics |= names

    def _take(self) -> list[Letter]:
        letters, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._changed.notify_all()
        return letters

    def _run(self) -> None:
        segment: Path | None = None
        letters: list[Letter] = []
        while not self._abandoned:
            if not letters:
                if segment is not None:
                    self._spool.remove(segment)
                segment, letters = self._next()
                if segment is None and not letters:
                    return
            tried, letters = letters, self._deliver(letters)
            if segment is None:
                self._tally(_rows(letters) - _rows(tried))
            if letters and self._spools:
                self._spill([] if segment else letters)
                letters = letters if segment else []
        self._unsent = bool(letters or self._waiting)
        if segment is not None and not letters:
            self._spool.remove(segment)
        if self._spools:
            self._spill([])

    def _next(self) -> tuple[Path | None, list[Letter]]:
        """The oldest messages, and the segment that holds them. None of either means that all is sent."""
        with self._changed:
            metrics.LAG.set(0)
            while not (self._spools and self._spool):
                if self._waiting or self._closing:
                    return None, self._take()
                self._changed.wait()
        return self._spool.oldest() or self._next()

    def _spill(self, failed: list[Letter]) -> None:
        with self._changed:
            waiting = self._take()
        for letters in filter(None, (failed, waiting)):
            self._to_spool(letters)

    def _to_spool(self, letters: list[Letter]) -> None:
        self._spool.add(letters)
        self._tally(-_rows(letters))

    def _tally(self, rows: int) -> None:
        # A source that does not spool reads files, and its next run sends them again.
        if self._spools and rows:
            with self._changed:
                self._rows_in_memory += rows
                self._spool.note_in_memory(self._rows_in_memory)

    def _deliver(self, letters: list[Letter]) -> list[Letter]:
        """Try once, and return what Kafka has not confirmed."""
        outcomes: dict[int, KafkaError | None] = {}
        try:
            if new := {letter.topic for letter in letters} - self._topics:
                self._prepare(new, _ATTEMPT_S)
            for index, letter in enumerate(letters):
                age_ms = max(0, time.time_ns() - letter.created_ns) // MILLISECOND
                self._producer.produce(
                    letter.topic,
                    letter.value,
                    key=letter.source.encode(),
                    headers=[(topics.AGE_HEADER, b"%d" % age_ms)],
                    on_delivery=partial(_note_outcome, outcomes, index),
                )
        except (InputError, KafkaException, BufferError) as error:
            self._topics.clear()
            self._note(str(error))
            time.sleep(0.5)
        while self._producer.flush(0.2) and not self._abandoned:
            metrics.LAG.set((time.time_ns() - letters[0].created_ns) / SECOND)
        return self._settle(letters, outcomes)

    def _settle(self, letters: list[Letter], outcomes: dict[int, KafkaError | None]) -> list[Letter]:
        left = []
        for index, letter in enumerate(letters):
            error = outcomes.get(index)
            if index not in outcomes:
                left.append(letter)
            elif error is None:
                self._delivered_at = time.monotonic()
            elif error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
                log.warning("%s refuses a message of %d bytes; dropped it", letter.topic, len(letter.value))
                metrics.DROPPED.labels("oversized").inc(letter.rows)
            else:
                if error.code() in _NO_TOPIC:
                    self._topics.discard(letter.topic)
                self._note(f"Kafka at {self._kafka.address} is not taking messages: {error.str()}")
                left.append(letter)
        if left:
            time.sleep(0.2)
        elif self._problem is not None:
            log.info("Kafka at %s is taking messages again", self._kafka.address)
            self._problem = None
        return left

    def _note(self, problem: str) -> None:
        if self._problem is None:
            log.warning("%s. %s", problem, f"Spooling to {self._spool.folder}" if self._spools else "Waiting")
        self._problem = problem


def _rows(letters: list[Letter]) -> int:
    return sum(letter.rows for letter in letters)


def _note_outcome(
    outcomes: dict[int, KafkaError | None], index: int, error: KafkaError | None, _message: object
) -> None:
    outcomes[index] = error
