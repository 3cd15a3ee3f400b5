"""Which signals each record gives."""

from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.record import Record
from hoplens_schemas.records.bursts import MICROBURSTS
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.engines import ENGINE_SAMPLES, JOBS
from hoplens_schemas.records.fabric import PFC_PAUSES, ROCE_FLOWS
from hoplens_schemas.records.flow_fields import FAILED_ENDINGS, UNSEEN_ENDINGS
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES
from hoplens_schemas.records.host import HOST_SAMPLES, PCIE_LINKS, STORAGE_SAMPLES
from hoplens_schemas.records.incidents import REQUEST_TIMINGS, SILENCES
from hoplens_schemas.records.ports import RNIC_SAMPLES, SWITCH_SAMPLES
from hoplens_schemas.records.sessions import UNKNOWN
from hoplens_schemas.records.storage_ops import STORAGE_OPS
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, flags, floats, integers, span_ms
from hoplens_streams.detect.readings import Readings
from hoplens_streams.detect.rows import Rows
from hoplens_streams.detect.signals import names_of
from hoplens_streams.directory import Directory

_PROMPT_WEIGHT = 0.01
"""A byte of a prompt takes about this share of the time of a byte of the answer."""
_SLOWDOWNS = pa.array(["hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake"])
# UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE and DATA_LOSS. The other codes blame the caller.
_GRPC_FAULTS = (2, 4, 13, 14, 15)
_GRPC_CANCELLED = 1
_LEAST_CHUNKS_MS = 0.5
"""Chunks closer together than this came in one write, and say nothing of the pace of decoding."""


def _requests(rows: Rows, site: Site) -> Iterator[Readings]:
    table = rows.table
    real, stream = ~equals(table, "kind", "probe"), equals(table, "kind", "stream")
    status, grpc = floats(table, "status"), floats(table, "grpc_status")
    failed = (status >= 500) | np.isin(grpc, _GRPC_FAULTS)
    good = real & ~failed & ~(status >= 400)
    prompt, wait, gap = (floats(table, name) for name in ("request_bytes", "wait_ms", "inter_chunk_mean_ms"))
    work = np.where(stream, prompt, floats(table, "response_bytes") + _PROMPT_WEIGHT * prompt)
    inside, stored = floats(table, "cluster_ms"), floats(table, "storage_ms")
    own: dict[str, Any] = {"subject": "service", "note": "client_id", "at": "start"}
    labelled = ~equals(table, "workload", UNKNOWN)
    for name, where in (("type", labelled), ("stream_type", labelled & stream)):
        rows.name(name, pc.if_else(where, table["workload"], ""))
    typed: dict[str, Any] = own | {"workload": "type"}
    yield from rows.read("wait", wait, good, kind="kind", workload="stream_type", size=work, **own)
    yield from rows.read("client_rtt", floats(table, "client_network_ms"), real, **own)
    for hop in ("switch", "gateway"):
        yield from rows.read(f"{hop}_time", floats(table, f"{hop}_ms"), real, **typed)
    yield from rows.read(
        "storage_wait", stored, good & (stored > 0), size=floats(table, "storage_bytes"), **typed
    )
    yield from rows.read("first_content", inside, good & stream, kind="kind", size=work, **typed)
    yield from rows.read("whole_answer", inside, good & ~stream, kind="kind", size=work, **typed)
    yield from rows.read("chunk_gap", gap, good & stream & (gap > _LEAST_CHUNKS_MS), kind="kind", **typed)
    silent = np.isnan(wait) & ~failed & equals(table, "ending", "unanswered", "client_left", "stalled")
    yield from rows.read("unanswered", silent, real & (silent | ~np.isnan(wait)), **own)
    yield from rows.read("failed", failed, real & (failed | ~np.isnan(wait)), **own)
    disturbed = (floats(table, "retransmits") > 0) | pc.is_valid(table["microburst"]).to_numpy()
    yield from rows.read("resent", disturbed, real, **own)
    yield from rows.read("demand", prompt, real)
    yield from _top_clients(rows, real, prompt)
    yield from _objectives(rows, site, real)


def _objectives(rows: Rows, site: Site, real: NDArray[np.bool_]) -> Iterator[Readings]:
    table = rows.table
    # As hoplens_sql.terms.FAILED has it.
    failed = (floats(table, "status") >= 500) | (floats(table, "status") == 429)
    failed |= (floats(table, "grpc_status") > _GRPC_CANCELLED) | equals(table, "ending", *FAILED_ENDINGS)
    known = failed | ~equals(table, "ending", *UNSEEN_ENDINGS)
    for service, promises in ((name, s.objectives) for name, s in site.services.items()):
        if all(getattr(promises, name) is None for name in names_of("objective")):
            continue
        its = real & equals(table, "service", service)
        for name, column in (("ttft_ms", "ttft_ms"), ("chunk_gap_ms", "inter_chunk_max_ms")):
            if (limit := getattr(promises, name)) is not None:
                ms = floats(table, column)
                yield from rows.read(
                    name, ms > limit, its & ~np.isnan(ms), node="", subject="service", size=ms
                )
        if promises.error_ratio is not None:
            yield from rows.read("error_ratio", failed, its & known, node="", subject="service")


def _top_clients(rows: Rows, real: NDArray[np.bool_], prompt: NDArray[np.float64]) -> Iterator[Readings]:
    """The bytes per second of each node's heaviest client."""
    rates = rows.sum_by(np.where(real, prompt, 0), "node", "client_id") / rows.STEP_S
    yield from rows.read("top_client", rates, real, note="client_id")


def _storage_ops(rows: Rows, site: Site) -> Iterator[Readings]:
    latency, size = floats(rows.table, "latency_ms"), floats(rows.table, "bytes")
    for operation in ("read", "write"):
        its = equals(rows.table, "operation", operation)
        yield from rows.read(f"storage_{operation}", latency, its, subject="store", size=size, at="start")


def _connections(rows: Rows, site: Site) -> Iterator[Readings]:
    """Each connection with a retransmission gives its counts, for `loss` to set against the other tap's."""
    table = rows.table
    rows.name("node", nodes := Directory(site).server_nodes(table))
    wanted = equals(table, "role", "edge", "cluster") & ~equals(table, "purpose", "storage")
    # An open connection's counts are totals, of which about a minute's worth is new.
    packets = floats(table, "packets") * 60_000 / np.maximum(span_ms(table, "start", "end"), 60_000)
    yield from rows.read(
        "loss", packets * 0, wanted & equals(table, "role", "cluster"), size=packets, at="end"
    )
    resent = wanted & (floats(table, "retransmits") > 0)
    if resent.any():
        yield from _repeats(Rows(table.append_column("server_node", nodes).filter(resent)))


def _repeats(rows: Rows) -> Iterator[Readings]:
    table, fields = rows.table, ["client_ip", "client_port", "server_port", "start", "packets"]
    fields += [f"{side}_{count}" for side in ("client", "server") for count in ("repeats", "refills")]
    columns = (table[name].cast(pa.int64()) if name == "start" else table[name] for name in fields)
    rows.name("counts", pc.binary_join_element_wise(*(column.cast(pa.string()) for column in columns), " "))
    resent = floats(table, "retransmits")
    return rows.read("repeats", resent, node="server_node", subject="role", note="counts", at="end")


def _nodes_at(rows: Rows, column: str, site: Site) -> pa.Array:
    """From addresses, or the site's names for switch ports."""
    encoded = rows.table[column].combine_chunks().dictionary_encode()
    names = encoded.dictionary.to_pylist()
    addresses = [str(site.ports[n].addresses[0].network_address) if n in site.ports else n for n in names]
    endpoints = pa.table({"server_ip": addresses, "server_port": np.zeros(len(names), np.int64)})
    nodes = Directory(site).server_nodes(endpoints)
    # A port that only its collector's site file names is no address, and stands for itself.
    return pc.if_else(pc.equal(nodes, "::"), encoded.dictionary, nodes).take(encoded.indices)


def _bursts(rows: Rows, site: Site) -> Iterator[Readings]:
    rows.name("node", _nodes_at(rows, "port", site))
    resent, incast = floats(rows.table, "retransmits"), flags(rows.table, "incast")
    yield from rows.read("incast_overflow", resent, incast & (resent > 0), at="start")
    yield from rows.read("burst_overflow", resent, ~incast & (resent > 0), at="start")
    yield from rows.read("incast_bursts", incast, incast, at="start")
    yield from rows.read("burst_queue", floats(rows.table, "peak_queue_bytes"), at="start")


def _captures(rows: Rows, site: Site) -> Iterator[Readings]:
    lost, frames = floats(rows.table, "dropped"), floats(rows.table, "frames")
    yield from rows.read("tap_loss", lost, node="", subject="tap", size=lost + frames)
    # A storage tap may rightly be silent while requests go on.
    stores = ("storage", *(name for name, tap in site.taps.items() if tap.role == "storage"))
    yield from rows.read("frames", frames, ~equals(rows.table, "tap", *stores), node="", subject="tap")


def _roce(rows: Rows, site: Site) -> Iterator[Readings]:
    rows.name("node", _nodes_at(rows, "destination_ip", site))
    errors, foreign = floats(rows.table, "access_errors"), floats(rows.table, "foreign_packets")
    yield from rows.read("wire_cnps", rows.sum_by(floats(rows.table, "cnps"), "node", "tap") / rows.STEP_S)
    if errors.any():
        # The NAK goes from the node whose memory was asked for to the one that may not touch it.
        rows.name("owner", _nodes_at(rows, "source_ip", site))
        yield from rows.read(
            "refused_accesses", errors, errors > 0, node="owner", subject="tap", note="destination_ip"
        )
    yield from rows.read("foreign_packets", foreign, foreign > 0, note="source_ip")


def _pauses(rows: Rows, site: Site) -> Iterator[Readings]:
    yield from rows.read("wire_pauses", floats(rows.table, "pauses"), node="", subject="source_mac")


def _rate(table: pa.Table, *names: str) -> NDArray[np.float64]:
    """The sum of some counters per second; unknown if they all are."""
    counts, interval = np.array([floats(table, name) for name in names]), floats(table, "interval_s")
    total = np.where(np.isnan(counts).all(axis=0), np.nan, np.nansum(counts, axis=0))
    rates: NDArray[np.float64] = total / np.where(interval > 0, interval, np.nan)
    return rates


def _beat(rows: Rows, layer: str) -> Iterator[Readings]:
    rows.name("layer", layer)
    return rows.read("samples", np.zeros(len(rows.table)), subject="layer")


def _lanes_lost(table: pa.Table, prefix: str) -> NDArray[np.float64]:
    return 1 - floats(table, f"{prefix}width") / np.maximum(floats(table, f"{prefix}max_width"), 1)


def _gpus(rows: Rows, site: Site) -> Iterator[Readings]:
    table, throttled = rows.table, floats(rows.table, "throttled")
    reasons, slowed = table["throttle_reasons"].combine_chunks(), throttled * 0
    slowed[pc.list_parent_indices(reasons).filter(pc.is_in(reasons.flatten(), _SLOWDOWNS)).to_numpy()] = 1
    yield from _beat(rows, "GPU")
    yield from rows.read("gpu_slowdown", slowed)
    yield from rows.read("gpu_throttled", throttled)
    yield from rows.read("gpu_utilization", floats(table, "utilization"))
    yield from rows.read("tensor_active", floats(table, "tensor_active"))
    yield from rows.read("lanes_lost", _lanes_lost(table, "pcie_"))
    yield from rows.read("pcie_errors", _rate(table, "pcie_replays"))


def _xids(rows: Rows, site: Site) -> Iterator[Readings]:
    table = rows.table
    texts = [
        f"GPU {row['uuid']} reported XID {row['xid']}"
        + (f" ({row['description']})" * bool(row["description"]))
        for row in table.select(["uuid", "xid", "description"]).to_pylist()
    ]
    rows.name("text", pa.array(texts, pa.string()))
    # An application's own error is no fault of the node, and an old code may have been dealt with.
    grave = flags(table, "onset_known") & ~equals(table, "action", "none", "restart_application")
    yield from rows.read("xid", grave, grave, note="text")


def _rnics(rows: Rows, site: Site) -> Iterator[Readings]:
    table = rows.table
    rows.name("link", pc.binary_join_element_wise(table["device"], table["port"].cast(pa.string()), "/"))
    downs, refused = floats(table, "link_downs"), floats(table, "remote_access_errors")
    known = pc.is_valid(table["state"]).to_numpy()
    yield from _beat(rows, "RNIC")
    moved = floats(table, "rx_bytes") + floats(table, "tx_bytes")
    yield from rows.read("rnic_bytes", moved, subject="device")
    yield from rows.read("cnps", _rate(table, "cnps_handled"))
    yield from rows.read("paused", _rate(table, "rx_pause_us") / 1e6)
    yield from rows.read("pause_frames", _rate(table, "rx_pause_frames"))
    yield from rows.read("link_errors", _rate(table, "symbol_errors", "rx_errors", "icrc_errors"))
    yield from rows.read("rdma_retransmits", _rate(table, "retransmits"))
    yield from rows.read("port_down", equals(table, "state", "down"), known, subject="link")
    yield from rows.read("link_downs", downs, downs > 0, subject="link")
    yield from rows.read("access_errors", refused, refused > 0)


def _hosts(rows: Rows, site: Site) -> Iterator[Readings]:
    yield from _beat(rows, "host")
    for name in ("cpu_pressure", "cpu_steal", "cpu_busy"):
        yield from rows.read(name, floats(rows.table, name))


def _disks(rows: Rows, site: Site) -> Iterator[Readings]:
    yield from rows.read("disk_read", floats(rows.table, "read_latency_ms"), subject="device")


def _engines(rows: Rows, site: Site) -> Iterator[Readings]:
    yield from _beat(rows, "engine")
    yield from rows.read("preemptions", _rate(rows.table, "preemptions"))
    queued, whole = floats(rows.table, "queue_ms"), floats(rows.table, "request_ms")
    yield from rows.read("queue_share", queued / np.where(whole > 0, whole, np.nan))
    for name, column in (("kv_cache", "kv_cache_usage"), ("queue_time", "queue_ms"), ("waiting", "waiting")):
        yield from rows.read(name, floats(rows.table, column))


def _pcie(rows: Rows, site: Site) -> Iterator[Readings]:
    table, ends = rows.table, ~equals(rows.table, "kind", "bridge")
    yield from rows.read("lanes_lost", _lanes_lost(table, ""), ends, subject="address")
    errors = _rate(table, "aer_correctable", "aer_nonfatal", "aer_fatal")
    yield from rows.read("pcie_errors", errors, subject="address")
    placed = equals(table, "kind", "gpu", "rnic")
    yield from rows.read(
        "numa", floats(table, "numa_node"), placed, subject="address", kind="kind", note="name"
    )


def _switches(rows: Rows, site: Site) -> Iterator[Readings]:
    rows.name("place", pc.binary_join_element_wise(rows.table["switch"], rows.table["port"], " port "))
    yield from rows.read("switch_drops", _rate(rows.table, "drops"), subject="place")


def _jobs(rows: Rows, site: Site) -> Iterator[Readings]:
    table = rows.table
    rows.name("job", pc.binary_join_element_wise(table["id"], table["name"], " ", null_handling="skip"))
    newest = integers(table, "start") // MILLISECOND
    yield from rows.read("job", newest, floats(table, "gpus") != 0, note="job", at="start")


def _silences(rows: Rows, site: Site) -> Iterator[Readings]:
    yield from rows.read("silence", np.ones(len(rows.table)), node="")


EXTRACTORS: Final[dict[Record, Callable[[Rows, Site], Iterator[Readings]]]] = {
    REQUEST_TIMINGS: _requests,
    STORAGE_OPS: _storage_ops,
    CONNECTIONS: _connections,
    MICROBURSTS: _bursts,
    CAPTURES: _captures,
    ROCE_FLOWS: _roce,
    PFC_PAUSES: _pauses,
    GPU_SAMPLES: _gpus,
    GPU_EVENTS: _xids,
    RNIC_SAMPLES: _rnics,
    HOST_SAMPLES: _hosts,
    STORAGE_SAMPLES: _disks,
    ENGINE_SAMPLES: _engines,
    PCIE_LINKS: _pcie,
    SWITCH_SAMPLES: _switches,
    JOBS: _jobs,
    SILENCES: _silences,
}
