"""Putting a replica back on trial. One that is out gets no traffic, so nothing would show its recovery."""

from hoplens.mitigate.incident import Incident
from hoplens.mitigate.journal import Action
from hoplens.mitigate.policy import Change, Rule

FAILED_AFTER = 5
"""A trial has failed once the incident has affected this many more requests."""
_LONGEST_PAUSE_S = 1200
"""Doubling stops here, short of the time after which an incident without data is closed."""


def has_trials(rule: Rule) -> bool:
    return isinstance(rule, Change) and rule.on_replica and rule.takes_out and rule.trial_after_s > 0


def is_due(rule: Change, action: Action, now: float) -> bool:
    doubled = rule.trial_after_s * 2 ** min((action.ejection or 1) - 1, 30)
    pause_s = max(min(doubled, _LONGEST_PAUSE_S), rule.trial_after_s, rule.hold_s)
    return has_trials(rule) and now - (action.started or 0) >= pause_s


def has_failed(action: Action, incident: Incident) -> bool:
    """An action on trial holds the incident as it was when the replica went back."""
    before = Incident.parse(action.incident or "")
    return incident.open and incident.affected_requests - before.affected_requests >= FAILED_AFTER
