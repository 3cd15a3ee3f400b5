"""Names the node or link that the mesh's bad paths share."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hoplens_collectors.probes.results import Result

_LEAST_LOST, _LEAST_LOSS = 2, 0.01
_SLOW_FACTOR = 3
_SLOW_WIRE_MS, _SLOW_HOST_MS = 0.5, 20
_MOST = 0.6
"""The share of a node's paths, or of those between two groups, that must be bad to blame their link."""

Faults = dict[tuple[str, str], str]


def path_fault(path: Result, usual_ms: float | None) -> tuple[str, str] | None:
    """The verdict and its reason, if the wire loses packets or is slow."""
    if path.sent and path.lost and path.lost >= max(_LEAST_LOST, _LEAST_LOSS * path.sent):
        return "lossy", f"{path.lost} of {path.sent} probes lost"
    if usual_ms is not None and (path.latency_ms or 0) > _SLOW_FACTOR * usual_ms + _SLOW_WIRE_MS:
        return "slow", f"a round trip of {path.latency_ms:.2f} ms on the wire, against {usual_ms:.2f} ms"
    return None


def slow_host(delay_ms: float | None, usual_ms: float | None) -> str | None:
    if usual_ms is None or (delay_ms or 0) <= _SLOW_FACTOR * usual_ms + _SLOW_HOST_MS:
        return None
    return f"the host takes {delay_ms:.1f} ms to answer, against {usual_ms:.2f} ms"


def locate(paths: Sequence[Result]) -> Iterator[str]:
    """A sentence for each fault. A path's `source` is the node that probed."""
    answered = [path for path in paths if path.sent]
    for node in sorted({path.target for path in paths} - {path.target for path in answered}):
        yield f"{node} answers nobody: it, its link or its prober is down"
    yield from _slow_hosts(answered)
    # The lower quartile, since a link between two halves slows over half of the paths.
    latencies = sorted(path.latency_ms for path in answered if path.latency_ms is not None)
    usual_ms = latencies[len(latencies) // 4] if latencies else None
    pairs = {(path.source, path.target) for path in answered}
    bad = {(p.source, p.target): fault[1] for p in answered if (fault := path_fault(p, usual_ms))}
    reached = {target for _, target in pairs}
    for path in paths:
        if not path.sent and path.target in reached:
            bad[path.source, path.target] = "no answer"
    pairs |= bad.keys()
    for explain in (_own_links, _shared_links):
        yield from explain(pairs, bad)
    for (source, target), detail in sorted(bad.items()):
        yield f"the path from {source} to {target}, which shares its fault with no other: {detail}"


def _slow_hosts(paths: Sequence[Result]) -> Iterator[str]:
    delays = defaultdict(list)
    for path in paths:
        if path.target_delay_ms is not None:
            delays[path.target].append(path.target_delay_ms)
    medians = {node: statistics.median(own) for node, own in sorted(delays.items())}
    for node, delay_ms in medians.items():
        if detail := slow_host(delay_ms, statistics.median_low(medians.values())):
            yield f"the node {node} itself, and not its link: {detail}"


def _own_links(pairs: set[tuple[str, str]], bad: Faults) -> Iterator[str]:
    """Nodes whose paths are bad, while the paths among their peers are good. Those leave `bad`."""
    while bad:
        by_node: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
        for pair in pairs:
            for node in pair:
                by_node[node].add(pair)
        node = max(sorted(by_node), key=lambda name: len(by_node[name] & bad.keys()) / len(by_node[name]))
        own = by_node[node]
        faults = sorted(own & bad.keys())
        ends = {end for pair in faults for end in pair} - {node}
        # Behind a link that it shares, a node still reaches its neighbours, whose other paths are bad too.
        near = {end for pair in own for end in pair} - ends - {node}
        shared = [pair in bad for pair in pairs - own if set(pair) & near and set(pair) & ends]
        if len(faults) < _MOST * len(own) or len(ends) < 2 or (shared and statistics.mean(shared) >= _MOST):
            return
        if len(bad) == len(pairs):
            return
        yield f"the link of {node}: {len(faults)} of its {len(own)} paths are bad, as in {bad[faults[0]]}"
        pairs -= own
        for pair in faults:
            del bad[pair]


def _shared_links(pairs: set[tuple[str, str]], bad: Faults) -> Iterator[str]:
    """Two groups that are well within, and bad between. Those leave `bad`."""
    if len(bad) < 4:
        return
    if len(bad) == len(pairs):
        yield f"what all nodes share, such as their switch: every path is bad, as in {bad[min(bad)]}"
        bad.clear()
        return
    # Each node joins the end of one bad path whose troubles are more like its own.
    troubles = defaultdict(set)
    for source, target in bad:
        troubles[source].add(target)
        troubles[target].add(source)
    one, other = max(sorted(bad), key=lambda pair: len(troubles[pair[0]]) + len(troubles[pair[1]]))
    side = {n for n, own in troubles.items() if len(own & troubles[one]) > len(own & troubles[other])} | {one}
    rest = troubles.keys() - side
    between = {pair for pair in pairs if set(pair) & side and set(pair) & rest}
    faults = sorted(between & bad.keys())
    if min(len(side), len(rest)) > 1 and len(faults) >= _MOST * len(between):
        groups = sorted(", ".join(sorted(group)) for group in (side, rest))
        yield (
            f"the link between [{groups[0]}] and [{groups[1]}]: {len(faults)} of the {len(between)} paths "
            f"across it are bad, as in {bad[faults[0]]}"
        )
        for pair in faults:
            del bad[pair]
