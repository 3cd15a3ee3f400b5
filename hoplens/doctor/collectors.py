"""Which collectors publish, and how their clocks stand, from the ends of the public topics."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from hoplens.doctor.findings import Finding, span
from hoplens.doctor.logs import Logs, appended_s, header
from hoplens.prose import counted, listed
from hoplens_schemas import topics, wire
from hoplens_schemas.clock import BEGINNING, END, SECOND
from hoplens_schemas.site import Site

_found = partial(Finding, "collectors")
TAIL_MESSAGES = 500


@dataclass
class Collector:
    """The latest run under one name."""

    name: str
    heard_s: float = 0
    """On Kafka's clock."""
    sequence: int = -1
    ended: bool = False
    recorded: bool = False
    waited_s: float = 0
    """How long its last message was in its spool."""
    ahead_s: float | None = None
    """Its watermark, less Kafka's time when it was sent."""
    taps: list[str] = field(default_factory=list)


def heard_collectors(logs: Logs) -> list[Collector]:
    runs: dict[str, Collector] = {}
    for letter in logs.tails(topics.collector_topics(), TAIL_MESSAGES):
        try:
            message = wire.decode(letter.value() or b"")
            waited_s = int(header(letter, topics.AGE_HEADER) or 0) / 1000
            taps = [str(tap) for tap in json.loads(message.labels.get("taps", "[]"))]
        except (ValueError, TypeError):
            # The workers make it a dead letter, which their check reports.
            continue
        run = runs.setdefault(message.source, Collector(message.source.partition("@")[0]))
        run.heard_s = max(run.heard_s, appended_s(letter))
        if message.sequence > run.sequence:
            run.sequence, run.ended, run.waited_s = message.sequence, message.watermark_ns == END, waited_s
            run.recorded, run.taps = "recorded" in message.labels, taps
            if BEGINNING < message.watermark_ns < END:
                run.ahead_s = message.watermark_ns / SECOND - (appended_s(letter) - waited_s)
    latest = {run.name: run for run in sorted(runs.values(), key=lambda run: run.heard_s)}
    return [latest[name] for name in sorted(latest)]


def are_live(collectors: list[Collector], site: Site) -> list[Collector]:
    since = time.time() - site.worker.idle_s
    return [one for one in collectors if not (one.ended or one.recorded) and one.heard_s >= since]


def check_collectors(collectors: list[Collector], site: Site) -> Iterator[Finding]:
    start = "Start `hoplens collect packets` with this --kafka, or read its log and /healthz."
    if not collectors:
        yield _found("fail", "no collector has published anything that Kafka still holds", start)
        return
    live = are_live(collectors, site)
    recordings = [one.name for one in collectors if one.recorded]
    if live:
        yield _found("ok", f"{counted(len(live), 'collector')} live: {listed([one.name for one in live])}")
    if recordings:
        yield _found("note" if live else "ok", f"recordings were published by {listed(recordings)}")
    names = {one.name for one in live}
    quiet = [one for one in collectors if not one.recorded and one.name not in names]
    taps = {tap for one in live for tap in one.taps}
    if not taps and (not recordings or any(one.taps for one in quiet)):
        last = max((one for one in quiet if one.taps), key=lambda one: one.heard_s, default=None)
        yield _found("fail", "no packet collector is live" + (f"; {_last_word(last)}" if last else ""), start)
        quiet = [one for one in quiet if one is not last]
    elif taps and (absent := sorted(site.taps.keys() - taps)):
        yield _found("warn", f"no live collector has the tap {listed(absent)}, so its hop is unknown", start)
    if quiet:
        yield _found(
            "warn", listed([_last_word(one) for one in quiet]), "Start it again, unless that was meant."
        )
    if slow := [f"{one.name} by {span(one.waited_s)}" for one in live if one.waited_s > site.worker.idle_s]:
        yield _found(
            "warn",
            f"sending from a spool, and behind: {listed(slow)}",
            "It catches up by itself if its way to Kafka is fast enough.",
        )
    yield from _clocks(live, site)


def _last_word(collector: Collector) -> str:
    how = "stopped" if collector.ended else "fell silent"
    return f"{collector.name} {how} {span(time.time() - collector.heard_s)} ago"


def _clocks(live: list[Collector], site: Site) -> Iterator[Finding]:
    offsets = {one.name: one.ahead_s for one in live if one.ahead_s is not None}
    tolerance, skew = site.worker.clock_tolerance_s, site.clocks.max_skew_s
    for least, most, effect in (
        (tolerance, float("inf"), "so its rows join no others"),
        (skew, tolerance, "so results come late, or its copies of requests match no others"),
    ):
        off = [f"{name} {ahead:+.0f} s" for name, ahead in offsets.items() if least < abs(ahead) <= most]
        if off:
            yield Finding(
                "clocks", "warn", f"off from Kafka's: {listed(off)}, {effect}", "Run NTP or PTP there."
            )
    if offsets and max(map(abs, offsets.values())) <= min(skew, tolerance):
        yield Finding("clocks", "ok", f"the live collectors are within {min(skew, tolerance):g} s of Kafka's")
