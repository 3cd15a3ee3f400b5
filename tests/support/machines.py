"""Stand-ins for a GPU node: trees of sys/ and proc/, and a library that the real NVML binding loads."""

import subprocess
from pathlib import Path

PORT_COUNTERS = """port_rcv_data port_xmit_data port_rcv_packets port_xmit_packets port_xmit_wait
port_xmit_discards port_rcv_errors symbol_error link_error_recovery link_downed""".split()  # noqa: SIM905
MLX5_COUNTERS = """packet_seq_err implied_nak_seq_err local_ack_timeout_err roce_adp_retrans out_of_sequence
rnr_nak_retry_err out_of_buffer req_cqe_error resp_cqe_error req_remote_access_errors
resp_remote_access_errors rx_icrc_encapsulated np_ecn_marked_roce_packets np_cnp_sent rp_cnp_handled
rp_cnp_ignored lifespan""".split()  # noqa: SIM905


def write(root, files):
    """Write each file in one step, as the kernel's change."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(".draft")
        draft.write_text(f"{content}\n")
        draft.replace(path)


def rnic(device, value=0):
    port = f"sys/class/infiniband/{device}/ports/1"
    return {
        f"{port}/state": "4: ACTIVE",
        f"{port}/phys_state": "5: LinkUp",
        f"{port}/rate": "400 Gb/sec (4X NDR)",
        f"{port}/link_layer": "InfiniBand",
        **{f"{port}/counters/{name}": value for name in PORT_COUNTERS},
        **{f"{port}/hw_counters/{name}": value for name in MLX5_COUNTERS},
    }


def pci_device(path, class_id, vendor="0x10de", speed=32, max_speed=32, width=16, max_width=16, numa_node=0):
    files = {
        "class": class_id,
        "vendor": vendor,
        "numa_node": numa_node,
        "current_link_speed": f"{speed}.0 GT/s PCIe",
        "max_link_speed": f"{max_speed}.0 GT/s PCIe",
        "current_link_width": width,
        "max_link_width": max_width,
        **{f"aer_dev_{kind}": "Other 0\nTOTAL_ERR_ANY 0" for kind in ("correctable", "nonfatal", "fatal")},
    }
    return {f"sys/devices/{path}/{name}": content for name, content in files.items()}


def nvml_environment(folder, gpus, fault=""):
    """The environment in which NVML finds this many GPUs. `nvml.c` lists the faults."""
    library = Path(folder, "libnvidia-ml.so.1")
    if not library.exists():
        source = Path(__file__).with_name("nvml.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "TEST_GPUS": str(gpus), "TEST_FAULT": fault}
