"""The order of the stages, and running them in one process.

Both runners route alike. A collector's batch goes to the first stage that takes its record. A stage's
output goes to the next stage that takes it, and to the store if its record is stored. So a stage passes
on what collectors sent it, if that is to be stored; and it does not pass on what a stage sent it.
A record that later stages list under `broadcast` goes to every partition of each of them.
"""

from collections import Counter
from collections.abc import Iterable

from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.windows import ACCEPTANCES, MOVED_BASELINES
from hoplens_schemas.site import Site
from hoplens_streams.detect.incidents.stage import IncidentStage
from hoplens_streams.detect.stage import DetectStage
from hoplens_streams.detect.upgrade import FORMER_INPUTS
from hoplens_streams.detect.windows.stages import NodeWindows, RequestWindows
from hoplens_streams.enrich.stage import EnrichStage
from hoplens_streams.match.gateway_stage import GatewayStage
from hoplens_streams.match.stage import MatchStage
from hoplens_streams.sessions.stage import SessionStage
from hoplens_streams.stage import Stage

STAGES: tuple[type[Stage], ...] = (
    MatchStage,
    GatewayStage,
    EnrichStage,
    NodeWindows,
    SessionStage,
    RequestWindows,
    DetectStage,
    IncidentStage,
)
_BACKWARD = (ACCEPTANCES, MOVED_BASELINES)
"""Rare records that go to the detect stage from itself or the next stage. No watermark covers them."""


def next_stage(record: Record, after: int = -1) -> int | None:
    """The index of the first stage beyond `after` that takes this record."""
    after = -1 if record in _BACKWARD else after
    index = next((i for i in range(after + 1, len(STAGES)) if record in STAGES[i].inputs), None)
    # It takes those only from messages that an earlier release left in its log.
    return None if index is not None and STAGES[index] is DetectStage and record in FORMER_INPUTS else index


class Pipeline:
    """All stages, each with one partition."""

    def __init__(self, site: Site) -> None:
        self.stages = [stage(site) for stage in STAGES]

    def step(self, batches: Iterable[Batch], watermark_ns: int) -> list[Batch]:
        """Run collectors' batches through every stage, and return what is to be stored."""
        results = []
        for batch in batches:
            if not self._route(batch, -1) and batch.record.stored:
                results.append(batch)
        for index, stage in enumerate(self.stages):
            for batch in stage.advance(watermark_ns):
                self._route(batch, index)
                if batch.record.stored:
                    results.append(batch)
        return results

    @property
    def counters(self) -> Counter[str]:
        return sum((stage.counters for stage in self.stages), Counter())

    def _route(self, batch: Batch, after: int) -> bool:
        for stage in self.stages[after + 1 :]:
            if batch.record in stage.broadcast:
                stage.feed(batch)
        index = next_stage(batch.record, after)
        if index is not None:
            self.stages[index].feed(batch)
        return index is not None
