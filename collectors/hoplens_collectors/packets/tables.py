"""Allocates an engine's tables and gives it the site's settings."""

import contextlib
import ipaddress
import mmap
import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hoplens_collectors.packets.app.hpack import HeaderState, fill_static_table
from hoplens_collectors.packets.app.reading import name_code
from hoplens_collectors.packets.jit.pools import Bucket
from hoplens_collectors.packets.jit.structs import Struct, attach
from hoplens_collectors.packets.state import fabric
from hoplens_collectors.packets.state.engine import CACHE_ROWS, OUTPUT_ROWS, STAMPS, Counts, Engine, Rule
from hoplens_collectors.packets.state.exchange import Exchange, Start, Summary
from hoplens_collectors.packets.state.flow import INFERENCE, OTHER, STORAGE, Block, Flow
from hoplens_collectors.packets.state.habits import Habits
from hoplens_collectors.packets.state.packet import IPV4_MAPPED, Fragmented
from hoplens_collectors.packets.transport.timers import SLOTS
from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import Tap
from hoplens_schemas.site.values import Network

MAX_BLOCKS = 32_768
MAX_HEADER_TABLES = 16_384
MAX_PORTS = 65_536
MAX_BURSTS = 8_192
MAX_QUEUE_PAIRS = 65_536
MAX_PAUSERS = 4_096
MAX_HABITS = 16_384
LEAST_EXCHANGES = 65_536
_STEP_ROWS = 16_384

_LEAST_BURST_BYTES = 32_000
_BURST_NS = 100_000

# Packets hit these rows at random, so small pages would cost a TLB miss each.
_HOT = (Flow, Exchange, fabric.Port)
_HUGE_PAGE_BYTES = 2 << 20


def allocate(site: Site, tap: str) -> tuple[Any, dict[str, NDArray[np.void]]]:
    """An Engine as a NumPy record, and its tables by name. The engine is valid while they are alive."""
    flows = site.capture.max_flows
    exchanges = max(flows, LEAST_EXCHANGES)
    pools: dict[str, tuple[type[Struct], int]] = {
        "flows": (Flow, flows),
        "exchanges": (Exchange, exchanges),
        "blocks": (Block, MAX_BLOCKS),
        "header_tables": (HeaderState, MAX_HEADER_TABLES),
        "ports": (fabric.Port, MAX_PORTS + len(site.ports)),
        "bursts": (fabric.Burst, MAX_BURSTS),
        "senders": (fabric.Senders, MAX_BURSTS),
        "pairs": (fabric.QueuePair, MAX_QUEUE_PAIRS),
        "pauses": (fabric.Pause, MAX_PAUSERS),
        "request_rows": (Summary, OUTPUT_ROWS + _STEP_ROWS),
        "progress_rows": (Summary, OUTPUT_ROWS + _STEP_ROWS),
        "start_rows": (Start, OUTPUT_ROWS + _STEP_ROWS),
        "operation_rows": (Summary, OUTPUT_ROWS + _STEP_ROWS),
        "connection_rows": (Flow, OUTPUT_ROWS + _STEP_ROWS),
        "capture_rows": (Counts, OUTPUT_ROWS + _STEP_ROWS),
        "burst_rows": (fabric.BurstSummary, OUTPUT_ROWS + MAX_BURSTS),
        "port_rows": (fabric.Port, OUTPUT_ROWS + MAX_PORTS + len(site.ports)),
        "pair_rows": (fabric.PairSecond, OUTPUT_ROWS + MAX_QUEUE_PAIRS),
        "pause_rows": (fabric.Pause, OUTPUT_ROWS + MAX_PAUSERS),
    }
    hashed: dict[str, tuple[type[Struct], int]] = {
        "flow_buckets": (Bucket, 2 * flows),
        "exchange_buckets": (Bucket, exchanges),
        "port_buckets": (Bucket, 2 * MAX_PORTS),
        "pair_buckets": (Bucket, MAX_QUEUE_PAIRS),
        "pause_buckets": (Bucket, MAX_PAUSERS),
        "timers": (Bucket, SLOTS),
        "fragmented": (Fragmented, CACHE_ROWS),
        "habits": (Habits, MAX_HABITS),
        "remembered": (fabric.Remembered, 4 * MAX_QUEUE_PAIRS),
    }
    tables = {name: _zeroed(struct, rows + 1) for name, (struct, rows) in pools.items()}
    tables |= {name: _zeroed(struct, 1 << (rows - 1).bit_length()) for name, (struct, rows) in hashed.items()}
    engine = _zeroed(Engine, 1)[0]
    for name, rows in tables.items():
        attach(engine[name], rows)
    fill_static_table(tables["header_tables"][0])
    engine["key"] = np.frombuffer(secrets.token_bytes(engine["key"].nbytes), np.int64)
    _configure(engine, tables, site, tap)
    _configure_ports(engine, tables, site)
    return engine, tables


def _zeroed(struct: type[Struct], rows: int) -> NDArray[np.void]:
    """Pages cost nothing until they are touched, so a table takes memory as it is used."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    memory = mmap.mmap(-1, struct.dtype.itemsize * rows + 2 * _HUGE_PAGE_BYTES, flags=flags)
    if struct in _HOT and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    # The first rows are used most, and lie in a huge page only if they begin one.
    padding = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE_BYTES
    return np.frombuffer(memory, struct.dtype, rows, padding)


def _configure(engine: Any, tables: dict[str, NDArray[np.void]], site: Site, tap: str) -> None:
    settings, on_storage = site.taps.get(tap, Tap()), site.role_of(tap) == "storage"
    engine["stamps"] = STAMPS.index(settings.timestamps)
    engine["clock_offset"] = round(settings.clock_offset_s * SECOND)
    engine["stall_ns"], engine["answer_ns"] = site.capture.stall_s * SECOND, site.capture.answer_s * SECOND
    header = site.capture.tenant_header
    engine["tenant_field"] = name_code(header.encode()) if header else -1
    engine["finds_storage"] = not site.storage_endpoints
    engine["reports_requests"] = not on_storage
    if on_storage:
        engine["default_purpose"] = OTHER if site.storage_endpoints else STORAGE
    else:
        engine["default_purpose"] = OTHER if site.server_endpoints else INFERENCE
    endpoints = [(e, INFERENCE) for e in site.server_endpoints] + [
        (e, STORAGE) for e in site.storage_endpoints
    ]
    endpoints.sort(key=lambda item: item[0].specificity, reverse=True)
    _set_rules(
        engine, tables, "endpoint_rules", ((e.network, e.port or 0, purpose) for e, purpose in endpoints)
    )


def _configure_ports(engine: Any, tables: dict[str, NDArray[np.void]], site: Site) -> None:
    engine["link_bytes_per_ns"], engine["link_threshold"] = _drain_and_threshold(site.link_rate or 0, None)
    rules = []
    for index, port in enumerate(site.ports.values(), start=1):
        row = tables["ports"][index]
        row["index"] = row["named"] = index
        row["bytes_per_ns"], row["threshold"] = _drain_and_threshold(port.rate, port.burst_threshold_bytes)
        rules += [(network, 0, index) for network in port.addresses]
    engine["ports"]["count"] += len(site.ports)
    _set_rules(engine, tables, "port_rules", sorted(rules, key=lambda rule: -rule[0].prefixlen))


def _drain_and_threshold(rate_bps: float, threshold: int | None) -> tuple[float, int]:
    bytes_per_ns = rate_bps / 8 / SECOND
    return bytes_per_ns, threshold or max(_LEAST_BURST_BYTES, int(bytes_per_ns * _BURST_NS))


def _set_rules(
    engine: Any,
    tables: dict[str, NDArray[np.void]],
    name: str,
    rules: Iterable[tuple[Network | None, int, int]],
) -> None:
    rows = [(*network_and_mask(network), port, value) for network, port, value in rules]
    tables[name] = np.array(rows, Rule.dtype)
    attach(engine[name], tables[name], count=len(rows))


def network_and_mask(network: Network | None) -> tuple[tuple[int, int], tuple[int, int]]:
    address = mask = 0
    if network is not None:
        address, mask = int(network.network_address), int(network.netmask)
    if isinstance(network, ipaddress.IPv4Network):
        address, mask = IPV4_MAPPED | address, (1 << 128) - (1 << 32) | mask
    return _halves(address), _halves(mask)


def _halves(value: int) -> tuple[int, int]:
    high, low = np.frombuffer(value.to_bytes(16), ">i8").tolist()
    return high, low
