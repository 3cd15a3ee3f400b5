"""What every section is drawn from."""

from dataclasses import dataclass

from hoplens.report.extent import Extent
from hoplens.report.incidents import Incidents
from hoplens.report.services import Service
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
    services: list[Service]
    other_services: int
    """How many more there are."""

    @property
    def answering(self) -> list[Service]:
        return [service for service in self.services if service.totals["answered"]]
