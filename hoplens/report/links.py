"""The ways from the first screen, and from each incident, to the evidence."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hoplens.report import charts
from hoplens.report.incidents import Incident
from hoplens.report.models import Model
from hoplens.report.sections import Link, Section
from hoplens.report.subject import Subject
from hoplens.report.timeline import node_key
from hoplens_schemas.clock import SECOND


class Anchor(NamedTuple):
    text: str
    target: str
    """The id of a view's element."""
    zoom: tuple[str, str] | None


class Links:
    def __init__(self, subject: Subject, sections: Sequence[Section]) -> None:
        self._subject = subject
        self._ids = {
            (section.anchor, view.key): f"{section.anchor}-{number}"
            for section in sections
            for number, view in enumerate(section.views, 1)
        }

    def resolved(self, links: Iterable[Link]) -> list[Anchor]:
        return [
            Anchor(link.text, target, link.zoom)
            for link in links
            if (target := self._ids.get((link.anchor, link.key)))
        ]

    def of_model(self, model: Model) -> list[Anchor]:
        own = [one for one in self._subject.incidents.listed if model.suffers(one) and one.row["unsettled"]]
        links = [
            Link("Replicas", "replicas", model.key),
            Link("A failure", "request", f"failed {model.key}"),
            Link("Hops", "hops", model.key),
        ]
        if self._subject.objectives_of(model):
            links.append(Link("Objectives", "objectives", str(model.whole.start_ns)))
        return [Anchor(one.key, f"incident-{one.number}", None) for one in own[:3]] + self.resolved(links)

    def of_incident(self, incident: Incident) -> list[Anchor]:
        return self.resolved(self._evidence(incident))

    def _evidence(self, incident: Incident) -> Iterator[Link]:
        yield Link("Its replica beside the peers", "replicas", incident.key)
        yield Link("The request that it hit hardest", "request", incident.key)
        if (period := incident.period) is None or incident.close_up is None:
            return
        start_ns, end_ns = incident.close_up.times_ns
        zoom = charts.at(start_ns / SECOND), charts.at(end_ns / SECOND)
        for model in [model for model in self._subject.answering if model.suffers(incident)][:1]:
            if not incident.row["replicas"]:
                yield Link("The replicas at that time", "replicas", model.key, zoom)
            yield Link("The hops at that time", "hops", model.key, zoom)
        for node in incident.row["nodes"][:1]:
            yield Link(f"All layers of {node}", "layers", node_key(period, node), zoom)
