"""Checkpoints that parse, but whose values make no sense."""

import json

import pyarrow as pa
import pytest

from hoplens_schemas.site import Site
from hoplens_streams.columns import with_columns
from hoplens_streams.detect.baseline import Baselines
from hoplens_streams.match.stage import MatchStage
from hoplens_streams.worker import snapshot
from hoplens_streams.worker.effects import Mark
from hoplens_streams.worker.lane import Lane
from tests.streams.worker.chain import Chain
from tests.support import capped
from tests.support.traffic import reports


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: saved["timelines"]["sources"].pop("a"),
        lambda saved: saved["timelines"]["sources"]["a"].update(moved_at=[]),
        lambda saved: saved["timelines"]["sources"]["a"].update(holes=[[1]]),
        lambda saved: saved["timelines"]["open"][0].update(held=[[1, 2, 3]]),
        lambda saved: saved.update(sequence={}),
    ],
    ids=["unknown source", "wrong type", "half a hole", "no pair", "no number"],
)
def test_router_refuses_them_at_once(damage):
    chain = Chain(Site())
    chain.source("a", "edge").publish(reports("edge", 5, steps=1)[0])
    chain.tick()
    values, _ = snapshot.unpack(chain.router.save())
    chain.new_router().restore(snapshot.pack(values))
    damage(values)
    with pytest.raises((ValueError, TypeError), match=r"does not know|moved_at|holes|held|not .dict"):
        chain.new_router().restore(snapshot.pack(values))


@pytest.mark.parametrize("count", [-1, 241])
def test_baseline_with_an_impossible_count_is_refused(count):
    baselines = Baselines()
    baselines.add(["series"], 1)
    Baselines.restore(baselines.save())
    with pytest.raises(ValueError, match="0 to 240 samples"):
        Baselines.restore(with_columns(baselines.save(), count=[count]))


def load_checkpoint_that_unpacks_past_the_limit():
    zeros, sink = pa.record_batch({"n": pa.repeat(0, 1 << 20)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, zeros.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        for _ in range(snapshot.MAX_BYTES // zeros.nbytes + 1):
            writer.write_batch(zeros)
    stream = bytes(sink.getvalue())
    head = json.dumps({"format": snapshot.FORMAT, "values": {}, "tables": {"rows": len(stream)}})
    with pytest.raises(ValueError, match="and the limit is 1,073,741,824"):
        snapshot.unpack(head.encode() + b"\n" + stream)


def test_checkpoint_that_stands_for_too_much_is_refused_in_little_memory():
    capped.call(load_checkpoint_that_unpacks_past_the_limit, memory_mb=500, cpu_s=30)


def test_stage_that_cannot_save_its_state_still_starts_over(monkeypatch):
    lane = Lane(MatchStage, Site(), 1)
    lane.note(0, Mark(1))
    lane.advance()
    monkeypatch.setattr(lane.stage, "save", lambda: 1 / 0)
    assert lane.start_over() == {}
    assert lane.stage is None
