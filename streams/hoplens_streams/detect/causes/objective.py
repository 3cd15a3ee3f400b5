"""Objectives that are missed, or soon will be, while no fault explains it. `objectives` judges them."""

from typing import Final

from hoplens_streams.detect.causes.family import Cause, Family
from hoplens_streams.detect.incidents.scene import Finding, Scene
from hoplens_streams.detect.signals import Signal

_CAUSES = (
    Cause(
        "budget_burn",
        10,
        "No hop stands out from its baseline: run `hoplens advise` to check capacity and balance.",
    ),
    Cause(
        "objective_at_risk",
        20,
        "Add capacity or shed load before the limit is reached; see `hoplens advise`.",
        doubt=0.3,
    ),
)

_SIGNALS = tuple(
    Signal(cause.name, "told", None, cause.name, "{note}", place="group", window_s=360) for cause in _CAUSES
)


def _refine(finding: Finding, scene: Scene) -> bool:
    if finding.causes & {cause.name for cause in _CAUSES}:
        finding.scope = "objective"
    return True


FAMILY: Final = Family(_CAUSES, _SIGNALS, {}, refine=_refine)
