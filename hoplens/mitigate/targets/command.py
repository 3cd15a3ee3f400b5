"""The site's own program."""

from collections.abc import Sequence

from hoplens.mitigate import policy
from hoplens.mitigate.names import is_plain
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
        values = names_used(self._rule, job)
        # The guards saw the rule as it was when the action started, and it may have been edited since.
        if unsafe := [name for name, value in values.items() if not is_plain(value or "")]:
            raise TargetError(f"{{{unsafe[0]}}} is unknown or is not a plain name", retry=False)
        words = [policy.PLACEHOLDER.sub(lambda found: values[found[1]] or "", word) for word in template]
        program.run(words, self._rule.env, self._rule.timeout_s, job.incident.model_dump_json().encode())
        return f"ran {words[0]}"


def names_used(rule: policy.Rule, job: Job) -> dict[str, str | None]:
    """The value of each placeholder in the rule."""
    if not isinstance(rule, policy.Command):
        return {}
    incident = job.decided_on
    values = {"node": job.action.node, "service": incident.service, "incident": incident.id}
    values |= {"cause": incident.cause, "hop": incident.hop}
    words = (*rule.run, *(rule.undo or ()))
    return {name: values[name] for word in words for name in policy.PLACEHOLDER.findall(word)}
