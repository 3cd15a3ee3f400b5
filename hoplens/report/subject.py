"""What every section is drawn from."""

from dataclasses import dataclass
from functools import cached_property

from hoplens.explain.table import Row
from hoplens.report.extent import Extent, Period
from hoplens.report.incidents import Incidents
from hoplens.report.marks import Marks
from hoplens.report.models import MOST_DRAWN, Model
from hoplens.report.waits import Waits, read_waits
from hoplens_schemas.site import Site

NO_REQUESTS_STEP = (
    "Capture both directions of the traffic to the inference servers, and name them with --server."
)
NO_REQUESTS = f"No answered request is in this range. {NO_REQUESTS_STEP}"


@dataclass(frozen=True)
class Subject:
    extent: Extent
    site: Site
    incidents: Incidents
    models: list[Model]
    marks: Marks
    objectives: dict[Period, list[Row]]
    """The rows of the query `objectives`."""

    def objectives_of(self, model: Model) -> list[Row]:
        """Its own and its service's, the worst first."""
        names = {model.health["model"], *model.services}
        rows = self.objectives[model.whole]
        return [row for row in rows if not row["tenant"] and (row["model"] or row["service"]) in names]

    @property
    def answering(self) -> list[Model]:
        """The models that get charts of their times."""
        return [model for model in self.models if model.health["answered"]][:MOST_DRAWN]

    @cached_property
    def waits(self) -> dict[str, Waits]:
        """Those of `answering`, by their keys."""
        return read_waits(self.answering)
