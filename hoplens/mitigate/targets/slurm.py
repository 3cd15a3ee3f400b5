"""Draining a node with Slurm's scontrol."""

import re

from hoplens.mitigate import policy
from hoplens.mitigate.targets import program
from hoplens.mitigate.targets.base import Hold, Job, Target, TargetError, needs_apply, needs_undo

_OUT = re.compile(r"DRAIN|DOWN|FAIL|REBOOT")
"""Within a node's state, such as IDLE+DRAIN. POWERED_DOWN and its kin only save power."""


class Slurm(Target):
    def __init__(self, rule: policy.Drain) -> None:
        self._rule = rule

    def apply(self, job: Job) -> str:
        if needs_apply(self.hold(job)):
            reason = f"Reason={_mark(job)} incident {job.incident.id}"
            try:
                self._scontrol("update", f"NodeName={job.action.node}", "State=DRAIN", reason)
            except TargetError as error:
                # scontrol fails alike whether the controller refused, or answered too late.
                error.in_doubt = True
                raise
        return "drained"

    def undo(self, job: Job) -> str:
        if needs_undo(self.hold(job), job):
            # RESUME would also bring back a node that has gone down meanwhile.
            self._scontrol("update", f"NodeName={job.action.node}", "State=UNDRAIN")
        return "undrained"

    def hold(self, job: Job) -> Hold:
        try:
            text = self._scontrol("show", "node", job.action.node or "")
        except TargetError as error:
            raise TargetError(str(error)) from error  # Looking changes nothing, so there is no doubt.
        state = re.search(r"(?m)^\s+State=(\S+)", text)
        if state is None or re.findall(r"(?m)^NodeName=(\S+)", text) != [job.action.node]:
            raise TargetError("scontrol did not describe exactly this node", retry=False)
        flags = [flag for flag in state[1].split("+") if _OUT.match(flag)]
        if not flags:
            return Hold.FREE
        ours = "DRAIN" in state[1] and re.search(rf"(?m)^\s+Reason={_mark(job)} ", text)
        return Hold.OURS if ours else Hold.THEIRS

    def _scontrol(self, *words: str) -> str:
        return program.run([*self._rule.scontrol, *words], self._rule.env, self._rule.timeout_s)


def _mark(job: Job) -> str:
    return f"hoplens action {job.action.id}"
