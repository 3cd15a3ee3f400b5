"""Who sent a session, and why we think so.

Evidence is added up as log odds. Whether it is a person or a program rests on pace, overlap and regularity,
which hold for any service. Sizes mainly choose among the types.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.sessions import UNKNOWN, WORKLOADS
from hoplens_schemas.site.workloads import Workloads
from hoplens_streams.sessions import rules
from hoplens_streams.sessions.measures import Floats, Measures, share
from hoplens_streams.sessions.pace import HUGE_BYTES, MOST_TURNS
from hoplens_streams.sessions.reasons import Reasons
from hoplens_streams.sessions.tally import OPENING_NS

Mask = NDArray[np.bool_]

_MOST_CONFIDENCE = 0.99
_CONVERSATION_SHARE = 0.7
_BYTES_PER_CHUNK = 4
_LOPSIDED = 10
_SHORT_ANSWER_CHUNKS = 150
_MEDIA_WAIT_MS = 500
_LEAST_CROWD_REQUESTS = 8
_TIRELESS_HOURS = 18

_BROWSERS = ("Mozilla*", "Opera*")
_AGENTS = ("claude-cli*", "codex*", "aider*", "cline*", "langchain*", "llama?index*", "crewai*", "*airflow*")
_MEDIA_ROUTES = ("*/images/generations", "*/images/edits", "*/audio/speech", "*/videos*", "*/txt2img")
_MACHINE_ROUTES = ("*/embeddings", "*/batches*", "*/rerank")


@dataclass
class _Labels:
    """The label of each session. The first decision that covers a session stands."""

    settings: Workloads
    names: list[str]
    workload: NDArray[np.int64]
    actor: NDArray[np.int64]
    shared: Mask
    decided: Mask
    confidence: Floats
    reasons: Reasons

    ACTORS = (UNKNOWN, "user", "agent")

    @classmethod
    def blank(cls, count: int, settings: Workloads, reasons: Reasons) -> "_Labels":
        names = [UNKNOWN, *WORKLOADS, *settings.types]
        workload, actor = np.zeros((2, count), np.int64)
        shared, decided = np.zeros((2, count), bool)
        return cls(settings, names, workload, actor, shared, decided, np.zeros(count), reasons)

    def decide(
        self, where: Mask, workload: str, confidence: Floats | float, actor: str | None = None
    ) -> Mask:
        """Label the undecided sessions among `where` whose evidence is enough, and return them."""
        taken: Mask = where & ~self.decided & (confidence >= self.settings.min_confidence)
        self.decided |= taken
        self.workload[taken] = self.names.index(workload)
        self.actor[taken] = self.ACTORS.index(actor or self.settings.actor_of(workload))
        self.confidence = np.where(taken, confidence, self.confidence)
        return taken


def classify(
    tallies: NDArray[Any],
    m: Measures,
    tags: pa.Table,
    pace_odds: Floats,
    settings: Workloads,
    *,
    explain: bool = True,
) -> dict[str, Any]:
    """The column workload, and if it is to `explain`, actor, shared, confidence and reasons."""
    labels = _Labels.blank(len(tallies), settings, Reasons(len(tallies), wanted=explain))
    for index, rule in enumerate(settings.rules):
        taken = labels.decide(rules.matches(rule, m, tags), rule.workload, 1.0)
        labels.shared |= taken & rule.shared
        labels.reasons.add(taken, f"the site's rule workloads.rules[{index}] matches")
    enough = m["requests"] >= settings.min_requests
    parallel = m["concurrency"] >= settings.min_concurrency
    conversation = _is_conversation(tallies)
    if (enough & (tallies["overlapping"] > 0)).any():
        _overlapping(labels, tallies, m, tags, enough, parallel)
    _scheduled(labels, m)
    if (enough & ~labels.decided).any():
        _context_analysis(labels, tallies, m, pace_odds, enough & ~conversation)
        _by_pace(labels, tallies, m, tags, pace_odds, enough & (conversation | ~parallel))
        text = "{} requests are in flight at a time, which fits a batch or a crowd"
        labels.reasons.add(enough & parallel & ~labels.decided, text, m["concurrency"])
    labels.reasons.add(~labels.decided & ~enough, "too few requests to tell: {}", m["requests"])
    workloads = {"workload": pa.array(labels.names, pa.string()).take(labels.workload)}
    if not explain:
        return workloads
    return workloads | {
        "actor": pa.array(labels.ACTORS, pa.string()).take(labels.actor),
        "shared": labels.shared,
        "confidence": labels.confidence,
        "reasons": labels.reasons.column(),
    }


def _probability(odds: Floats) -> Floats:
    result: Floats = np.minimum(1 / (1 + np.exp(-np.clip(odds, -30, 30))), _MOST_CONFIDENCE)
    return result


def _scheduled(labels: _Labels, m: Measures) -> None:
    taken = labels.decide(m["beats"] > 0, "A4", _probability(0.9 * m["beats"]))
    text = "it has run every {} s, to within {}%, at least {} times"
    labels.reasons.add(taken, text, m["period_s"], 100 * m["period_jitter"], m["beats"] + 2)


def _overlapping(
    labels: _Labels, t: NDArray[Any], m: Measures, tags: pa.Table, enough: Mask, parallel: Mask
) -> None:
    """A batch, or many people behind one address.

    A batch starts its requests together, on a timer, or each as another ends, and fills them from one
    template. People start theirs regardless of each other, and their conversations differ in length.
    """
    together = share(t["together"] - t["together_by_chance"], t["overlapping"] - t["together_by_chance"] + 2)
    handoff = (t["handoffs"] - t["handoff_trials"] / 4) / (0.75 * t["handoff_trials"] + 3)
    timed = t["even_starts"] / (t["followers"] + 2)
    lockstep = np.clip(np.fmax(np.fmax(together, handoff), timed), 0, 1)
    by_chance = share(2 * OPENING_NS / SECOND * m["requests"], m["duration_s"])
    sudden = (t["opening"] >= m["concurrency"] / 2) & (t["opening"] >= by_chance + 3 * np.sqrt(by_chance) + 3)
    conversation = _is_conversation(t)
    batch_odds = (
        np.interp(lockstep, (0.1, 0.3, 0.6), (-2, 0, 4.5))
        + np.interp(np.nan_to_num(m["size_spread"]), (0.15, 0.5, 0.9), (2, 0, -0.5)) * ~conversation
        + 4 * sudden
        + np.interp(np.nan_to_num(m["streamed_share"], nan=0.5), (0, 1), (1, -0.5))
    )
    taken = labels.decide(enough & parallel, "A3", _probability(batch_odds))
    labels.reasons.add(taken, "{} requests are in flight at a time", m["concurrency"])
    text = "{}% of them start together, on a timer or as another ends"
    labels.reasons.add(taken & (lockstep > 0.3), text, 100 * lockstep)
    labels.reasons.add(taken & sudden, "it began with {} requests at once", t["opening"])
    labels.reasons.add(taken & (m["size_spread"] < 0.5), "their sizes are alike")

    # Independent people overlap about as often as one of them is being answered.
    expected = np.minimum(share(t["flight_s"], m["duration_s"]), 1) * m["requests"]
    mingling = (t["overlapping"] >= 2) & (t["overlapping"] >= 0.3 * expected)
    crowd = enough & mingling & (m["requests"] >= _LEAST_CROWD_REQUESTS)
    crowd &= ~conversation
    streamed, confidence = m["streamed_share"] >= 0.5, _probability(-batch_odds)
    crowd &= (streamed | ~_is_upload(t, m, labels.settings)) & (confidence >= labels.settings.min_confidence)
    crowd &= ~labels.decided
    labels.shared |= crowd
    text = "many share this address: {} of {} requests overlap another, and they start independently"
    labels.reasons.add(crowd, text, t["overlapping"], m["requests"])
    # Their turns are mixed, so their pace is lost. With contexts this long they may well be agents.
    heavy = crowd & (m["mean_request_bytes"] >= 4 * labels.settings.large_request_bytes)
    labels.decided |= heavy
    labels.reasons.add(heavy, "requests of {} kB fit people or agents", m["mean_request_bytes"] / 1000)
    for workload, shape in (("U3", _is_media(t, m, tags, labels.settings)), ("U2", streamed), ("U1", crowd)):
        labels.decide(crowd & shape, workload, confidence)


def _is_conversation(t: NDArray[Any]) -> Mask:
    """Nearly every request is larger than the last. Three of four would often be chance."""
    result: Mask = t["grown"] >= _CONVERSATION_SHARE * (t["followers"] + 0.5)
    return result


def _is_upload(t: NDArray[Any], m: Measures, settings: Workloads) -> Mask:
    answers = t["whole_bytes"] + _BYTES_PER_CHUNK * t["chunks"]
    result: Mask = (m["mean_request_bytes"] >= settings.large_request_bytes) & (
        t["ingress"] >= _LOPSIDED * answers
    )
    return result


def _is_media(t: NDArray[Any], m: Measures, tags: pa.Table, settings: Workloads) -> Mask:
    large = t["whole_bytes"] / m["requests"] >= settings.large_response_bytes
    shaped = large & (t["whole_bytes"] >= _LOPSIDED * t["ingress"]) & ~(m["mean_wait_ms"] < _MEDIA_WAIT_MS)
    result: Mask = shaped | rules.like(tags["route"], _MEDIA_ROUTES)
    return result


def _context_analysis(
    labels: _Labels, t: NDArray[Any], m: Measures, pace_odds: Floats, separate: Mask
) -> None:
    """A long conversation also uploads much, but it grows. Separate documents do not."""
    odds = 0.5 + 0.4 * np.minimum(m["requests"], MOST_TURNS)
    # Someone who switches between long chats also sends large requests that do not grow.
    chatting = (pace_odds > 0) & (t["chunks"] > _SHORT_ANSWER_CHUNKS * m["requests"])
    taken = labels.decide(separate & ~chatting & _is_upload(t, m, labels.settings), "A2", _probability(odds))
    text = "separate uploads of {} kB on average get short answers"
    labels.reasons.add(taken, text, m["mean_request_bytes"] / 1000)


def _by_pace(
    labels: _Labels, t: NDArray[Any], m: Measures, tags: pa.Table, pace_odds: Floats, enough: Mask
) -> None:
    undecided = enough & ~labels.decided
    odds = pace_odds.copy()
    media = _is_media(t, m, tags, labels.settings)
    hints = (
        (media, 2.5, "it asks for media, which people mostly do"),
        (rules.like(tags["user_agent"], _BROWSERS), 2.5, "its user agent is a browser"),
        (rules.like(tags["user_agent"], _AGENTS), -4.0, "its user agent is an agent framework"),
        (rules.like(tags["route"], _MACHINE_ROUTES), -3.0, "its route serves programs"),
        (m["off_hours_share"] > 0.8, -0.5, "it runs outside working hours"),
        (
            m["active_hours"] >= _TIRELESS_HOURS,
            -3.0 * MOST_TURNS,
            "it runs around the clock without a break",
        ),
    )
    for where, weight, _ in hints:
        odds += weight * where
    human, machine = _probability(odds), _probability(-odds)
    paced = undecided & (t["thinks"] > 0)
    labels.reasons.add(paced, "it pauses {} s at the median after an answer", m["think_median_s"])
    labels.reasons.add(undecided & ~paced, "no request followed the end of an answer")
    quick = t["pauses"][:, :3].sum(axis=1).round()
    labels.reasons.add(
        undecided & (odds < 0) & (quick > 0),
        "{} of {} turns came too soon for a person",
        quick,
        t["followers"],
    )
    for where, text in (
        (
            (odds > 0) & (t["steady"] > t["erratic"]),
            "each request adds the last answer and little else, as in a chat",
        ),
        ((odds < 0) & (t["erratic"] > t["steady"]), "it grows by erratic amounts, as from tool output"),
        ((odds < 0) & (m["mean_request_bytes"] > HUGE_BYTES), "its context is larger than people type"),
        (np.maximum(human, machine) < labels.settings.min_confidence, "that fits a person or a program"),
    ):
        labels.reasons.add(undecided & where, text)
    for where, _, text in hints:
        labels.reasons.add(undecided & where, text)

    taken = labels.decide(undecided & media, "U3", human)
    labels.reasons.add(taken, "its answers are {} kB on average", m["mean_response_bytes"] / 1000)
    taken = labels.decide(undecided & (m["streamed_share"] >= 0.5), "U2", human)
    labels.reasons.add(taken, "{}% of its answers are streamed", 100 * m["streamed_share"])
    taken = labels.decide(undecided & (m["streamed_share"] < 0.5), "U1", human)
    labels.reasons.add(taken, "{}% of its answers come whole", 100 - 100 * m["streamed_share"])
    taken = labels.decide(undecided, UNKNOWN, human, "user")
    labels.reasons.add(taken, "the wire does not show whether its answers are streamed")
    taken = labels.decide(undecided & _is_conversation(t), "A1", machine)
    labels.reasons.add(taken, "{}% of its requests are larger than the one before", 100 * m["growing_share"])
    taken = labels.decide(undecided, UNKNOWN, machine, "agent")
    labels.reasons.add(taken, "its requests neither grow, run in parallel nor keep a period")
