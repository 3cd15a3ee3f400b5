"""A new version that is slower, or fails more, than the one that it replaces."""

from typing import Final

from hoplens_schemas.clock import SECOND
from hoplens_streams.detect.causes.family import Cause, Family
from hoplens_streams.detect.incidents.scene import Evidence, Finding, Scene

_FROM_THE_START_NS = 180 * SECOND
"""A fault that shows this soon after a replica's first request came with the replica."""
_PROVEN_NS = 240 * SECOND
"""A replica that has served this long without suspicion shows that its version is sound."""
_EFFECTS = {"slow_replica", "errors", "hung_replica"}

_CAUSES = (Cause("bad_deploy", 40, "Stop the rollout, and roll back to the version before."),)


def _refine(finding: Finding, scene: Scene) -> bool:
    if not finding.causes & _EFFECTS:
        return True
    for name in finding.replicas:
        replica = scene.replica(name)
        previous = scene.version_before(replica)
        if (
            previous
            and finding.first_ns - replica.first_ns <= _FROM_THE_START_NS
            and not _proven(name, scene)
        ):
            words = f"version {replica.version} does this from its first requests, and {previous} did not"
            finding.evidence["version"] = Evidence("bad_deploy", words, last=True, replica=name)
            finding.version = replica.version
    return True


def _proven(name: str, scene: Scene) -> bool:
    own = scene.replica(name)
    suspects = {alarm.subject for alarm in scene.of(own.group)}
    siblings = (scene.replica(other) for other in scene.members(own.group) if other not in suspects)
    return any(
        other.version == own.version and scene.now_ns - other.first_ns >= _PROVEN_NS for other in siblings
    )


FAMILY: Final = Family(_CAUSES, (), {}, refine=_refine)
