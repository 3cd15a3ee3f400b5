"""Putting a replica back on trial. One that is out gets no traffic, so nothing would show its recovery."""

from hoplens.mitigate.incident import Incident
from hoplens.mitigate.journal import Action
from hoplens.mitigate.policy import Change, Rule
from hoplens.probe_targets import discovered_replicas
from hoplens_collectors.probes.replica import Replica, probe
from hoplens_sql.store import Store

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


def probe_problem(rule: Change, action: Action, store: Store) -> str | None:
    """Why the replica is not fit for a trial, if the rule has it probed."""
    if rule.probe is None or action.dry_run:
        return None
    name = action.replica or ""
    if (address := discovered_replicas(store).get(name) if "/" in name else name) is None:
        return "discovery lists no such pod as ready"
    url = f"{rule.probe.scheme}://{address}"
    result = probe(Replica(name, url, None, rule.probe.token_file, rule.probe.ca_file), rule.timeout_s)
    return None if result.verdict == "ok" else result.detail


def has_failed(action: Action, incident: Incident) -> bool:
    """An action on trial holds the incident as it was when the replica went back."""
    before = Incident.parse(action.incident or "")
    return incident.open and incident.affected_requests - before.affected_requests >= FAILED_AFTER
