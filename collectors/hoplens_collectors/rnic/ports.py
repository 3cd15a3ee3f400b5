"""One set of columns from the counters of every RDMA driver."""

from collections.abc import Mapping
from functools import lru_cache

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.rows import BASELINE, Row

# For each column, the drivers' ways to count it, the best first. `+` adds counters up, as far as the
# port has them. mlx5 and recent bnxt_re come first; then older bnxt_re, EFA, ionic, irdma and rxe.
_NAMES = {
    "rx_bytes": "port_rcv_data port_rcv_data_64 rx_bytes rx_rdma_ucast_bytes+rx_rdma_mcast_bytes "
    "ip4InOctets+ip6InOctets rcvd_bytes",
    "tx_bytes": "port_xmit_data port_xmit_data_64 tx_bytes tx_rdma_ucast_bytes+tx_rdma_mcast_bytes "
    "ip4OutOctets+ip6OutOctets sent_bytes",
    "rx_packets": "port_rcv_packets port_rcv_packets_64 rx_pkts rx_rdma_ucast_pkts+rx_rdma_mcast_pkts "
    "ip4InPkts+ip6InPkts rcvd_pkts",
    "tx_packets": "port_xmit_packets port_xmit_packets_64 tx_pkts tx_rdma_ucast_pkts+tx_rdma_mcast_pkts "
    "ip4OutPkts+ip6OutPkts sent_pkts",
    "retransmits": "packet_seq_err+implied_nak_seq_err+local_ack_timeout_err+roce_adp_retrans "
    "seq_err_naks_rcvd+missing_resp+to_retransmits retrans_pkts req_rx_pkt_seq_err+req_rx_impl_nak_seq_err "
    "RetransSegs tcpRetransSegs completer_retry_err",
    "ack_timeouts": "local_ack_timeout_err to_retransmits retrans_timeout_events",
    "sequence_naks": "packet_seq_err seq_err_naks_rcvd req_rx_pkt_seq_err rcvd_seq_err",
    "out_of_sequence": "out_of_sequence oos_drop_count resp_rx_outouf_seq out_of_seq_request",
    "rnr_naks": "rnr_nak_retry_err rnr_naks_rcvd req_rx_rnr_retry_err rcvd_rnr_err",
    "out_of_buffer": "out_of_buffer rx_out_of_buffer resp_rx_outof_buf",
    "completion_errors": "req_cqe_error+resp_cqe_error req_rx_cqe_err+resp_rx_cqe_err "
    "rdma_read_wr_err+rdma_write_wr_err",
    "remote_access_errors": "req_remote_access_errors+resp_remote_access_errors remote_access_err "
    "req_rx_rmt_acc_err+resp_tx_rmt_acc_err",
    "icrc_errors": "rx_icrc_encapsulated",
    "ecn_marked": "np_ecn_marked_roce_packets rx_ecn_marked_pkts rx_rdma_ecn_pkts RxECNMrkd",
    "cnps_sent": "np_cnp_sent tx_cnp_pkts tx_rdma_cnp_pkts cnpSent",
    "cnps_handled": "rp_cnp_handled rx_cnp_pkts rx_rdma_cnp_pkts cnpHandled",
    "cnps_ignored": "rp_cnp_ignored cnpIgnored",
    "tx_wait_ticks": "port_xmit_wait",
    "tx_discards": "port_xmit_discards tx_roce_discards",
    "rx_discards": "rx_roce_discards rx_drops",
    "rx_errors": "port_rcv_errors rx_roce_errors",
    "symbol_errors": "symbol_error",
    "link_recoveries": "link_error_recovery",
    "link_downs": "link_downed",
}
_WAYS = {column: [tuple(way.split("+")) for way in ways.split()] for column, ways in _NAMES.items()}
COUNTER_NAMES = frozenset(name for ways in _WAYS.values() for way in ways for name in way)
EFA_COUNTERS = (
    *("rx_bytes", "tx_bytes", "rx_pkts", "tx_pkts", "rx_drops", "retrans_pkts", "retrans_timeout_events"),
    *("rdma_read_wr_err", "rdma_write_wr_err"),
)

# Counted in 4-byte words, on a link of any width.
_IN_WORDS = frozenset({"port_rcv_data", "port_xmit_data", "port_rcv_data_64", "port_xmit_data_64"})
# The classic port counters are this many bits wide, and stick at their maximum.
_BITS = {
    **dict.fromkeys(("link_downed", "link_error_recovery"), 8),
    **dict.fromkeys(("symbol_error", "port_rcv_errors", "port_xmit_discards"), 16),
    **dict.fromkeys(
        ("port_xmit_wait", "port_rcv_data", "port_xmit_data", "port_rcv_packets", "port_xmit_packets"), 32
    ),
}
_CEILINGS = {name: 2**bits - 1 for name, bits in _BITS.items()}
STATES = {1: "down", 2: "init", 3: "armed", 4: "active", 5: "active_defer"}


def port_row(counters: Counters, device: str, port: int, readings: Mapping[str, float | None]) -> Row:
    """The increases of one port, from its counters under their names in sysfs."""
    known = {name: v for name, v in readings.items() if v is not None and v != _CEILINGS.get(name)}
    change = counters.change((device, port), known)
    gained = change.gained
    row: Row = {"device": device, "port": port, "interval_s": change.seconds, BASELINE: change.first}
    for column, names, scale in _plan(tuple(readings), tuple(known)):
        increase = 0.0
        for name in names:
            if name not in gained:
                break
            increase += gained[name]
        else:
            row[column] = round(increase * scale)
    return row


@lru_cache(maxsize=64)
def _plan(present: tuple[str, ...], known: tuple[str, ...]) -> list[tuple[str, list[str], int]]:
    """For each column, the counters to add up: the first way of which any has a reading."""
    plan = []
    for column, ways in _WAYS.items():
        if way := next((way for way in ways if any(name in known for name in way)), None):
            plan.append((column, [name for name in way if name in present], 4 if way[0] in _IN_WORDS else 1))
    return plan
