"""What a section hands to the page. All text is plain; the page escapes it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hoplens.explain.table import Table
from hoplens.report.words import told_apart

Figure = dict[str, Any]


class Keyed(NamedTuple):
    """A name with the colour that stands for it in the charts."""

    text: str
    colour: str


class Link(NamedTuple):
    """To the view of a section that has this key. It is left out if there is none."""

    text: str
    anchor: str
    key: str
    zoom: tuple[str, str] | None = None
    """The part of the view's time axis to show."""


@dataclass(frozen=True)
class View:
    """One of the charts that a reader can choose from in a section."""

    label: str
    finding: str
    figure: Figure | None = None
    table: Table | None = None
    notes: list[str] = field(default_factory=list)
    simulated: bool = False
    times_ns: tuple[int, int] | None = None
    """The period that it covers, unless that is the whole range."""
    key: str = ""
    alarm: str = ""
    """Said before all else, as a failure is."""
    first_table: Table | None = None
    marks: str = ""
    """What is marked on its time axis."""
    legend: list[Keyed] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    commands: list[tuple[str, str]] = field(default_factory=list)
    """Each as its purpose and its text."""


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    views: list[View]
    missing: str
    """Shown if it has no view: why, and how to get one."""
    notes: list[str] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        starts = [view.times_ns[0] if view.times_ns else 0 for view in self.views]
        return told_apart([view.label for view in self.views], starts)
