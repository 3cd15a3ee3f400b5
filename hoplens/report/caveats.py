"""Reasons to doubt a report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from hoplens.prose import counted, share
from hoplens.report import words
from hoplens.report.extent import Extent, Period
from hoplens.report.subject import Subject
from hoplens_schemas.clock import SECOND

_NOTABLE_TAP_LOSS = 0.001
_MOST_TAPS = 5


class Caveat(NamedTuple):
    text: str
    simulated: bool = False


def caveats(subject: Subject, warnings: Sequence[str]) -> Iterator[Caveat]:
    """`warnings` are a run's own, and come first."""
    yield from (Caveat(text[:1].upper() + text[1:].rstrip(".") + ".") for text in warnings)
    extent = subject.extent
    if subject.answering and not any(model.health["streams"] for model in subject.models):
        yield Caveat(
            "No streamed answer was seen, so this may not be inference traffic. Waits run to the answer's "
            "first byte, and cluster means the server. --server limits the analysis to your own servers."
        )
    for mark in subject.marks.unwatched[:_MOST_TAPS]:
        length = words.duration((mark.end_ns - mark.start_ns) / SECOND)
        yield Caveat(
            f"The {mark.text} was not watched for {length}, from "
            f"{words.span(mark.start_ns, mark.end_ns)}. Requests and faults of that time may be missing."
        )
    if not extent.periods:
        if subject.incidents.listed:
            yield Caveat("No request or sample is stored for this range. What is shown began before it.")
        return
    covered = replace(extent.periods[0], end_ns=extent.periods[-1].end_ns)
    for tap in extent.rows(
        "SELECT tap, sum(dropped) AS lost, lost / greatest(lost + sum(frames), 1) AS share FROM captures "
        f"WHERE {covered.holds('start')} GROUP BY tap HAVING share >= {_NOTABLE_TAP_LOSS} "
        f"ORDER BY share DESC, tap LIMIT {_MOST_TAPS}"
    ):
        lost = f"{counted(tap['lost'], 'packet')} ({share(tap['share'])})"
        yield Caveat(
            f"The tap {tap['tap']} missed about {lost}. That is its own loss, not the network's, and some "
            "requests may be missing or less exact."
        )
    yield from _losses(extent, covered)


def _losses(extent: Extent, covered: Period) -> Iterator[Caveat]:
    """The simulator may run beside real collectors, so it is the node's name that tells, not the time."""
    for view, count, node, noun, fate in (
        ("gaps", "sum(messages)", "extract(place, '^host/(.*)')", "message", "from collectors never arrived"),
        ("late_records", "count()", "JSONExtractString(row, 'node')", "row", "came too late to be joined"),
    ):
        for found in extent.rows(
            f"SELECT match({node}, {{pattern:String}}) AS simulated, {count} AS n FROM {view} "
            f"WHERE {covered.holds('time')} GROUP BY simulated HAVING n > 0 ORDER BY simulated",
            pattern=words.SIMULATED,
        ):
            yield Caveat(
                f"{counted(found['n'], noun)} {fate}; see the view {view}.", bool(found["simulated"])
            )
