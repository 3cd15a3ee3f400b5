"""node_exporter's metrics, turned back into the readings that proc/ and sys/ give."""

import re
from collections import defaultdict
from collections.abc import Mapping

from hoplens_collectors.host import pcie
from hoplens_collectors.host.system import CPU_MODES, MEMORY, PRESSURES, HostRows, Reading
from hoplens_collectors.rnic import link
from hoplens_collectors.rnic.ports import EFA_COUNTERS, STATES, port_row
from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import to_count
from hoplens_collectors.sampling.prometheus import Exporter, Labels, Scrape
from hoplens_collectors.sampling.rows import Row, Rows, total, whole
from hoplens_collectors.storage import block, nfs
from hoplens_schemas.records.host import HOST_SAMPLES, STORAGE_SAMPLES
from hoplens_schemas.records.ports import RNIC_SAMPLES

Names = Mapping[str, tuple[str, float]]
"""For each metric, the reading that it gives and the scale to that reading's unit."""


def _names(prefix: str, names: Mapping[str, str | tuple[str, float]]) -> Names:
    return {prefix + metric: (to, 1) if isinstance(to, str) else to for metric, to in names.items()}


_DISK = _names(
    "node_disk_",
    {
        "reads_completed_total": "reads",
        "writes_completed_total": "writes",
        "read_bytes_total": ("read_sectors", 1 / block.SECTOR_BYTES),
        "written_bytes_total": ("write_sectors", 1 / block.SECTOR_BYTES),
        "read_time_seconds_total": ("read_ms", 1000),
        "write_time_seconds_total": ("write_ms", 1000),
        "io_time_seconds_total": ("busy_ms", 1000),
        "io_time_weighted_seconds_total": ("queued_ms", 1000),
        "io_now": "in_flight",
    },
)
_NFS = _names(
    "node_mountstats_nfs_operations_",
    {
        "requests_total": "ops",
        "transmissions_total": "sends",
        "major_timeouts_total": "timeouts",
        "sent_bytes_total": "sent",
        "received_bytes_total": "received",
        "request_time_seconds_total": ("execute_ms", 1000),
    },
)
_INFINIBAND = _names(
    "node_infiniband_",
    {
        # The exporter has turned words into bytes already.
        "port_data_received_bytes_total": ("port_rcv_data", 0.25),
        "port_data_transmitted_bytes_total": ("port_xmit_data", 0.25),
        "port_packets_received_total": "port_rcv_packets",
        "port_packets_transmitted_total": "port_xmit_packets",
        "port_transmit_wait_total": "port_xmit_wait",
        "port_discards_transmitted_total": "port_xmit_discards",
        "port_errors_received_total": "port_rcv_errors",
        "symbol_error_total": "symbol_error",
        "link_downed_total": "link_downed",
        "link_error_recovery_total": "link_error_recovery",
        "packet_sequence_errors_total": "packet_seq_err",
        "implied_nak_seq_errors_total": "implied_nak_seq_err",
        "local_ack_timeout_errors_total": "local_ack_timeout_err",
        "roce_adp_retransmits_total": "roce_adp_retrans",
        "out_of_sequence_packets_received_total": "out_of_sequence",
        "out_of_buffer_drops_total": "out_of_buffer",
        "rnr_nak_retry_packets_received_total": "rnr_nak_retry_err",
        "req_cqes_errors_total": "req_cqe_error",
        "resp_cqes_errors_total": "resp_cqe_error",
        "req_remote_access_errors_total": "req_remote_access_errors",
        "resp_remote_access_errors_total": "resp_remote_access_errors",
        "rx_icrc_encapsulated_errors_total": "rx_icrc_encapsulated",
        "np_ecn_marked_roce_packets_received_total": "np_ecn_marked_roce_packets",
        "np_cnp_packets_sent_total": "np_cnp_sent",
        "rp_cnp_packets_handled_total": "rp_cnp_handled",
        "rp_cnp_ignored_packets_received_total": "rp_cnp_ignored",
        "state_id": "state",
        "rate_bytes_per_second": ("rate_bps", 8),
    },
)
# AWS's build of the exporter for EFA keeps the names of sysfs.
_INFINIBAND = {**_INFINIBAND, **_names("node_amazonefa_", {name: name for name in EFA_COUNTERS})}
# The ethtool collector spells out rx and tx.
_ETHTOOL = _names(
    "node_ethtool_",
    {
        "_".join(
            {"rx": "received", "tx": "transmitted"}.get(word, word) for word in re.split("[_.]", name)
        ): name
        for name in sorted(link.STATISTICS | link.TRAFFIC)
    },
)
_OF_ANY_NIC = {"rx_pause_frames", "tx_pause_frames", "link_down_events"}
_PCI_INFO = "node_pcidevice_info"
_PCI_LABELS = ("segment", "bus", "device", "function")
_PCI = _names(
    "node_pcidevice_",
    {
        "current_link_transfers_per_second": "speed_gts",
        "max_link_transfers_per_second": "max_speed_gts",
        "current_link_width": "width",
        "max_link_width": "max_width",
        "numa_node": "numa_node",
    },
)
_CPU = "node_cpu_seconds_total"
_HOST_COUNTERS = {
    "node_intr_total": "intr",
    "node_softirqs_total": "softirq",
    "node_context_switches_total": "ctxt",
    "node_vmstat_pgmajfault": "pgmajfault",
    "node_vmstat_oom_kill": "oom_kill",
    "node_schedstat_waiting_seconds_total": "run_queue_wait",
    "node_schedstat_timeslices_total": "time_slices",
    **{
        f"node_pressure_{resource}_{'waiting' if kind == 'some' else 'stalled'}_seconds_total": column
        for (resource, kind), column in PRESSURES.items()
    },
}
_HOST_LEVELS = {"node_procs_running": "procs_running", **{f"node_memory_{n}_bytes": n for n in MEMORY}}


class NodeExporter(Exporter):
    names = frozenset(
        {*_DISK, *_NFS, *_INFINIBAND, *_ETHTOOL, *_PCI, _PCI_INFO, _CPU, *_HOST_COUNTERS, *_HOST_LEVELS}
    )

    def __init__(self) -> None:
        self._host = HostRows()
        self._counters = Counters(wrap=True)

    def rows(self, scrape: Scrape) -> Rows:
        self._counters.start_round(scrape.clock)
        return self._system(scrape) + self._storage(scrape) + self._rnics(scrape) + _links(scrape)

    def _system(self, scrape: Scrape) -> Rows:
        reading = Reading()
        cpus: dict[str, list[float]] = {}
        for labels, value in scrape.series(_CPU):
            if labels.get("mode") in CPU_MODES and value is not None:
                times = cpus.setdefault(labels.get("cpu", ""), [0.0] * len(CPU_MODES))
                times[CPU_MODES.index(labels["mode"])] = value
        reading.cpu_time = [sum(mode) for mode in zip(*cpus.values(), strict=True)]
        reading.irq_time = [times[5] + times[6] for _, times in sorted(cpus.items())]
        for names, readings in ((_HOST_COUNTERS, reading.counters), (_HOST_LEVELS, reading.levels)):
            for metric in names.keys() & scrape.metrics.keys():
                readings[names[metric]] = total(value for _, value in scrape.series(metric))
        if reading == Reading():
            return []
        return [(HOST_SAMPLES, self._host.row(scrape.clock, reading))]

    def _storage(self, scrape: Scrape) -> Rows:
        disks = {device: readings for (device,), readings in _gather(scrape, _DISK, "device").items()}
        rows = [block.disk_row(self._counters, d, block.kind_of(d, disks), disks[d]) for d in disks]
        mounts: dict[tuple[str, str], nfs.Mount] = {}
        for (export, protocol, name), counts in _gather(
            scrape, _NFS, "export", "protocol", "operation"
        ).items():
            mount = nfs.Mount(export, f"nfs/{protocol}".rstrip("/"), [])
            mounts.setdefault((export, protocol), mount).operations[name] = counts
        rows += [nfs.mount_row(self._counters, mount) for mount in mounts.values()]
        return [(STORAGE_SAMPLES, row) for row in rows]

    def _rnics(self, scrape: Scrape) -> Rows:
        rows: Rows = []
        for (device, port), readings in _gather(scrape, _INFINIBAND, "device", "port").items():
            state, rate = readings.pop("state", None), readings.pop("rate_bps", None)
            row = port_row(self._counters, device, to_count(port) or 1, readings)
            row |= {"state": STATES.get(whole(state) or 0), "rate_bps": rate or None}
            rows.append((RNIC_SAMPLES, row))
        # The exporter does not say which RDMA device an interface belongs to, so these go under its own name.
        repeated = link.TRAFFIC if rows else ()
        for (interface,), statistics in _gather(scrape, _ETHTOOL, "device").items():
            if statistics.keys() - _OF_ANY_NIC:
                own = {(interface, name): value for name, value in statistics.items() if name not in repeated}
                rows.append((RNIC_SAMPLES, link.link_row(self._counters, interface, 0, own)))
        return rows


def _gather(scrape: Scrape, names: Names, *labels: str) -> dict[tuple[str, ...], dict[str, float | None]]:
    """The readings of each device, which these labels name."""
    devices: dict[tuple[str, ...], dict[str, float | None]] = defaultdict(dict)
    for metric in filter(names.__contains__, scrape.metrics):
        name, scale = names[metric]
        for given, value in scrape.series(metric):
            devices[tuple(given.get(label, "") for label in labels)][name] = value and value * scale
    return devices


def _links(scrape: Scrape) -> Rows:
    readings = _gather(scrape, _PCI, *_PCI_LABELS)
    devices = {_address(labels): labels for labels, _ in scrape.series(_PCI_INFO)}
    links: dict[str, Row] = {}
    for address, labels in devices.items():
        kind = pcie.kind_of(labels.get("class_id", ""), labels.get("vendor_id", ""))
        chain = [address]
        while kind and chain[0] in devices and len(chain) < 32:
            above = _address(devices[chain[0]], "parent_")
            chain.insert(0, above if above[0] not in "*:" else f"pci{chain[0].rpartition(':')[0]}")
        for depth in range(1, len(chain)):
            values = readings.get(tuple(devices[chain[depth]].get(label, "") for label in _PCI_LABELS), {})
            row: Row = {n: v and v / 1e9 if n.endswith("gts") else whole(v) for n, v in values.items()}
            row |= {"address": chain[depth], "path": chain[:depth]}
            links[chain[depth]] = row | {"kind": kind if chain[depth] == address else "bridge"}
    return pcie.judge(links)


def _address(labels: Labels, prefix: str = "") -> str:
    return "{}:{}:{}.{}".format(*(labels.get(prefix + name, "") for name in _PCI_LABELS))
