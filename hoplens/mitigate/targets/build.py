"""The target of each rule."""

from hoplens.mitigate import policy
from hoplens.mitigate.targets.alertmanager import Alertmanager
from hoplens.mitigate.targets.base import Job, Target
from hoplens.mitigate.targets.command import Command
from hoplens.mitigate.targets.haproxy import Haproxy
from hoplens.mitigate.targets.kubernetes import Cordon, Isolate
from hoplens.mitigate.targets.slurm import Slurm
from hoplens.mitigate.targets.webhook import Webhook
from hoplens_schemas.errors import InputError


class DryRun(Target):
    repeatable = True

    def __init__(self, real: Target) -> None:
        self.undoable = real.undoable

    def apply(self, job: Job) -> str:
        return "dry run: the target was not called"

    undo = apply


def build_targets(settings: policy.Policy) -> dict[str, Target]:
    """A dry run builds the real targets too, so that it finds a missing secret."""
    targets = {}
    for name, rule in settings.rules.items():
        try:
            target = _target(rule)
        except InputError as error:
            raise InputError(f"{name}.{error}") from error
        targets[name] = DryRun(target) if settings.dry_run else target
    return targets


def _target(rule: policy.Rule) -> Target:
    match rule:
        case policy.Webhook():
            return Webhook(rule)
        case policy.Alertmanager():
            return Alertmanager(rule)
        case policy.Cordon():
            return Cordon(rule)
        case policy.Isolate():
            return Isolate(rule)
        case policy.Haproxy():
            return Haproxy(rule)
        case policy.Drain():
            return Slurm(rule)
        case policy.Command():
            return Command(rule)
    raise TypeError(rule)
