"""Checkpoints that parse, but whose values make no sense."""

import pytest

from hoplens_schemas.site import Site
from hoplens_streams.match.stage import MatchStage
from hoplens_streams.worker import snapshot
from hoplens_streams.worker.effects import Mark
from hoplens_streams.worker.lane import Lane
from tests.streams.worker.chain import Chain
from tests.support.traffic import reports


@pytest.mark.parametrize(
    "damage",
    [lambda sources: sources.pop("a"), lambda sources: sources["a"].update(moved_at=[])],
    ids=["unknown source", "wrong type"],
)
def test_router_refuses_them_at_once(damage):
    chain = Chain(Site())
    chain.source("a", "edge").publish(reports("edge", 5, steps=1)[0])
    chain.tick()
    values, _ = snapshot.unpack(chain.router.save())
    chain.new_router().restore(snapshot.pack(values))
    damage(values["timelines"]["sources"])
    with pytest.raises(ValueError, match=r"does not know|moved_at"):
        chain.new_router().restore(snapshot.pack(values))


def test_stage_that_cannot_save_its_state_still_starts_over(monkeypatch):
    lane = Lane(MatchStage, Site(), 1)
    lane.note(0, Mark(1))
    lane.advance()
    monkeypatch.setattr(lane.stage, "save", lambda: 1 / 0)
    assert lane.start_over() == {}
    assert lane.stage is None
