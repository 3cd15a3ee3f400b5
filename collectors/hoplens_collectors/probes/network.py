"""One node's part of the mesh: which peers it probes, how often, and what it can conclude alone."""

import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence

from hoplens_collectors.probes.mesh import path_fault, slow_host
from hoplens_collectors.probes.pinger import Address, Pinger
from hoplens_collectors.probes.results import FAULTS, Result, twins_median

PORT = 9746
MOST_PEERS = 32
"""In a larger mesh each node probes so many, spread over the list."""


def chosen_peers(node: str, names: Sequence[str]) -> list[str]:
    """Every node takes the same steps around the sorted list, so each is probed by as many as it probes."""
    ring = sorted(names)
    count = min(len(ring) - 1, MOST_PEERS)
    steps = (1 + turn * (len(ring) - 1) // count for turn in range(count))
    return [ring[(ring.index(node) + step) % len(ring)] for step in steps]


def rounds(
    node: str, mesh: Mapping[str, Address], per_s: float, interval_s: float, stop: threading.Event
) -> Generator[list[Result], None, None]:
    """The results of each interval, and an empty list in each second between, until `stop` is set."""
    pinger = Pinger(mesh[node], {name: address for name, address in mesh.items() if name != node})
    peers, turn = chosen_peers(node, list(mesh)), 0
    next_round = next_beat = time.monotonic()
    next_round += interval_s
    try:
        while not stop.is_set():
            pinger.send(peers[(turn := turn + 1) % len(peers)])
            pinger.serve(1 / per_s)
            if (now := time.monotonic()) >= next_round:
                next_round = now + interval_s
                yield judged(pinger.take_results())
            elif now >= next_beat:
                next_beat = now + 1
                yield []
    finally:
        pinger.close()


def judged(results: list[Result]) -> list[Result]:
    for result in results:
        usual_ms = twins_median(result, results, lambda twin: twin.latency_ms)
        if fault := path_fault(result, usual_ms):
            result.blame(*fault)
        usual_ms = twins_median(result, results, lambda twin: twin.target_delay_ms)
        if detail := slow_host(result.target_delay_ms, usual_ms):
            result.blame("slow", detail)
    return results


def findings(node: str, results: Sequence[Result]) -> Iterator[tuple[str, str]]:
    """A few bad paths point at their far ends. If most are bad, what they share is this node."""
    answered = [result for result in results if result.verdict != "silent"]
    bad = [result for result in answered if result.verdict in FAULTS]
    if len(bad) > 1 and 2 * len(bad) > len(answered):
        yield (
            node,
            f"probes from {node}: {len(bad)} of its {len(answered)} paths are bad, as in {bad[0].detail}",
        )
    else:
        yield from (
            (result.target, f"probes from {node} to {result.target}: {result.detail}") for result in bad
        )
