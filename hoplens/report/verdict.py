"""The verdict: what is wrong, or that nothing was found, or that it cannot be told."""

from dataclasses import dataclass
from typing import Literal

from hoplens.advice import Advice, Scope
from hoplens.prose import counted, listed
from hoplens.report import words
from hoplens.report.extent import Extent
from hoplens.report.subject import NO_REQUESTS_STEP, Subject
from hoplens_schemas.clock import SECOND

Tone = Literal["bad", "warn", "good", "unknown"]

_BASELINE_REACH_NS = 1200 * SECOND
"""Baselines are written every 15 minutes."""
_NOTABLE_FAILURES = 0.05
_MOST_CLIENTS = 1000
"""An incident counts no more."""


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    state: str
    headline: str
    text: str
    next_step: str = ""
    simulated: bool = False


def verdict(subject: Subject, advice: list[Advice]) -> Verdict:
    if subject.incidents.listed:
        lead = subject.incidents.listed[0]
        row = lead.row
        tone: Tone = "bad" if row["unsettled"] else "warn"
        state = f"Incident #1, {lead.status}"
        return Verdict(tone, state, lead.headline, row["summary"], row["next_step"], bool(row["simulated"]))
    if not subject.extent.periods:
        return Verdict("unknown", "No data", "There is nothing to report on", _why_empty(subject.extent))
    for piece in advice:
        if piece.topic == "objectives" and piece.numbers["verdict"] == "missed":
            text = piece.text
            if _has_baseline(subject.extent, piece.subject):
                text += " No incident was found, so this is its usual level and not a change."
            headline = f"{piece.subject} misses an objective"
            step = "See where the wait goes, and the advice below."
            return Verdict(
                "warn", "Objective missed", headline, text, step, words.is_simulated(piece.subject)
            )
    for service in subject.services:
        if (failed := service.totals["failed_share"] or 0) >= _NOTABLE_FAILURES:
            headline = f"{words.share(failed)} of the requests to {service.name} failed"
            text = (
                f"It had {counted(service.totals['requests'], 'request')}. The failed ones got an error "
                "or no whole answer. No incident was opened, so the cause is unknown."
            )
            step = "Look at the columns status and ending of the view requests."
            return Verdict("warn", "Failures", headline, text, step, service.simulated)
    if not subject.answering:
        return Verdict(
            "unknown", "Cannot tell", "No answered request was seen", _seen(subject.extent), NO_REQUESTS_STEP
        )
    lead_service = subject.answering[0]
    text = (
        f"For {lead_service.name}, the median {lead_service.measure} was {lead_service.wait(50)} "
        f"and the p95 {lead_service.wait(95)}."
    )
    if _has_baseline(subject.extent, lead_service.name):
        text += (
            f" Its {counted(lead_service.totals['requests'], 'request')} showed no clear change, "
            "though a small one can hide in their spread, and a fault that lasts throughout looks usual."
            f"{lead_service.blind_spots}"
        )
        return Verdict("good", "No incident", "No incident was found", text, simulated=lead_service.simulated)
    text += " No baseline is stored for this time, so a fault could have gone unnoticed."
    step = "Capture for longer, from before the trouble. A worker stores its first baselines in 15 minutes."
    return Verdict("unknown", "Cannot tell", "Too little data to judge", text, step, lead_service.simulated)


def _seen(extent: Extent) -> str:
    (row,) = extent.rows(
        f"SELECT (SELECT sum(frames) FROM captures WHERE {extent.holds('start')}) AS frames, "
        f"(SELECT count() FROM requests WHERE {extent.holds('start')} AND kind = 'probe') AS probes"
    )
    if not row["frames"]:
        return "No packets are stored for this range."
    probes = f" and {counted(row['probes'], 'health check')}" if row["probes"] else ""
    return f"The taps saw {counted(row['frames'], 'frame')}{probes}, but no request with its answer."


def _has_baseline(extent: Extent, service: str) -> bool:
    periods = extent.periods
    first, last = periods[0].start_ns - _BASELINE_REACH_NS, periods[-1].end_ns + _BASELINE_REACH_NS
    return bool(
        extent.rows(
            f"SELECT 1 FROM baselines WHERE toUnixTimestamp64Nano(time) BETWEEN {first:d} AND {last:d} "
            "AND subject = {name:String} LIMIT 1",
            name=service,
        )
    )


def _why_empty(extent: Extent) -> str:
    if extent.start_ns == extent.end_ns:
        return "The inputs held no packets and no samples."
    whose = "The database" if extent.service is None else f"The service {extent.service}"
    if periods := Extent(extent.store, Scope(service=extent.service)).periods:
        spans = listed([words.span(period.start_ns, period.end_ns) for period in periods], 6)
        return (
            f"Nothing is stored for this range. {whose} has data for {spans}. Times without a zone are UTC."
        )
    return (
        "The database is empty. Fill it with hoplens analyze, or run hoplens doctor to see where data stops."
    )


def tiles(subject: Subject) -> list[tuple[str, str]]:
    """The figures under the verdict, as value and meaning."""
    if subject.incidents.listed:
        row = subject.incidents.listed[0].row
        found = [(words.HOPS[row["hop"]].label, "hop at fault")] if row["hop"] in words.HOPS else []
        if row["affected_requests"]:
            capped = row["affected_clients"] >= _MOST_CLIENTS
            clients = counted(row["affected_clients"], "client") + " or more" * capped
            found.append((f"{row['affected_requests']:,}", f"requests affected, from {clients}"))
        if row["nodes"]:
            found.append(
                (f"{len(row['nodes']):,} of {max(row['fleet_nodes'], len(row['nodes'])):,}", "nodes affected")
            )
        return [*found, (f"{row['confidence']:.2f}", "weight of evidence")]
    for service in subject.answering:
        return [
            (f"{service.totals['requests']:,}", f"requests to {service.name}"),
            (service.wait(50), f"median {service.measure}"),
            (service.wait(95), f"p95 {service.measure}"),
            (service.failed, "failed"),
        ]
    return []
