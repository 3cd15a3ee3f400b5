"""Silences, and the commands that have been applied."""

from dataclasses import dataclass, field
from typing import Any, Final

from hoplens_streams.detect.incidents.scene import Scene

MAX_CONTROLS: Final = 2000
"""Silences, and ids of commands that are remembered."""

NAMES: Final = ("incident_id", "replica", "node", "model", "service")

Row = dict[str, Any]


@dataclass(slots=True)
class Silence:
    names: dict[str, str]
    time: int
    until: int


@dataclass
class Controls:
    applied: list[int] = field(default_factory=list)
    silences: list[Silence] = field(default_factory=list)
    pending: list[tuple[str, int, str]] = field(default_factory=list)
    """The action, incident and author of the commands that await the next `advance`."""

    def add(self, row: Row) -> None:
        if row["id"] in self.applied:
            return
        self.applied = [*self.applied[1 - MAX_CONTROLS :], row["id"]]
        self.pending.append((row["action"], row["incident_id"] or 0, row["who"]))
        names = {name: str(row[name]) for name in NAMES if row[name] is not None}
        if row["action"] == "silence" and names and row["until"] is not None:
            if any(own.names == names and own.time > row["time"] for own in self.silences):
                return
            others = [own for own in self.silences if own.names != names]
            self.silences = sorted(
                [*others, Silence(names, row["time"], row["until"])], key=lambda s: s.until
            )[-MAX_CONTROLS:]

    def silenced_until(self, incident_id: int, names: Row, scene: Scene) -> int | None:
        """All its replicas and nodes must be covered, so that a silence of one hides no wider fault."""
        silences = [own for own in self.silences if own.until > max(scene.now_ns, own.time)]
        if not silences:
            return None
        whole = {"incident_id": str(incident_id), "model": names["model"], "service": names["service"]}
        replicas = ((name, scene.replica(name)) for name in names["replicas"])
        places = [
            {"replica": name, "node": own.node, "model": own.model, "service": own.service}
            for name, own in replicas
        ]
        covered = {place["node"] for place in places}
        places += [{"node": node} for node in names["nodes"] if node not in covered]
        ends = [
            max((own.until for own in silences if own.names.items() <= (whole | place).items()), default=0)
            for place in places or [{}]
        ]
        return min(ends) or None
