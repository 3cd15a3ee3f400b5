"""The way to the replicas: clients' networks, the switch and the gateway."""

from collections.abc import Iterator
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.records.bursts import MICROBURSTS
from hoplens_schemas.records.connections import CONNECTIONS
from hoplens_schemas.records.incidents import REQUEST_TIMINGS
from hoplens_schemas.records.ports import SWITCH_SAMPLES
from hoplens_schemas.records.windows import REQUEST_WINDOWS
from hoplens_streams.columns import equals, flags, floats, integers, span_ms
from hoplens_streams.detect.causes.family import (
    Cause,
    Family,
    event,
    latency,
    level,
    nodes_at,
    per_request,
    rate,
    share,
)
from hoplens_streams.detect.causes.monitoring import sees_everything
from hoplens_streams.detect.incidents.scene import Alarm, Scene
from hoplens_streams.detect.windows.memory import Flow
from hoplens_streams.detect.windows.rows import Samples, SignalTable

_HEAVY_SEGMENTS = 10
_HEAVY_SHARE = 0.05
_COUNTS = (
    "start",
    "packets",
    *(f"{side}_{n}" for side in ("client", "server") for n in ("repeats", "refills")),
)

_CAUSES = (
    Cause("incast", 10, "Stagger or pace the senders in microbursts.top_flows, or turn on ECN at the port."),
    Cause("microburst", 20, "Pace the sender in microbursts.top_flows, or give the port more buffer."),
    Cause(
        "switch_loss", 30, "Check the drop and error counters of the ports between the edge and cluster taps."
    ),
    Cause(
        "switch_delay",
        40,
        "Check queue depths, shaping and recent route changes between the edge and cluster taps.",
    ),
    Cause("gateway", 10, "Check the gateway's CPU, connection pools and recent changes."),
    Cause(
        "client_network", 10, "The delay is outside the edge tap: check the clients' route, VPN or provider."
    ),
)

_SIGNALS = (
    latency(
        "client_rtt",
        "client_network",
        "client_network",
        "the round trip to clients takes",
        pooled=True,
        chance=0.08,
    ),
    latency(
        "switch_time",
        "switch",
        "switch_delay",
        "the way between the edge and cluster taps takes",
        pooled=True,
    ),
    latency("gateway_time", "gateway", "gateway", "the gateway takes", pooled=True),
    share(
        "resent",
        "unknown",
        "{now} of requests meet loss or a burst",
        0.3,
        hop="switch",
        power="explains",
        place="node",
        chance=0.002,
        steps=1,
    ),
    # A connection is reported once a minute, so the window is longer than that.
    event(
        "loss",
        "switch",
        "switch_loss",
        "{now} segments were lost between the edge and cluster taps",
        3,
        window_s=75,
        tolerated=0.0005,
    ),
    event(
        "colliding_senders", "switch", "incast", "{now} senders each lost many segments toward one node", 3
    ),
    event(
        "incast_overflow", "switch", "incast", "bursts of many senders overflowed a queue: {now} resent", 3
    ),
    event("burst_overflow", "switch", "microburst", "bursts overflowed a queue: {now} segments resent", 3),
    level("burst_queue", "microburst", "bursts queue at the port", "bytes", 32_000, hop="switch"),
    event("incast_bursts", "switch", "incast", "{now} bursts came from many senders", 2, power="confirms"),
    level("switch_drops", "switch_loss", "{subject} drops", "/s", 10, hop="switch"),
)


def _requests(rows: SignalTable) -> Iterator[Samples]:
    table = rows.table
    yield per_request(rows, "client_rtt", floats(table, "client_network_ms"))
    for hop in ("switch", "gateway"):
        yield per_request(rows, f"{hop}_time", floats(table, f"{hop}_ms"), workload="workload")
    disturbed = (floats(table, "retransmits") > 0) | pc.is_valid(table["microburst"]).to_numpy()
    yield per_request(rows, "resent", disturbed, size=np.ones(len(table)))


def _no_bursts(rows: SignalTable) -> Iterator[Samples]:
    """A step with requests and without a burst has no row of its own to say so."""
    yield rows.read("burst_queue", np.zeros(len(rows.table)))


def _bursts(rows: SignalTable) -> Iterator[Samples]:
    rows.name("node", nodes_at(rows, "port"))
    resent, incast = floats(rows.table, "retransmits"), flags(rows.table, "incast")
    yield rows.read("incast_overflow", resent, incast & (resent > 0), at="start")
    yield rows.read("burst_overflow", resent, ~incast & (resent > 0), at="start")
    yield rows.read("incast_bursts", incast, incast, at="start")
    yield rows.read("burst_queue", floats(rows.table, "peak_queue_bytes"), at="start")


def _switches(rows: SignalTable) -> Iterator[Samples]:
    rows.name("place", pc.binary_join_element_wise(rows.table["switch"], rows.table["port"], " port "))
    yield rows.read("switch_drops", rate(rows.table, "drops"), subject="place")


def _connections(rows: SignalTable) -> Iterator[Samples]:
    """Loss between the edge and cluster taps, from the two taps' counts for one connection.

    A segment that is lost between them passes the first tap twice, and fills a hole at the second. Loss
    before both taps fills a hole at both, and loss after both is a repeat at both. A tap's own loss causes
    no repeat.
    """
    table = rows.table
    wanted = equals(table, "role", "edge", "cluster") & ~equals(table, "purpose", "storage")
    nodes = rows.context.directory.server_nodes(table)
    # An open connection's counts are totals, of which about a minute's worth is new.
    packets = floats(table, "packets") * 60_000 / np.maximum(span_ms(table, "start", "end"), 60_000)
    packets = packets.round() * (wanted & equals(table, "role", "cluster"))
    lost, collided = np.zeros((2, len(table)))
    if len(resent := np.flatnonzero(wanted & (floats(table, "retransmits") > 0))):
        order = resent[
            np.lexsort((packets[resent], integers(table, "start")[resent], integers(table, "time")[resent]))
        ]
        names = nodes.to_numpy(zero_copy_only=False)
        for row, flow in _flows(rows, order, names):
            names[row], (lost[row], collided[row]) = flow.node, _news(flow)
        nodes = pa.array(names, pa.string())
    rows.name("node", nodes)
    yield rows.read("loss", lost, (packets > 0) | (lost > 0), size=packets, at="end")
    yield rows.read("colliding_senders", collided, collided > 0, at="end")


def _flows(rows: SignalTable, order: np.ndarray, nodes: np.ndarray) -> Iterator[tuple[int, Flow]]:
    """The rows that complete or update a connection that both taps have reported."""
    table, flows = rows.table.take(order), rows.memory.flows
    counts = np.column_stack([integers(table, name) for name in _COUNTS]).tolist()
    columns = (table[name].to_pylist() for name in ("client_ip", "client_port", "role"))
    for row, own, address, port, role in zip(order.tolist(), counts, *columns, strict=True):
        flow = flows.pop(key := f"{address} {port}", None)
        if flow is None or flow.views.get(role, own)[0] != own[0]:
            flow = Flow()
        flows[key], flow.views[role] = flow, own
        if role == "cluster":
            flow.node = nodes[row]
        if len(flow.views) == 2:
            yield row, flow


def _news(flow: Flow) -> tuple[int, bool]:
    """The segments that it has newly lost, and whether it has newly lost as many as in a collision."""
    _, packets, sent_in, outer_holes_in, _, outer_holes_out = flow.views["edge"]
    _, _, _, inner_holes_in, sent_out, inner_holes_out = flow.views["cluster"]
    inward = max(min(sent_in, inner_holes_in - outer_holes_in), 0)
    outward = max(min(sent_out, outer_holes_out - inner_holes_out), 0)
    heavy = inward >= max(_HEAVY_SEGMENTS, _HEAVY_SHARE * packets) and not outward
    news = max(inward + outward - flow.counted, 0), heavy > flow.collided
    flow.counted, flow.collided = max(flow.counted, inward + outward), flow.collided or heavy
    return news


def _several_clients(alarm: Alarm, scene: Scene) -> bool:
    """One client's bad connection is not the network's fault, unless there is hardly another."""
    return len({sign.note for sign in alarm.signs}) > 1 or len(scene.service(alarm.subject).clients) < 3


def _with_queues(alarm: Alarm, scene: Scene) -> bool:
    return any(own.firing for own in scene.on(alarm.node, "burst_queue", "burst_overflow", "switch_time"))


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {
        REQUEST_WINDOWS: _requests,
        REQUEST_TIMINGS: _no_bursts,
        MICROBURSTS: _bursts,
        SWITCH_SAMPLES: _switches,
        CONNECTIONS: _connections,
    },
    {
        "client_rtt": _several_clients,
        "loss": sees_everything,
        "colliding_senders": sees_everything,
        "incast_bursts": _with_queues,
    },
    columns="role purpose start end packets retransmits client_ip client_port server_ip server_port "
    "client_repeats client_refills server_repeats server_refills switch port incast "
    "peak_queue_bytes drops",
)
