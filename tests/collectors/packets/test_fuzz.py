"""Damaged traffic must never take the engine out of bounds, or lose a frame from the counts."""

import random

import numpy as np
import pytest

from hoplens_collectors.packets.files import read_capture
from hoplens_collectors.packets.frames import Frames
from hoplens_schemas.site import Site
from tests.support import needs
from tests.support.packets import collect_blocks, total

SITES = (
    Site(link_rate="1Mbit", capture={"max_flows": 2}),
    Site(storage_servers=["0.0.0.0/0", "::/0"]),
    Site(taps={"edge": {"timestamps": "metamako"}}),
)


def damaged(frames, rng):
    index = frames.index[:400].copy()
    data = frames.data[: (index["offset"] + index["captured"]).max()].copy()
    for frame in index[rng.random(len(index)) < rng.choice([0.02, 0.3])]:
        place = frame["offset"] + rng.integers(max(min(frame["captured"], rng.choice([80, 200, 9999])), 1))
        data[place : place + rng.integers(1, 5)] = rng.choice([0, 1, 10, 0x7F, 0x80, 0xFF, rng.integers(256)])
    cut = rng.random(len(index)) < rng.choice([0, 0.1])
    index["captured"][cut] = np.minimum(index["captured"][cut], rng.integers(0, 150, cut.sum()))
    order = np.argsort(np.arange(len(index)) + rng.normal(0, rng.choice([0, 2]), len(index)))
    return Frames(data, index[order[rng.random(len(index)) >= rng.choice([0, 0.1])]])


def samples():
    public = needs.shared("public", "captures")
    return [*sorted(public.glob("*.pcap*")), *sorted(needs.shared("corpus").glob("stream-*/edge.pcap.gz"))]


@pytest.mark.parametrize("seed", range(4))
def test_damaged_real_traffic_never_faults(seed):
    rng = np.random.default_rng(seed)
    for path in samples():
        frames = damaged(next(read_capture(str(path))), rng)
        rows = collect_blocks([frames], random.Random(f"{seed}{path.name}").choice(SITES))
        assert total(rows["captures"], "frames") == len(frames.index)
