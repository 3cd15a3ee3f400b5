"""Cuts slices while capturing: for each incident that opens, and for each request that someone asks for."""

import json
import logging
import time
from collections.abc import Iterator
from datetime import datetime

from confluent_kafka import OFFSET_END, Consumer, KafkaError, Message, TopicPartition

from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.slices.cut import Allowance, Cut
from hoplens_collectors.packets.slices.wanted import Wanted, wanted_for
from hoplens_schemas import topics
from hoplens_schemas.clock import MICROSECOND
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.record import Batch
from hoplens_schemas.site import Site

log = logging.getLogger(__name__)

MAX_WAITING = 256
_TURN_S = 0.02


class Slicer:
    """It reads both topics from their ends and in no group, since every collector needs every message."""

    def __init__(self, kafka: Kafka, site: Site, taps: list[str]) -> None:
        self._site = site
        self._consumer = Consumer(
            kafka.settings() | {"group.id": "hoplens.packets", "enable.auto.commit": False}
        )
        self._consumer.assign(
            [TopicPartition(name, 0, OFFSET_END) for name in (topics.INCIDENTS, topics.SLICE_REQUESTS)]
        )
        self._allowances = {tap: Allowance(tap, site.capture.slices_mb_per_day) for tap in taps}
        self._waiting: dict[str, list[Wanted]] = {tap: [] for tap in taps}
        self._cutting: dict[str, tuple[Cut, Iterator[None]]] = {}
        self._warned = False

    def listen(self) -> None:
        for message in self._consumer.consume(MAX_WAITING, 0):
            if error := message.error():
                self._note(error)
                continue
            try:
                for tap, waiting in self._waiting.items():
                    waiting += filter(None, [self._wanted(message, tap)])
            except (ValueError, KeyError, TypeError, OverflowError) as problem:
                log.warning("%s: skipped a message that is not understood: %r", message.topic(), problem)

    def work(self, collector: PacketCollector, now_ns: int) -> list[Batch]:
        """Cut for a moment, so that no frames are lost meanwhile. `now_ns` is the tap's watermark."""
        tap, deadline, batches = collector.tap, time.monotonic() + _TURN_S, []
        waiting, allowance = self._waiting[tap], self._allowances[tap]
        while len(waiting) > MAX_WAITING:
            cut = Cut(waiting.pop(0), 0)
            cut.reasons.append(f"over {MAX_WAITING} slices were waiting to be cut")
            batches += allowance.rows(cut, now_ns)
        while time.monotonic() < deadline:
            if tap not in self._cutting:
                due = next((wanted for wanted in waiting if wanted.end_ns <= now_ns), None)
                if due is None:
                    break
                waiting.remove(due)
                cut = Cut(due, self._site.capture.slice_mb << 20)
                self._cutting[tap] = cut, cut.add_from(collector.ring)
            cut, pages = self._cutting[tap]
            if next(pages, True):
                del self._cutting[tap]
                batches += allowance.rows(cut, now_ns)
        return batches

    @property
    def busy(self) -> bool:
        return bool(self._cutting)

    def close(self) -> None:
        self._consumer.close()

    def _wanted(self, message: Message, tap: str) -> Wanted | None:
        if message.topic() == topics.SLICE_REQUESTS:
            return Wanted.from_json(message.value() or b"")
        incident = json.loads(message.value() or b"")
        if incident["revision"] != 1:
            return None
        for name in ("start", "opened"):
            incident[name] = round(datetime.fromisoformat(incident[name]).timestamp() * 1e6) * MICROSECOND
        return wanted_for(incident, self._site, tap)

    def _note(self, error: KafkaError) -> None:
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED and not self._warned:
            self._warned = True
            log.warning(
                "no packets are kept for incidents without the right to read %s and %s",
                topics.INCIDENTS,
                topics.SLICE_REQUESTS,
            )
