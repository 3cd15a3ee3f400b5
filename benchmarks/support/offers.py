"""The coordinator by itself, on the routers' offers for a cluster of any size with the load of mix.py."""

import time
from collections import Counter
from collections.abc import Iterator

from benchmarks.support.mix import NODES_PER_TAP
from hoplens_schemas import topics
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import Site
from hoplens_streams.worker import protocol
from hoplens_streams.worker.coordinator import Coordinator
from hoplens_streams.worker.heap import collect_garbage_rarely
from hoplens_streams.worker.loop import INTERVAL_BYTES
from hoplens_streams.worker.messages import COORDINATOR, Message, Output, Partition
from hoplens_streams.worker.timelines import Labels

_START_NS = 1_800_000_000 * SECOND
_STEPS = 6
_HOST_MESSAGES_S, _TAP_MESSAGES_S = 5, 8


def coordinator_cores(nodes: int, partitions: int) -> float:
    """Its CPU time for a second of the cluster's, checkpoints included."""
    site, spent_s = Site(), 0.0
    collect_garbage_rarely()
    task = Coordinator(site, "pipeline", partitions)
    for step, values in enumerate(_steps(nodes, partitions, int(site.worker.step_s))):
        now_ns, began_s = _START_NS + (step + 1) * int(site.worker.step_s) * SECOND, time.thread_time()
        for value in values:
            task.handle(Message(COORDINATOR, task.offset, now_ns, value), output := Output())
            task.offset += 1
        assert len(output.messages) == partitions, "it made no plan"
        # The first step meets every source for the first time.
        spent_s += (time.thread_time() - began_s) * bool(step)
    began_s, size = time.thread_time(), len(task.save())
    saving = (time.thread_time() - began_s) / (site.worker.checkpoint_s * (1 + size // INTERVAL_BYTES))
    return spent_s / (_STEPS * site.worker.step_s) + saving


def _steps(nodes: int, partitions: int, step_s: int) -> Iterator[list[bytes]]:
    """What the coordinator's topic gets in each step."""
    sources = [(f"host/gpu-{node}@1", Labels()) for node in range(nodes)]
    for tap in ("edge", "cluster", "storage"):
        sources += [(f"packets/{tap}-{n}@1", Labels(taps=(tap,))) for n in range(0, nodes, NODES_PER_TAP)]
    names, offsets = topics.collector_topics()[:_HOST_MESSAGES_S], Counter[tuple[int, int]]()
    for step in range(_STEPS + 1):
        values = [protocol.encode(protocol.Done(number, 2**62)) for number in range(partitions)]
        for router in range(partitions):
            own, sent, headers = sources[router::partitions], [], list[protocol.Header]()
            for source, (_, labels) in enumerate(own):
                each = _TAP_MESSAGES_S if labels.taps else _HOST_MESSAGES_S
                for sequence in range(step * step_s * each, (step + 1) * step_s * each):
                    phase_ns = source * (SECOND - 1000) // len(own) + sequence % each
                    sent.append((_START_NS + sequence // each * SECOND + phase_ns, source, sequence))
            for ns, source, sequence in sorted(sent):
                topic = sequence % len(names)
                offset = offsets[topic, router]
                offsets[topic, router] += 1
                headers.append((topic, source, offset, offset + 1, ns, sequence, ns, ns, 0, 8))
            public = [Partition(name, router) for name in names]
            values.append(protocol.encode(protocol.Offer(router, public, own, headers, False, 0)))
        yield values
