"""Prometheus text: dcgm-exporter, engines, node_exporter and switches."""

import pytest

from hoplens_schemas.errors import InputError
from hoplens_schemas.site import load_site
from tests.support.telemetry import WRITTEN_S, check, public, read, saved


@pytest.fixture
def scrapes(tmp_path):
    """Reads pages that were saved two seconds apart, a file for each."""

    def read_pages(*pages, **settings):
        for number, page in enumerate(pages):
            saved(tmp_path / f"scrapes/{number}.prom", page + "\n", 2 * number)
        return read(f"gpu-1={tmp_path}/scrapes", **settings)

    return read_pages


def dcgm(labels='gpu="0",UUID="GPU-a"', **values):
    return "".join(f"DCGM_FI_{name}{{{labels}}} {value}\n" for name, value in values.items())


def test_an_idle_t4():
    found = read(public("dcgm/exporter-t4.prom"))
    [row] = found["gpu_samples"]
    check(row, node="424773df46e0", uuid="GPU-20c56d28-0da5-6d26-a36a-e7af1ce2586e", model="Tesla T4")
    check(
        row, utilization=0.0, power_watts=8.969, memory_used_bytes=0, temperature_c=25.0, tensor_active=None
    )
    assert not found["gpu_events"]


def test_blanks_of_every_type_are_null(scrapes):
    [row] = read(public("dcgm/exporter-sentinel.prom"))["gpu_samples"]
    check(row, memory_temperature_c=None, sm_clock_mhz=139.0, jobs=[])
    found = scrapes(
        dcgm(DEV_GPU_UTIL=0x7FFFFFF2, DEV_FB_USED=0x7FFFFFF0, DEV_POWER_USAGE=2.0**47, DEV_GPU_TEMP="NaN")
        + dcgm(PROF_PCIE_RX_BYTES=2**63 - 16, DEV_XID_ERRORS=2**63 - 14, DEV_SM_CLOCK=5)
    )
    check(
        found["gpu_samples"][0],
        utilization=None,
        memory_used_bytes=None,
        power_watts=None,
        temperature_c=None,
    )
    check(found["gpu_samples"][0], pcie_rx_bytes_per_s=None, sm_clock_mhz=5.0)
    assert not found["gpu_events"]


def test_dcgm_exporter_87_pcie_bytes_are_a_rate_already(scrapes):
    page = "# TYPE DCGM_FI_PROF_PCIE_TX_BYTES counter\n"
    pages = (
        page + dcgm(PROF_PCIE_TX_BYTES=rate, DEV_PCIE_REPLAY_COUNTER=n) for rate, n in ((9e9, 4), (500, 7))
    )
    rows = scrapes(*pages)["gpu_samples"]
    check(rows[0], pcie_tx_bytes_per_s=9e9, pcie_replays=None)
    check(rows[1], pcie_tx_bytes_per_s=500.0, pcie_replays=3)


def test_dcgm_exporter_500_an_xid_that_stays_is_one_event(scrapes):
    events = scrapes(*(dcgm(DEV_XID_ERRORS=xid) for xid in (31, 31, 2**63 - 16, 31, 79, 79)))["gpu_events"]
    assert [(e["time"] - WRITTEN_S, e["xid"], e["action"], e["onset_known"]) for e in events] == [
        (0, 31, "restart_application", False),
        (8, 79, "restart_machine", True),
    ]


def test_dcgm_exporter_237_a_gpu_with_several_pods_and_jobs_is_one_gpu(scrapes):
    extras = ("", ',namespace="serve",pod="llm-0"', ',hpc_job="7"', ',hpc_job="8"')
    page = "".join(
        dcgm(f'gpu="0",UUID="GPU-a"{more}', DEV_GPU_UTIL=40, DEV_POWER_USAGE=300) for more in extras
    )
    [row] = scrapes(page)["gpu_samples"]
    check(row, utilization=0.4, power_watts=300.0, jobs=["7", "8", "serve/llm-0"])


def test_mig_instances_share_a_uuid(scrapes):
    labels = 'gpu="0",UUID="GPU-a",GPU_I_PROFILE="1g.10gb",GPU_I_ID="{}"'
    rows = scrapes("".join(dcgm(labels.format(n), PROF_PIPE_TENSOR_ACTIVE=n / 8) for n in (1, 2)))[
        "gpu_samples"
    ]
    found = [
        (r["uuid"], r["mig_instance"], r["mig_profile"], r["tensor_active"], r["utilization"]) for r in rows
    ]
    assert found == [("GPU-a", "1", "1g.10gb", 0.125, None), ("GPU-a", "2", "1g.10gb", 0.25, None)]


@pytest.mark.parametrize(
    "page",
    [
        dcgm(DEV_GPU_UTIL=87, PROF_SM_ACTIVE=0.5, DEV_POWER_USAGE=300, DEV_FB_USED=4096, DEV_SM_CLOCK=1980),
        dcgm(DEV_GPU_UTIL_RATIO=87, PROF_SM_UTIL_RATIO=0.5, DEV_BOARD_POWER_WATTS=300, DEV_FB_USED=4096)
        + dcgm(DEV_SM_CLOCK=1980),
        dcgm(
            DEV_GPU_UTIL_RATIO=0.87,
            PROF_SM_UTIL_RATIO=0.5,
            DEV_BOARD_POWER_WATTS=300,
            DEV_FB_USED_BYTES=2**32,
        )
        + dcgm(DEV_SM_CLOCK_HERTZ=1.98e9),
    ],
    ids=["old", "renamed", "new units"],
)
def test_old_and_new_dcgm_names_agree(scrapes, page):
    [row] = scrapes(page)["gpu_samples"]
    check(
        row, utilization=0.87, sm_active=0.5, power_watts=300.0, memory_used_bytes=2**32, sm_clock_mhz=1980.0
    )


def test_vllm_of_2024(scrapes):
    after = public("vllm/metrics-2024.prom").read_text()
    series = (line.rpartition(" ")[0] for line in after.splitlines() if line and line[0] != "#")
    first, row = scrapes("".join(f"{name} 0\n" for name in series), after)["engine_samples"]
    check(first, engine="vllm", model="facebook/opt-125m", waiting=0.0, prompt_tokens=None, ttft_ms=None)
    check(row, prompt_tokens=5, output_tokens=7, preemptions=0, requests=1, kv_cache_usage=0.0, queue_ms=None)
    check(row, ttft_ms=313.26723, tpot_ms=31.693855, request_ms=503.43036)


def vllm(n, started=1):
    values = {"num_requests_waiting": 9, "kv_cache_usage_perc": 0.75, "num_preemptions_total": n}
    values |= {"prefix_cache_hits_total": 30 * n, "prefix_cache_queries_total": 120 * n}
    for name, seconds in (("request_queue_time", 1), ("request_prefill_time", 2), ("nixl_xfer_time", 0.004)):
        values |= {f"{name}_seconds_sum": seconds * n, f"{name}_seconds_count": 4 * n}
    labels = [f'engine="{rank}",model_name="m"' for rank in (0, 1)]
    lines = [f"vllm:{name}{{{some}}} {value}" for name, value in values.items() for some in labels]
    lines += [
        f'vllm:request_success_total{{{labels[0]},finished_reason="{r}"}} {n}' for r in ("stop", "error")
    ]
    return "\n".join([f"process_start_time_seconds {started}", *lines])


def test_current_vllm_and_its_restart(scrapes):
    rows = scrapes(vllm(1), vllm(2), vllm(2), vllm(50, started=2))["engine_samples"]
    assert [row["instance"] for row in rows] == ["0", "1"] * 4
    check(
        rows[2],
        waiting=9.0,
        kv_cache_usage=0.75,
        prefix_hit_ratio=0.25,
        preemptions=1,
        requests=2,
        failures=1,
    )
    check(rows[2], queue_ms=250.0, prefill_ms=500.0, rdma_completion_ms=1.0, interval_s=2.0)
    check(rows[4], preemptions=0, queue_ms=None, prefix_hit_ratio=None)
    check(rows[6], preemptions=None, waiting=9.0)


def test_triton(scrapes):
    def page(n):
        values = {"request_success": 10 * n, "queue_duration_us": 50_000 * n, "pending_request_count": 2}
        values |= {"compute_infer_duration_us": 200_000 * n, "request_failure": n}
        lines = [
            f'nv_inference_{name}{{model="m",version="{v}"}} {x}' for name, x in values.items() for v in "12"
        ]
        blocks = 'nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="{}",model="m",version="1"}} {}'
        return "\n".join([*lines, blocks.format("used", 100), blocks.format("max", 400)])

    row = scrapes(page(1), page(2))["engine_samples"][1]
    check(row, engine="triton", waiting=4.0, queue_ms=5.0, compute_ms=20.0, requests=22, failures=2)
    check(row, kv_cache_usage=0.25, running=None)


def test_an_applications_rdma_completion_times_come_through_a_name_map(scrapes):
    names = {
        "rdma_completion_ms": {"metric": "kv_us", "labels": {"op": "read"}, "scale": 0.001},
        "waiting": "kv_q",
    }
    page = 'kv_us_sum{{op="read"}} {}\nkv_us_count{{op="read"}} {}\nkv_us_count{{op="write"}} {}\nkv_q 3'
    found = scrapes(page.format(0, 0, 0), page.format(900, 3, 50), applications={"store": {"names": names}})
    check(found["engine_samples"][1], engine="store", rdma_completion_ms=0.3, waiting=3.0)


def test_a_switch_comes_through_a_name_map(scrapes):
    names = {"queue_bytes": {"metric": "q_cells", "scale": 208}, "drops": "q_drops", "ecn_marked": "q_ecn"}
    leaf = {
        "names": names | {"rx_pause_frames": "pfc_rx"},
        "switch_label": "source",
        "nodes": {"Et1": "gpu-7"},
    }
    place = 'source="leaf1",interface="Et1",queue="3"'
    page = "q_cells{{{0}}} 10\nq_drops{{{0}}} {1}\nq_ecn{{{0}}} {2}\npfc_rx{{{0}}} {3}"
    found = scrapes(
        page.format(place, 2**32 - 1 - 1, 900, 1), page.format(place, 3, 2, 8), switches={"leaves": leaf}
    )
    row = found["switch_samples"][1]
    check(row, switch="leaf1", port="Et1", queue="3", node="gpu-7", queue_bytes=2080.0)
    check(row, drops=5, ecn_marked=None, rx_pause_frames=7)


def test_snmp_exporter_needs_no_map(scrapes):
    row = scrapes(*(f'ifOutDiscards{{ifIndex="1",ifName="Et1"}} {n}' for n in (1, 5)))["switch_samples"][1]
    check(row, port="Et1", queue="", drops=4, node=None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[telemetry.switches.a.names]\ndrop = "x"',
            "switches.a.names: 'drop' is no column; did you mean drops",
        ),
        (
            '[telemetry.applications.a.names]\nwaiting = "x{y=1}"',
            "waiting.metric: expected a metric's name alone",
        ),
        ('[telemetry.scrape.a]\nurl = "localhost:9400"', "scrape.a.url: expected an http or https URL"),
        ('[telemetry.scrape.a]\nurl = "http://me:secret@a"', "url: a URL may not hold credentials[^@]*$"),
        ('[telemetry]\ntimezone = "Berlin"', "timezone: expected a time zone"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_site(saved(tmp_path / "site.toml", text))


def test_node_exporters_infiniband_bytes_are_not_multiplied_again_and_nfs_is_read(scrapes):
    def page(n):
        port, call = '{device="mlx5_0",port="1"}', '{export="s:/a",protocol="tcp",operation="READ"}'
        return f"""node_infiniband_port_data_received_bytes_total{port} {4000 * n}
node_infiniband_port_data_transmitted_bytes_total{port} {4 * (2**32 - 1)}
node_infiniband_state_id{port} 1
node_infiniband_rp_cnp_packets_handled_total{port} {n}
node_ethtool_received_prio3_pause{{device="ens1np0"}} {6 * n}
node_ethtool_transmitted_prio3_pause_duration{{device="ens1np0"}} {70 * n}
node_mountstats_nfs_operations_requests_total{call} {10 * n}
node_mountstats_nfs_operations_request_time_seconds_total{call} {0.5 * n}"""

    found = scrapes(page(1), page(2))
    [port, pauses], [mount] = found["rnic_samples"], found["storage_samples"]
    check(port, rx_bytes=4000, tx_bytes=None, state="down", cnps_handled=1, interval_s=2.0)
    check(pauses, device="ens1np0", rx_pause_frames=6, tx_pause_us=70)
    check(mount, device="s:/a", read_iops=5.0, read_latency_ms=50.0)


def test_node_exporters_pci_devices(scrapes):
    def place(bus, prefix=""):
        parts = zip(
            ("segment", "bus", "device", "function"), ("0000", bus, "00", "0") if bus else "****", strict=True
        )
        return ",".join(f'{prefix}{name}="{value}"' for name, value in parts)

    page = f"""node_pcidevice_info{{{place("10")},{place(None, "parent_")},class_id="0x060400"}} 1
node_pcidevice_info{{{place("1a")},{place("10", "parent_")},class_id="0x030200"}} 1
node_pcidevice_numa_node{{{place("1a")}}} 1
node_pcidevice_current_link_width{{{place("1a")}}} 8
node_pcidevice_max_link_width{{{place("1a")}}} 16
node_pcidevice_max_link_transfers_per_second{{{place("1a")}}} 3.2e+10
node_pcidevice_current_link_transfers_per_second{{{place("1a")}}} -1"""
    bridge, gpu = scrapes(page)["pcie_links"]
    check(bridge, kind="bridge", address="0000:10:00.0")
    check(gpu, kind="gpu", path=["pci0000:10", "0000:10:00.0"], numa_node=1, degraded=True)
    check(gpu, max_speed_gts=32.0, speed_gts=None)


READS = 'node_disk_reads_completed_total{device="sda"}'


@pytest.mark.parametrize(
    "text",
    [
        f"{READS} 10 {WRITTEN_S}000\n{READS} 30 {WRITTEN_S + 4}000\n{READS} 50 18000",
        f"{READS} 30 {WRITTEN_S + 4}.0\n{READS} 10 {WRITTEN_S}.0\n# EOF",
        f"Fri Jan 15 08:00:00 UTC 2027\n{READS} 10\n# {WRITTEN_S + 4}\n{READS} 30",
        f"{READS} 10\nnode_time_seconds 1.8e+09\n{READS} 30\nnode_time_seconds 1.800000004e+09",
    ],
    ids=["timestamps, the last one cut", "openmetrics", "date lines", "node_exporter's clock"],
)
def test_several_scrapes_in_one_file(tmp_path, text):
    [row] = read(saved(tmp_path / "all.prom", text, 999))["storage_samples"]
    assert (row["time"], row["read_iops"]) == (WRITTEN_S + 4, 5)


def test_scrapes_without_any_time_give_no_invented_rate(tmp_path):
    [row] = read(saved(tmp_path / "all.prom", f"{READS} 10\n{READS} 30\n"))["storage_samples"]
    assert (row["time"], row["read_iops"]) == (WRITTEN_S, None)


def test_two_engines_of_one_node_are_not_taken_for_one(tmp_path):
    for name, tokens in (("a", 10), ("b", 9000)):
        lines = (f"vllm:prompt_tokens_total {tokens + n} {WRITTEN_S + n}000\n" for n in (0, 1))
        saved(tmp_path / f"{name}.prom", "".join(lines))
    rows = read(f"gpu-1={tmp_path}")["engine_samples"]
    assert [(row["instance"], row["prompt_tokens"]) for row in rows[2:]] == [("", 1), ("b", 1)]


def test_a_federated_dump_keeps_its_nodes(tmp_path):
    lines = (f'vllm:num_requests_waiting{{instance="10.0.0.{n}:8000"}} {n} {WRITTEN_S}000\n' for n in (1, 2))
    site = {"nodes": {"gpu-2": {"addresses": "10.0.0.2"}}}
    rows = read(f"other={saved(tmp_path / 'all.prom', ''.join(lines))}", site=site)["engine_samples"]
    assert [(r["node"], r["port"], r["waiting"]) for r in rows] == [("10.0.0.1", 8000, 1), ("gpu-2", 8000, 2)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('DCGM_FI_DEV_GPU_UTIL{gpu="0"} 3,5', "line 2: expected a number, got '3,5'"),
        ("DCGM_FI_DEV_GPU_UTIL{gpu=0} 3", "line 2: expected labels"),
        ('DCGM_FI_DEV_GPU_UTIL{gpu="0 3', "line 2: expected DCGM_FI_DEV_GPU_UTIL"),
        ("go_goroutines 7", "no metric in it is known"),
    ],
)
def test_bad_prometheus_text_is_named(tmp_path, line, message):
    with pytest.raises(InputError, match=f"bad.prom: {message}"):
        read(saved(tmp_path / "bad.prom", f"# TYPE a_b gauge\n{line}\n"))
