"""Cordoning a node, and taking a pod out of its Services, through the Kubernetes API."""

import json
from abc import abstractmethod
from typing import Any
from urllib.parse import quote

from hoplens.mitigate import policy
from hoplens.mitigate.targets.base import Hold, Job, Target, TargetError, needs_apply, needs_undo
from hoplens.mitigate.targets.request import request

_ACTION = "hoplens/action"
_REASON = "hoplens/reason"
_LABEL_WAS = "hoplens/label-was"
_ISOLATED = "isolated-by-hoplens"
_MANAGER = "hoplens"
"""Kubernetes records who last set each field, under the name in the User-Agent."""

Object = dict[str, Any]


class _Patcher(Target):
    # The annotation shows whether an earlier try got through, even after a person has undone the change.
    repeatable = True
    _rule: policy.Cordon | policy.Isolate
    _kind: str

    def hold(self, job: Job) -> Hold:
        return self._read(job)[0]

    @abstractmethod
    def _path(self, job: Job) -> str: ...

    @abstractmethod
    def _hold(self, found: Object, marked: bool) -> Hold: ...

    def _read(self, job: Job) -> tuple[Hold, Object]:
        """Who holds the object, and its metadata."""
        answer = request(self._rule, self._rule.timeout_s, "GET", self._path(job))
        try:
            found = json.loads(answer)
            metadata = found["metadata"]
            marked = metadata.get("annotations", {}).get(_ACTION) == str(job.action.id)
            return self._hold(found, marked), metadata | {"resourceVersion": str(metadata["resourceVersion"])}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TargetError(f"the answer is not a Kubernetes {self._kind}; check url") from error

    def _patch(self, job: Job, read: Object, metadata: Object, **rest: Object) -> None:
        # With the version, the server refuses the patch if anyone has changed the object since it was read.
        body = json.dumps({"metadata": metadata | {"resourceVersion": read["resourceVersion"]}, **rest})
        headers = {"Content-Type": "application/merge-patch+json"}
        request(self._rule, self._rule.timeout_s, "PATCH", self._path(job), body.encode(), headers)


class Cordon(_Patcher):
    _kind = "node"

    def __init__(self, rule: policy.Cordon) -> None:
        self._rule = rule

    def apply(self, job: Job) -> str:
        hold, read = self._read(job)
        if needs_apply(hold):
            self._patch(job, read, {"annotations": _marks(job)}, spec={"unschedulable": True})
        return "cordoned"

    def undo(self, job: Job) -> str:
        hold, read = self._read(job)
        if needs_undo(hold, job):
            self._patch(job, read, {"annotations": dict.fromkeys(_marks(job))}, spec={"unschedulable": None})
        return "uncordoned"

    def _path(self, job: Job) -> str:
        return f"/api/v1/nodes/{quote(job.action.node or '', safe='')}"

    def _hold(self, found: Object, marked: bool) -> Hold:
        if not found["spec"].get("unschedulable"):
            return Hold.THEIRS if marked else Hold.FREE
        setters = {
            entry.get("manager")
            for entry in found["metadata"].get("managedFields", ())
            if "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", {})
        }
        return Hold.OURS if marked and setters <= {_MANAGER} else Hold.THEIRS


class Isolate(_Patcher):
    _kind = "pod"

    def __init__(self, rule: policy.Isolate) -> None:
        self._rule, self._label = rule, rule.label

    def apply(self, job: Job) -> str:
        hold, read = self._read(job)
        if needs_apply(hold):
            if (value := read.get("labels", {}).get(self._label)) is None:
                raise TargetError(f"the pod has no label {self._label}", retry=False)
            notes = _marks(job) | {_LABEL_WAS: value}
            self._patch(job, read, {"labels": {self._label: _ISOLATED}, "annotations": notes})
        return f"set {self._label}={_ISOLATED}"

    def undo(self, job: Job) -> str:
        hold, read = self._read(job)
        if needs_undo(hold, job):
            labels = {self._label: read["annotations"][_LABEL_WAS]}
            self._patch(
                job, read, {"labels": labels, "annotations": dict.fromkeys([*_marks(job), _LABEL_WAS])}
            )
        return f"restored {self._label}"

    def _read(self, job: Job) -> tuple[Hold, Object]:
        try:
            return super()._read(job)
        except TargetError as error:
            # A pod that was deleted or replaced has nothing left to undo.
            if error.status == 404 and job.action.state != "started":
                return Hold.THEIRS, {}
            raise

    def _path(self, job: Job) -> str:
        namespace, _, pod = (job.action.replica or "").partition("/")
        if not pod:
            raise TargetError("the replica is not named namespace/pod, as discovery names it", retry=False)
        return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(pod, safe='')}"

    def _hold(self, found: Object, marked: bool) -> Hold:
        metadata = found["metadata"]
        if metadata.get("labels", {}).get(self._label) != _ISOLATED:
            return Hold.THEIRS if marked else Hold.FREE
        return Hold.OURS if marked and _LABEL_WAS in metadata["annotations"] else Hold.THEIRS


def _marks(job: Job) -> dict[str, str]:
    return {
        _ACTION: str(job.action.id),
        _REASON: f"incident {job.incident.id}: {job.incident.summary}"[:1000],
    }
