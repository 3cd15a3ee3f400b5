"""The target of each rule."""

from collections.abc import Callable
from typing import Any

from hoplens.mitigate import policy
from hoplens.mitigate.targets.alertmanager import Alertmanager
from hoplens.mitigate.targets.base import Job, Target
from hoplens.mitigate.targets.command import Command
from hoplens.mitigate.targets.haproxy import Haproxy
from hoplens.mitigate.targets.kubernetes import Cordon, Isolate
from hoplens.mitigate.targets.slurm import Slurm
from hoplens.mitigate.targets.webhook import Webhook
from hoplens_schemas.errors import InputError

_TARGETS: dict[str, Callable[[Any], Target]] = {
    "webhook": Webhook,
    "alertmanager": Alertmanager,
    "cordon": Cordon,
    "isolate": Isolate,
    "haproxy": Haproxy,
    "drain": Slurm,
    "command": Command,
}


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
            target = _TARGETS[rule.kind](rule)
        except InputError as error:
            raise InputError(f"{name}.{error}") from error
        targets[name] = DryRun(target) if settings.dry_run else target
    return targets
