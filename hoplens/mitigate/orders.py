"""What a person can tell the mitigator. Orders go through `actions`, so a running one sees them."""

from hoplens.controls import login_name
from hoplens.mitigate.journal import Journal
from hoplens_schemas.errors import InputError


def reset_breaker(journal: Journal) -> str:
    if journal.breaker.state != "tripped":
        return "The breaker has not tripped."
    journal.record(journal.breaker, "reset", f"by {login_name()}")
    return "The breaker is reset."


def release(journal: Journal, incident_id: int) -> str:
    standing = [a.rule for a in journal.actions.values() if a.standing and a.incident_id == incident_id]
    if not standing:
        raise InputError(f"--release: no action of this policy stands for incident {incident_id}")
    journal.record(journal.release(incident_id), "requested", f"by {login_name()}")
    return f"The mitigator will release {', '.join(sorted(standing))}."
