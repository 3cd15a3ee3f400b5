"""Reasons to doubt a report."""

from collections.abc import Iterator
from dataclasses import replace

from hoplens.prose import counted
from hoplens.report import words
from hoplens.report.subject import Subject

_NOTABLE_TAP_LOSS = 0.001
_MOST_TAPS = 5


def caveats(subject: Subject) -> Iterator[str]:
    extent = subject.extent
    if subject.services and not any(service.totals["streams"] for service in subject.services):
        yield (
            "No streamed answer was seen, so this may not be inference traffic. Waits run to the answer's "
            "first byte, and cluster means the server. --server limits the analysis to your own servers."
        )
    if not extent.periods:
        if subject.incidents.listed:
            yield "No request or sample is stored for this range. What is shown began before it."
        return
    covered = replace(extent.periods[0], end_ns=extent.periods[-1].end_ns)
    for tap in extent.rows(
        "SELECT tap, sum(dropped) AS lost, lost / greatest(lost + sum(frames), 1) AS share FROM captures "
        f"WHERE {covered.holds('start')} GROUP BY tap HAVING share >= {_NOTABLE_TAP_LOSS} "
        f"ORDER BY share DESC, tap LIMIT {_MOST_TAPS}"
    ):
        lost = f"{counted(tap['lost'], 'packet')} ({words.share(tap['share'])})"
        yield (
            f"The tap {tap['tap']} missed about {lost}. That is its own loss, not the network's, and some "
            "requests may be missing or less exact."
        )
    (found,) = extent.rows(
        f"SELECT (SELECT sum(messages) FROM gaps WHERE {covered.holds('time')}) AS lost, "
        f"(SELECT count() FROM late_records WHERE {covered.holds('time')}) AS late"
    )
    if found["lost"]:
        yield f"{counted(found['lost'], 'message')} from collectors never arrived; see the view gaps."
    if found["late"]:
        yield f"{counted(found['late'], 'row')} came too late to be joined; see the view late_records."
