"""Checkpoints that parse, but whose values make no sense."""

import json

import pyarrow as pa
import pytest

from hoplens_schemas.site import Site
from hoplens_streams.worker import snapshot
from hoplens_streams.worker.messages import COORDINATOR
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
        lambda saved: saved.update(offset={}),
    ],
    ids=["unknown source", "wrong type", "half a hole", "no pair", "no number"],
)
def test_coordinator_refuses_them_at_once(damage):
    chain = Chain(Site())
    chain.source("a", "edge").publish(reports("edge", 5, steps=1)[0])
    chain.step()
    values, _ = snapshot.unpack(chain.tasks[COORDINATOR].save())
    chain.new_task(COORDINATOR).restore(snapshot.pack(values))
    damage(values)
    with pytest.raises((ValueError, TypeError), match=r"does not know|moved_at|holes|held|not .dict"):
        chain.new_task(COORDINATOR).restore(snapshot.pack(values))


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
