"""Whether an action helped. This is what followed it, which need not be what it caused."""

from hoplens.mitigate.incident import Incident

_RAISED = 1.2
_ENOUGH = 0.5
"""The share of the excess wait that has to go."""


def judge(before: Incident, after: Incident) -> tuple[bool | None, str]:
    if after.resolution == "accepted":
        return False, "the change was accepted as the new normal"
    if not after.open:
        if after.resolution in ("recovered", None):
            return True, "the incident resolved"
        return None, f"the incident ended without a recovery being seen ({after.resolution})"
    was, now, usual = before.observed_wait_ms, after.observed_wait_ms, before.baseline_wait_ms
    if was is None or now is None or usual is None or was <= usual * _RAISED:
        return None, "the incident is still open, and has no raised wait to compare"
    helped = was - now >= _ENOUGH * (was - usual)
    return helped, f"the wait went from {was:.0f} to {now:.0f} ms, usually {usual:.0f}"
