"""How long a replica may give no output. A sample's `count` is the attempts that wait."""

import numpy as np

from hoplens_streams.detect.expect.block import Block
from hoplens_streams.detect.expect.peers import Profile
from hoplens_streams.detect.expect.profiles import by_profile

_PATIENCE_MS, _MOST_PATIENCE_MS = 6000, 50_000
_WORK_ALLOWED = 2.5
_ONE_WAITING = 4
"""In nats. It takes two attempts that wait in vain before anything speaks for a hang."""


def weigh(block: Block, profiles: dict[int, Profile]) -> None:
    """A whole answer is silent until it is done, and a long prompt holds up all others."""
    rows = block.of_mode("silence")
    block.evidence[rows, 0] = -2 * _ONE_WAITING * (block["value"][rows] == 0)
    if not len(rows := rows[block["value"][rows] > 0]):
        return
    streams, wholes = (
        by_profile(block, rows, block.labels.hashes(np.full(len(rows), block.labels.ranks[name])))
        for name in ("prefill", "whole")
    )
    limits, (chances, counts) = np.full(len(block.keys), np.inf), np.zeros((2, len(block.keys)))
    for key, own in streams:
        if (profile := profiles.get(key)) and profile.shape:
            sizes = block["size"][own]
            longest = profile.shape.usual(sizes) * np.exp(profile.shape.oversize(sizes))
            limits[own] = _PATIENCE_MS + _WORK_ALLOWED * longest
            limits[own] = limits[own].clip(max=_MOST_PATIENCE_MS)
            counts[own] = profile.facts.recent
    for key, own in wholes:
        if profile := profiles.get(key):
            tail_ms, share = profile.shape.tail_ms if profile.shape else np.inf, profile.facts.recent
            chances[own] = share / np.maximum(share + counts[own], 1) * (block["value"][own] < 2 * tail_ms)
            limits[own] = np.where(counts[own] > 0, limits[own], _PATIENCE_MS + 2 * tail_ms)
    evidence = -np.log(np.maximum(chances[rows], 0.02)) * block["count"][rows] - _ONE_WAITING
    block.evidence[rows, 0] = evidence.clip(0) * (block["value"][rows] > limits[rows])
    block.abnormal[rows], block.usual[rows] = block.evidence[rows, 0] > 0, limits[rows].clip(max=1e9)
