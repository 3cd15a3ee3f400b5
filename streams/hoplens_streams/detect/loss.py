"""Loss between the edge and cluster taps, from the two taps' counts for one connection.

A segment that is lost between them passes the first tap twice, and fills a hole at the second. Loss before
both taps fills a hole at both, and loss after both is a repeat at both. A tap's own loss causes no repeat.
"""

from dataclasses import dataclass, field

from hoplens_streams.detect.readings import Reading, Sample
from hoplens_streams.detect.signals import SIGNALS

MAX_FLOWS = 20_000
_HEAVY_SEGMENTS = 10
_HEAVY_SHARE = 0.05


@dataclass(slots=True)
class Flow:
    node: str = ""
    views: dict[str, list[int]] = field(default_factory=dict)
    """By role: start, packets, and the client's and the server's repeats and refills."""
    counted: int = 0
    collided: bool = False


def losses(flows: dict[str, Flow], reading: Reading) -> list[Reading]:
    """Take one role's connections, and return what they add to `loss` and `colliding_senders`."""
    found = []
    for sample in reading.samples:
        name, *numbers = sample.note.rsplit(" ", 8)
        counts, key = [int(number) for number in numbers[2:]], f"{name} {numbers[0]}"
        flow = flows.pop(key, None)
        if flow is None or flow.views.get(reading.subject, counts)[0] != counts[0]:
            flow = Flow()
        flows[key], flow.views[reading.subject] = flow, counts
        if reading.subject == "cluster":
            flow.node = reading.node
        if len(flow.views) == 2:
            for signal, count in _news(flow).items():
                if count:
                    found.append(
                        Reading(SIGNALS[signal], flow.node, "", [Sample(sample.at, count, 0, "")], 1, count)
                    )
    return found


def _news(flow: Flow) -> dict[str, int]:
    _, packets, sent_in, outer_holes_in, _, outer_holes_out = flow.views["edge"]
    _, _, _, inner_holes_in, sent_out, inner_holes_out = flow.views["cluster"]
    inward = max(min(sent_in, inner_holes_in - outer_holes_in), 0)
    outward = max(min(sent_out, outer_holes_out - inner_holes_out), 0)
    heavy = inward >= max(_HEAVY_SEGMENTS, _HEAVY_SHARE * packets) and not outward
    news = {"loss": max(inward + outward - flow.counted, 0), "colliding_senders": int(heavy > flow.collided)}
    flow.counted, flow.collided = max(flow.counted, inward + outward), flow.collided or heavy
    return news
