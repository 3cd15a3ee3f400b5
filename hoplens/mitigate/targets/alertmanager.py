"""An alert in Prometheus Alertmanager, through its API v2."""

import json
import time
from datetime import UTC, datetime, timedelta

from hoplens.mitigate import policy
from hoplens.mitigate.targets.base import Job, Target
from hoplens.mitigate.targets.request import request

_LIFETIME = timedelta(hours=1)
"""How long an alert outlives a mitigator that has stopped refreshing it."""


class Alertmanager(Target):
    # An alert's labels are its identity, so sending it again only updates it.
    repeatable = True

    def __init__(self, rule: policy.Alertmanager) -> None:
        self._rule = rule

    def apply(self, job: Job) -> str:
        self._post(job, _LIFETIME)
        return "the alert is firing"

    def refresh(self, job: Job) -> None:
        self._post(job, timedelta() if job.incident.is_silenced(time.time()) else _LIFETIME)

    def undo(self, job: Job) -> str:
        self._post(job, timedelta())
        return "the alert is resolved"

    def _post(self, job: Job, lifetime: timedelta) -> None:
        first, newest, now = job.decided_on, job.incident, datetime.now(UTC)
        labels = {"scope": first.scope, "hop": first.hop, "cause": first.cause, "service": first.service}
        labels |= {"alertname": "HoplensIncident", "node": job.action.node, "model": first.model}
        labels["replica"] = first.replicas[0] if len(first.replicas) == 1 else None
        labels |= self._rule.labels | {"incident": first.id}
        alert = {
            "labels": {name: value for name, value in labels.items() if value},
            "annotations": {
                "summary": newest.summary,
                "description": "\n".join(newest.evidence),
                "next_step": newest.next_step,
                "cause": newest.cause,
                "confidence": f"{newest.confidence:.2f}",
            }
            | ({"acknowledged_by": newest.acknowledged_by} if newest.acknowledged_by else {}),
            "startsAt": min(first.start, now).isoformat(),
            "endsAt": (now + lifetime).isoformat(),
        }
        request(self._rule, self._rule.timeout_s, "POST", "/api/v2/alerts", json.dumps([alert]).encode())
