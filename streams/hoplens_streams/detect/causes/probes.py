"""What active probes found. It opens no incident, and is evidence for one on the same replica or node."""

from typing import Final

from hoplens_schemas.clock import SECOND
from hoplens_streams.detect.causes.family import Family
from hoplens_streams.detect.incidents.scene import Evidence, Finding, Scene

_BEFORE_NS = 15 * 60 * SECOND
"""A finding that is older than this when the trouble begins may have been dealt with."""
_HOPS = {"replica": ("cluster",), "host": ("cluster",), "network": ("switch", "storage", "cluster")}


def _refine(finding: Finding, scene: Scene) -> bool:
    replicas = finding.replicas or scene.replicas_on(finding.node)
    places = {name: scene.replica(name).probes for name in replicas}
    for place, facts in [*places.items(), ("", scene.node(finding.node).facts.get("probe", []))]:
        recent = [fact for fact in facts if fact.at >= finding.first_ns - _BEFORE_NS]
        for kind in sorted({fact.detail for fact in recent if finding.hop in _HOPS.get(fact.detail, ())}):
            own = [fact for fact in recent if fact.detail == kind]
            words = "; ".join(fact.note for fact in own if fact.at == own[-1].at)
            finding.evidence[f"probe {kind} {place}"] = Evidence(
                "unknown", f"a probe found: {words}", "explains", replica=place
            )
    return True


FAMILY: Final = Family((), (), {}, refine=_refine)
