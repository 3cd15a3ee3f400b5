"""The site's own program."""

from collections.abc import Sequence

from hoplens.mitigate import policy
from hoplens.mitigate.names import is_one_replica, is_plain
from hoplens.mitigate.targets import program
from hoplens.mitigate.targets.base import Job, Target, TargetError


class Command(Target):
    def __init__(self, rule: policy.Command) -> None:
        self._rule = rule
        self.undoable = rule.undo is not None

    def apply(self, job: Job) -> str:
        return self._run(self._rule.run, job)

    def undo(self, job: Job) -> str:
        return self._run(self._rule.undo or (), job)

    def _run(self, template: Sequence[str], job: Job) -> str:
        # The guards saw the rule as it was when the action started, and it may have been edited since.
        if unsafe := unsafe_placeholder(self._rule, job):
            raise TargetError(unsafe, retry=False)
        values = _values(job)
        words = [policy.PLACEHOLDER.sub(lambda found: values[found[1]] or "", word) for word in template]
        program.run(words, self._rule.env, self._rule.timeout_s, job.incident.model_dump_json().encode())
        return f"ran {words[0]}"


def unsafe_placeholder(rule: policy.Command, job: Job) -> str | None:
    """What is wrong with the first placeholder whose value may not reach a program."""
    values = _values(job)
    for name in rule.placeholders:
        # Models are often named organisation/model.
        is_safe = is_one_replica if name in ("replica", "model") else is_plain
        if not is_safe(values[name] or ""):
            return f"{{{name}}} is unknown or is not a plain name"
    return None


def _values(job: Job) -> dict[str, str | None]:
    action, incident = job.action, job.decided_on
    values = {
        "replica": action.replica,
        "node": action.node,
        "model": incident.model,
        "incident": incident.id,
    }
    return values | {"service": incident.service, "cause": incident.cause, "hop": incident.hop}
