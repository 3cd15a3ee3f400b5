"""Cordoning a node through the Kubernetes API."""

import json
from typing import Any
from urllib.parse import quote

from hoplens.mitigate import policy
from hoplens.mitigate.targets.base import Hold, Job, Target, TargetError, needs_apply, needs_undo
from hoplens.mitigate.targets.request import request

_ACTION = "hoplens/action"
_REASON = "hoplens/reason"
_MANAGER = "hoplens"
"""Kubernetes records who last set each field, under the name in the User-Agent."""


class Kubernetes(Target):
    # The annotation shows whether an earlier try got through, even after a person has uncordoned the node.
    repeatable = True

    def __init__(self, rule: policy.Cordon) -> None:
        self._rule = rule

    def apply(self, job: Job) -> str:
        hold, version = self._read(job)
        if needs_apply(hold):
            reason = f"incident {job.incident.id}: {job.incident.summary}"[:1000]
            self._patch(job, version, True, {_ACTION: str(job.action.id), _REASON: reason})
        return "cordoned"

    def undo(self, job: Job) -> str:
        hold, version = self._read(job)
        if needs_undo(hold, job):
            self._patch(job, version, None, {_ACTION: None, _REASON: None})
        return "uncordoned"

    def hold(self, job: Job) -> Hold:
        return self._read(job)[0]

    def _read(self, job: Job) -> tuple[Hold, str]:
        answer = request(self._rule, self._rule.timeout_s, "GET", _path(job))
        try:
            node = json.loads(answer)
            return _hold(node, str(job.action.id)), str(node["metadata"]["resourceVersion"])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TargetError("the answer is not a Kubernetes node; check url") from error

    def _patch(self, job: Job, version: str, unschedulable: bool | None, notes: dict[str, Any]) -> None:
        # With the version, the server refuses the patch if anyone has changed the node since it was read.
        metadata = {"resourceVersion": version, "annotations": notes}
        body = json.dumps({"metadata": metadata, "spec": {"unschedulable": unschedulable}}).encode()
        headers = {"Content-Type": "application/merge-patch+json"}
        request(self._rule, self._rule.timeout_s, "PATCH", _path(job), body, headers)


def _path(job: Job) -> str:
    return f"/api/v1/nodes/{quote(job.action.node or '', safe='')}"


def _hold(node: dict[str, Any], action_id: str) -> Hold:
    marked = node["metadata"].get("annotations", {}).get(_ACTION) == action_id
    if not node["spec"].get("unschedulable"):
        return Hold.THEIRS if marked else Hold.FREE
    setters = {
        entry.get("manager")
        for entry in node["metadata"].get("managedFields", ())
        if "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", {})
    }
    return Hold.OURS if marked and setters <= {_MANAGER} else Hold.THEIRS
