"""The verdict: what is wrong, or that nothing was found, or that it cannot be told."""

from dataclasses import dataclass

from hoplens.advice import Advice, Scope
from hoplens.prose import counted, listed, objective_sentence, objective_subject
from hoplens.report import words
from hoplens.report.extent import Extent
from hoplens.report.incidents import Incident
from hoplens.report.models import Model
from hoplens.report.subject import NO_REQUESTS_STEP, Subject
from hoplens_schemas.clock import SECOND

_BASELINE_REACH_NS = 1200 * SECOND
"""Baselines are written every 15 minutes."""


@dataclass(frozen=True)
class Verdict:
    tone: str
    """bad, warn, good or unknown."""
    state: str
    headline: str
    text: str
    next_step: str = ""
    simulated: bool = False
    incident: Incident | None = None


def verdict(subject: Subject, advice: list[Advice]) -> Verdict:
    """What goes on now comes before what is over."""
    lead = next(iter(subject.incidents.listed), None)
    explained = lead and lead.row["unsettled"] and lead.row["scope"] == "cluster"
    down = next((model for model in subject.models if model.health["verdict"] == "not served"), None)
    if down and not explained and not (lead and down.simulated):
        return _failures(down)
    if lead:
        row = lead.row
        tone, state = "bad" if row["unsettled"] else "warn", f"Incident #1, {lead.status}"
        return Verdict(
            tone, state, lead.headline, row["summary"], row["next_step"], bool(row["simulated"]), lead
        )
    if not subject.extent.periods:
        return Verdict("unknown", "No data", "There is nothing to report on", _why_empty(subject.extent))
    for model in subject.models:
        if model.health["verdict"] == "some fail":
            return _failures(model)
    for period, rows in subject.objectives.items():
        for row in [row for row in rows if row["verdict"] == "missed"][:1]:
            text = f"For {objective_subject(row)}, {objective_sentence(row)}."
            return _missed(row["tenant"] or row["model"] or row["service"], text, period.simulated)
    # The report may have been given objectives that the workers were not.
    for piece in advice:
        if piece.topic == "objectives" and piece.numbers["verdict"] == "missed":
            return _missed(piece.subject, piece.text, words.is_simulated(piece.subject))
    if not subject.answering:
        return Verdict(
            "unknown", "Cannot tell", "No answered request was seen", _seen(subject.extent), NO_REQUESTS_STEP
        )
    return _quiet(subject, subject.answering[0])


def _failures(model: Model) -> Verdict:
    text = f"Of its {counted(model.health['requests'], 'request')}, {model.health['failed']:,} failed."
    if model.health["verdict"] == "not served":
        headline, text = (
            f"{model.name} is not being served",
            f"{text} At least half of its latest requests failed.",
        )
    else:
        headline = f"Requests to {model.name}: {model.outcomes}"
    step = "hoplens sql failed_requests says how and where."
    return Verdict(
        model.tone, "Failures", headline, f"{text} No open incident gives the cause.", step, model.simulated
    )


def _missed(name: str, text: str, simulated: bool) -> Verdict:
    step = "See where the wait goes, and the advice below."
    return Verdict("warn", "Objective missed", f"{name} misses an objective", text, step, simulated)


def _quiet(subject: Subject, model: Model) -> Verdict:
    """Nothing was found. That is good news only if a fault would have shown."""
    text = f"For {model.name}, the median {model.measure} was {model.wait(50)} and the p95 {model.wait(95)}."
    if subject.marks.unwatched:
        text += " No incident was found, but one could hide in the time in which a tap was not watched."
        return Verdict(
            "unknown", "Cannot tell", "Part of the time was not watched", text, "", model.simulated
        )
    if unsure := next(
        (one for one in subject.models if one.tone == "unknown" and one.health["unknown"]), None
    ):
        unknown, total = unsure.health["unknown"], counted(unsure.health["requests"], "request")
        text += f" No incident was found, but of {total} to {unsure.name}, {unknown:,} have no known outcome."
        step = "A tap on a leg in clear text shows outcomes. hoplens sql failed_requests lists the unknown."
        return Verdict("unknown", "Cannot tell", "Too few outcomes are known", text, step, unsure.simulated)
    if _has_baseline(subject.extent, model):
        text += f" Its {counted(model.health['requests'], 'request')} showed no clear change."
        text += subject.waits[model.key].blind_spots
        return Verdict("good", "No incident", "No incident was found", text, simulated=model.simulated)
    text += " No baseline is stored for this time, so a slowdown could have gone unnoticed."
    step = "Capture for longer, from before the trouble. A worker stores its first baselines in 15 minutes."
    return Verdict("unknown", "Cannot tell", "Too little data to judge", text, step, model.simulated)


def _seen(extent: Extent) -> str:
    (row,) = extent.rows(
        f"SELECT (SELECT sum(frames) FROM captures WHERE {extent.holds('start')}) AS frames, "
        f"(SELECT count() FROM requests WHERE {extent.holds('start')} AND kind = 'probe') AS probes"
    )
    if not row["frames"]:
        return "No packets are stored for this range."
    probes = f" and {counted(row['probes'], 'health check')}" if row["probes"] else ""
    return f"The taps saw {counted(row['frames'], 'frame')}{probes}, but no request with its answer."


def _has_baseline(extent: Extent, model: Model) -> bool:
    periods = extent.periods
    first, last = periods[0].start_ns - _BASELINE_REACH_NS, periods[-1].end_ns + _BASELINE_REACH_NS
    return bool(
        extent.rows(
            f"SELECT 1 FROM baselines WHERE toUnixTimestamp64Nano(time) BETWEEN {first:d} AND {last:d} "
            "AND subject != '' AND (subject = {model:String} OR subject IN {services:Array(String)}) LIMIT 1",
            **model.names,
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
