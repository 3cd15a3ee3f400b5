"""The fabric, for a scenario that asks for it: RoCEv2 and pause frames, and the leaf switch's counters."""

import ipaddress
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hoplens.simulator.calls import Call
from hoplens.simulator.clients import Dice
from hoplens.simulator.faults import conditions_at
from hoplens.simulator.scenario import Scenario
from hoplens.simulator.telemetry import Floats, Series, until, write_scrapes

Frame = tuple[float, bytes]

_SWITCH = "sim-leaf"
_BUFFER_BYTES = 1_500_000
_JUMBO_BYTES = 9000
_METRICS = {
    "tx_bytes": "switch_port_sent_bytes_total",
    "drops": "switch_port_drops_total",
    "peak_queue_bytes": "switch_port_peak_queue_bytes",
}

_WRITE_EVERY_S = 2
_WRITE_BYTES = 128
_WRITE_ONLY, _ACKNOWLEDGE, _CNP = 0x0A, 0x11, 0x81
_GRANTED, _ACCESS_ERROR = 0x1F, 0x62
_ECN_CAPABLE, _CONGESTED = 0b10, 0b11
_PRIORITY = 3


def fabric_frames(scenario: Scenario) -> list[Frame]:
    """Each node writes to the next one's memory now and then. Faults strike the receiver."""
    nodes, dice, frames = list(scenario.nodes.items()), Dice(scenario.seed, 7), list[Frame]()
    for number, (node, address) in enumerate(nodes):
        peer, first_s = nodes[number - 1][1], dice.between(0, _WRITE_EVERY_S)
        for psn, now_s in enumerate(np.arange(first_s, scenario.duration_s - 1, _WRITE_EVERY_S).tolist()):
            state = conditions_at(scenario.faults, node, now_s)
            congested = bool(state.cnps_per_s or state.burst_senders)
            answered_s = now_s + dice.around(0.000012, 0.2) * (8 if congested else 1)
            write = struct.pack(">QII", 0x7F00_0000_0000, 0x1234, _WRITE_BYTES) + bytes(_WRITE_BYTES)
            syndrome = _ACCESS_ERROR if state.access_errors_per_s else _GRANTED
            answer = struct.pack(">I", syndrome << 24 | psn)
            frames.append((now_s, _roce(peer, address, _WRITE_ONLY, 0x100, psn, write, congested)))
            frames.append((answered_s, _roce(address, peer, _ACKNOWLEDGE, 0x200, psn, answer)))
            if congested:
                frames.append((answered_s + 1e-6, _roce(address, peer, _CNP, 0x200, 0, bytes(16))))
            if state.pause_share or state.burst_senders:
                frames.append((now_s + 1e-6, _pause(address)))
    return sorted(frames)


def _mac(address: str) -> bytes:
    return b"\x02\x00" + ipaddress.IPv4Address(address).packed


def _roce(
    source: str, destination: str, opcode: int, pair: int, psn: int, rest: bytes, congested: bool = False
) -> bytes:
    """The invariant CRC at its end is left at zero."""
    wants_answer = opcode == _WRITE_ONLY
    transport = struct.pack(">BxHII", opcode, 0xFFFF, pair, wants_answer << 31 | psn) + rest + bytes(4)
    udp = struct.pack(">HHHxx", 49_152, 4791, 8 + len(transport)) + transport
    traffic_class = _PRIORITY << 5 | (_CONGESTED if congested else _ECN_CAPABLE)
    before = struct.pack(">BBHxxHBB", 0x45, traffic_class, 20 + len(udp), 0x4000, 64, 17)
    addresses = _mac(source)[2:] + _mac(destination)[2:]
    checksum = -sum(struct.unpack(">9H", before + addresses)) % 0xFFFF
    ip = before + struct.pack(">H", checksum) + addresses
    return _mac(destination) + _mac(source) + b"\x08\x00" + ip + udp


def _pause(source: str) -> bytes:
    quanta = [0xFFFF * (priority == _PRIORITY) for priority in range(8)]
    control = struct.pack(">HHH8H", 0x8808, 0x0101, 1 << _PRIORITY, *quanta)
    return (bytes.fromhex("0180c2000001") + _mac(source) + control).ljust(60, b"\0")


def switch_settings(scenario: Scenario) -> str:
    """The site file's line that says how to read the switch's metrics."""
    names = ", ".join(f'{column} = "{metric}"' for column, metric in _METRICS.items())
    ports = ", ".join(f'Ethernet{number} = "{node}"' for number, node in enumerate(scenario.nodes, 1))
    return f"telemetry.switches.{_SWITCH} = {{ names = {{ {names} }}, nodes = {{ {ports} }} }}"


def write_switch(scenario: Scenario, calls: Sequence[Call], folder: Path) -> None:
    """Write its scrapes into the folder of the node that asks it."""
    times = np.arange(0, scenario.duration_s, scenario.telemetry_interval_s)
    series = list(_ports(scenario, calls, times))
    stamps = scenario.start_ns // 10**6 + np.round(times * 1000).astype(np.int64)
    write_scrapes(folder / f"{_SWITCH}.prom", series, stamps, np.full(len(times), True))


def _ports(scenario: Scenario, calls: Sequence[Call], times: Floats) -> Iterator[Series]:
    """What comes for a port within a millisecond is queued at once, and what does not fit is dropped."""
    for number, address in enumerate(scenario.nodes.values(), 1):
        own = [call for call in calls if call.connection.server[0] == address and call.sent_s >= 0]
        bursts: dict[float, int] = defaultdict(int)
        for call in own:
            if call.kind == "bulk":
                bursts[round(call.sent_s, 3)] += call.request_bytes
        burst_s, sizes = np.array([*bursts], float), np.array([*bursts.values()], float)
        peaks = np.zeros(len(times) + 1)
        np.maximum.at(peaks, np.searchsorted(times, burst_s), np.minimum(sizes, _BUFFER_BYTES))
        sent = until(times, np.array([c.sent_s for c in own]), [c.request_bytes for c in own])
        drops = until(times, burst_s, np.maximum(sizes - _BUFFER_BYTES, 0) // _JUMBO_BYTES)
        labels = f'interface="Ethernet{number}"'
        yield Series(_METRICS["tx_bytes"], "counter", labels, sent)
        yield Series(_METRICS["drops"], "counter", labels, drops)
        yield Series(_METRICS["peak_queue_bytes"], "gauge", labels, peaks[:-1])
