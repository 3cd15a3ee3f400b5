"""RDMA NICs and the fabric between nodes."""

from collections.abc import Iterator
from typing import Final

import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.records.fabric import PFC_PAUSES, ROCE_FLOWS
from hoplens_schemas.records.ports import RNIC_SAMPLES
from hoplens_streams.columns import equals, floats
from hoplens_streams.detect.causes.family import Cause, Family, event, level, nodes_at, rate, state
from hoplens_streams.detect.signals import STEP_S
from hoplens_streams.detect.windows.rows import Samples, SignalTable

_CAUSES = (
    Cause(
        "link_down",
        20,
        "Take the node out of service, and check the link's cable, transceiver and switch port.",
    ),
    Cause("pfc_storm", 100, "Find the port that sends the pauses, and check the switch's PFC watchdog."),
    Cause(
        "link_errors",
        110,
        "Check the link's cable and transceivers; take the node out of service if errors go on.",
    ),
    Cause(
        "rnic_congestion",
        120,
        "Look in roce_flows for the flows that share the path, and check the ECN thresholds.",
    ),
    Cause(
        "rdma_security",
        170,
        "Find the sender in rdma_security_signs, and isolate it unless it is a known application's bug.",
    ),
)

_SIGNALS = (
    level("cnps", "rnic_congestion", "congestion notifications slow an RNIC at", "/s", 500),
    level("wire_cnps", "rnic_congestion", "congestion notifications on the wire are", "/s", 500),
    level("paused", "pfc_storm", "the share of time in which an RNIC is paused is", "ratio", 0.05),
    level("pause_frames", "pfc_storm", "an RNIC receives pause frames at", "/s", 1000),
    event(
        "wire_pauses",
        "cluster",
        "pfc_storm",
        "{subject} sent {now} pause frames",
        30_000,
        steps=3,
        tolerated=500,
    ),
    level("link_errors", "link_errors", "an RNIC's link has errors at", "/s", 1),
    level("rdma_retransmits", "rnic_congestion", "RDMA retransmissions are", "/s", 10, "confirms"),
    state("port_down", "link_down", "{subject} is down"),
    event("link_downs", "cluster", "link_down", "the link of {subject} went down; count: {now}"),
    event("access_errors", "cluster", "rdma_security", "{now} RDMA remote access errors", 3),
    event("refused_accesses", "cluster", "rdma_security", "{now} RDMA accesses from {note} were refused", 3),
    event(
        "foreign_packets", "cluster", "rdma_security", "{now} packets from {note} to another's queue pair", 3
    ),
)


def _rnics(rows: SignalTable) -> Iterator[Samples]:
    table = rows.table
    rows.name("link", pc.binary_join_element_wise(table["device"], table["port"].cast(pa.string()), "/"))
    downs, refused = floats(table, "link_downs"), floats(table, "remote_access_errors")
    yield rows.read("cnps", rate(table, "cnps_handled"))
    yield rows.read("paused", rate(table, "rx_pause_us") / 1e6)
    yield rows.read("pause_frames", rate(table, "rx_pause_frames"))
    yield rows.read("link_errors", rate(table, "symbol_errors", "rx_errors", "icrc_errors"))
    yield rows.read("rdma_retransmits", rate(table, "retransmits"))
    yield rows.read(
        "port_down", equals(table, "state", "down"), pc.is_valid(table["state"]).to_numpy(), subject="link"
    )
    yield rows.read("link_downs", downs, downs > 0, subject="link")
    yield rows.read("access_errors", refused, refused > 0)


def _flows(rows: SignalTable) -> Iterator[Samples]:
    rows.name("node", nodes_at(rows, "destination_ip"))
    errors, foreign = floats(rows.table, "access_errors"), floats(rows.table, "foreign_packets")
    yield rows.read("wire_cnps", rows.sum_by(floats(rows.table, "cnps"), "node", "tap") / STEP_S)
    if errors.any():
        # The NAK goes from the node whose memory was asked for to the one that may not touch it.
        rows.name("owner", nodes_at(rows, "source_ip"))
        yield rows.read(
            "refused_accesses", errors, errors > 0, node="owner", subject="tap", note="destination_ip"
        )
    yield rows.read("foreign_packets", foreign, foreign > 0, note="source_ip")


def _pauses(rows: SignalTable) -> Iterator[Samples]:
    """A row covers a second, and so many pauses a second are tolerated."""
    pauses = floats(rows.table, "pauses")
    yield rows.read("wire_pauses", pauses, node="", subject="source_mac", size=pauses * 0 + 1)


FAMILY: Final = Family(
    _CAUSES,
    _SIGNALS,
    {RNIC_SAMPLES: _rnics, ROCE_FLOWS: _flows, PFC_PAUSES: _pauses},
    columns="device port state link_downs remote_access_errors cnps_handled rx_pause_us rx_pause_frames "
    "symbol_errors rx_errors icrc_errors retransmits tap source_ip destination_ip access_errors "
    "foreign_packets cnps pauses source_mac",
)
