"""The names of each engine, GPU exporter and NIC."""

import pytest

from hoplens_collectors.telemetry.exporters import Endpoint
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import Scrape, Telemetry
from tests.support.telemetry import WRITTEN_S, check, read, saved, serving


def page(prefix="", labels="", **values):
    return "".join(f"{prefix}{name}{{{labels}}} {value}\n" for name, value in values.items())


@pytest.fixture
def latest(tmp_path):
    """The rows of the second of two scrapes, which `make` gives for 1 and 2."""

    def rows(make, view="engine_samples", **settings):
        text = "".join(f"{WRITTEN_S + n}\n{make(n)}" for n in (1, 2))
        found = read(saved(tmp_path / "a.prom", text), **settings)[view]
        return [row for row in found if row["time"] == WRITTEN_S + 2]

    return rows


def test_sglangs_shards_count_once_and_its_data_parallel_ranks_stay_apart(latest):
    def scrape(n):
        text = page("sglang:", 'model_name="m"', prompt_tokens_total=100 * n, generation_tokens_total=7 * n)
        text += page("sglang:", 'model_name="m",cache_source="device"', cached_tokens_total=25 * n)
        for dp, tp in ((0, 0), (0, 1), (1, 2), (1, 3)):
            labels = f'model_name="m",dp_rank="{dp}",tp_rank="{tp}"'
            text += page("sglang:", f'{labels},priority=""', num_running_reqs=5 + dp)
            text += page("sglang:", f'{labels},priority="3"', num_running_reqs=2)
            text += page("sglang:", labels, token_usage=0.75, num_retracted_requests_total=n)
        return text

    rows = {row["instance"]: row for row in latest(scrape)}
    assert [(rows[dp]["running"], rows[dp]["kv_cache_usage"], rows[dp]["preemptions"]) for dp in "01"] == [
        (5, 0.75, 1),
        (6, 0.75, 1),
    ]
    check(rows[""], engine="sglang", prompt_tokens=100, output_tokens=7, prefix_hit_ratio=0.25, running=None)


@pytest.mark.parametrize(
    ("scrape", "expected"),
    [
        (
            lambda n: (
                page("trtllm_", 'model_name="m"', num_requests_running=3, kv_cache_utilization=0.5)
                + page("trtllm_kv_cache_", 'model_name="m"', reused_blocks_total=n, missed_blocks_total=3 * n)
                + page("trtllm_e2e_request_latency_seconds_", 'model_name="m"', sum=4 * n, count=2 * n)
            ),
            {"engine": "trtllm", "kv_cache_usage": 0.5, "prefix_hit_ratio": 0.25, "request_ms": 2000.0},
        ),
        (
            lambda n: (
                page("", 'model_name="m"', num_requests_running=3, gpu_cache_usage_perc=0.5)
                + page("request_", 'model_name="m"', finish_total=9 * n, success_total=8 * n, failure_total=n)
            ),
            {"engine": "nim", "kv_cache_usage": 0.5, "requests": 9, "failures": 1},
        ),
        (
            lambda n: (
                page("tgi_", "", batch_current_size=3, queue_size=2, request_success=4 * n)
                + page(
                    "tgi_request_",
                    "",
                    queue_duration_sum=n,
                    queue_duration_count=4 * n,
                    input_length_sum=50 * n,
                )
            ),
            {"engine": "tgi", "waiting": 2.0, "requests": 4, "queue_ms": 250.0, "prompt_tokens": 50},
        ),
        (
            lambda n: (
                page("dynamo_frontend_", 'model="m"', inflight_requests=3, queued_requests=1)
                + page("dynamo_frontend_", 'model="m",status="error"', requests_total=n)
                + page("dynamo_frontend_", 'model="m",status="success"', requests_total=5 * n)
            ),
            {"engine": "dynamo", "waiting": 1.0, "requests": 6, "failures": 1},
        ),
        (
            lambda _: (
                page("dynamo_component_", 'dynamo_endpoint="generate"', inflight_requests=3)
                + page("dynamo_component_", 'dynamo_endpoint="load_metrics"', inflight_requests=1)
                + "".join(
                    page("dynamo_component_", f'dp_rank="{r}"', gpu_cache_usage_percent=0.75) for r in "01"
                )
            ),
            {"engine": "dynamo", "kv_cache_usage": 0.75},
        ),
        (
            lambda _: (
                page("dynamo_component_", 'dynamo_endpoint="generate"', inflight_requests=4)
                + page("vllm:", 'model="m",model_name="m"', num_requests_running=3)
            ),
            {"engine": "vllm", "model": "m"},
        ),
        (
            lambda _: page("ray_vllm_", 'model_name="m",ReplicaId="r",engine="0"', num_requests_running=3),
            {"engine": "vllm", "instance": "r/0"},
        ),
        (
            lambda _: page("sglang_", 'namespace="serve",pod="llm-0"', num_running_reqs=3),
            {"engine": "sglang", "replica": "serve/llm-0"},
        ),
        (
            lambda n: "".join(
                page(
                    "vllm:",
                    f'model="m",version="{v}"',
                    num_requests_running=int(v),
                    gpu_cache_usage_perc=0.75,
                )
                + page(
                    "nv_inference_", f'model="m",version="{v}"', request_success=n, queue_duration_us=90 * n
                )
                for v in "12"
            ),
            {"engine": "triton", "kv_cache_usage": 0.75, "requests": 2, "queue_ms": None},
        ),
    ],
    ids=[
        "trtllm",
        "nim",
        "tgi",
        "frontend",
        "worker",
        "vllm in dynamo",
        "ray",
        "underscore",
        "vllm in triton",
    ],
)
def test_an_engine_gives_one_row(latest, scrape, expected):
    [row] = latest(scrape)
    check(row, running=3.0, **expected)


def test_a_sites_map_of_a_known_engine_does_not_double_its_queue(latest):
    own = {"mine": {"names": {"waiting": "tgi_queue_size"}}}
    [row] = latest(lambda _: "tgi_queue_size 2\n", applications=own)
    check(row, engine="mine", waiting=2.0)


def test_dcgms_ratio_of_1_is_told_by_the_values_beside_it(latest):
    def utilization(*values, more=""):
        text = "".join(page("DCGM_FI_DEV_", f'gpu="{n}"', GPU_UTIL_RATIO=v) for n, v in enumerate(values))
        return latest(lambda _: text + more, "gpu_samples")[0]["utilization"]

    assert (utilization(1, 80), utilization(1, 0.8), utilization(1)) == (pytest.approx(0.01), 1, None)
    assert utilization(1, more='DCGM_FI_DEV_FB_USED_BYTES{gpu="0"} 5\n') == 1


def test_dcgm_4_6s_names_for_limits_links_and_recovery(latest, tmp_path):
    def scrape(n):
        values = {"BOARD_POWER_LIMIT_ENFORCED_WATTS": 700, "NVLINK_REPLAY_ERROR_TOTAL": 3 * n}
        return page("DCGM_FI_DEV_", 'gpu="0"', **values, XID_ERROR=154 * (n - 1), GET_GPU_RECOVERY_ACTION=n)

    check(latest(scrape, "gpu_samples")[0], power_limit_watts=700.0, nvlink_errors=3)
    check(latest(scrape, "gpu_events")[0], xid=154, action="restart_machine")


def test_an_exporters_own_pod_is_neither_a_job_nor_the_node(latest):
    labels = 'gpu="0",instance="10.1.0.7:9400",node="gpu-a",Hostname="{0}",namespace="gpu",pod="{0}"'
    [row] = latest(lambda _: page("", labels.format("dcgm-x7"), DCGM_FI_DEV_GPU_UTIL=0), "gpu_samples")
    check(row, node="gpu-a", jobs=[])


def test_of_a_targets_names_the_one_that_requests_carry_is_taken(latest):
    text = page("", 'gpu="0",Hostname="gpu-a",instance="10.0.2.5:9400"', DCGM_FI_DEV_GPU_UTIL=5)
    [row] = latest(lambda _: text, "gpu_samples", site={"servers": ["10.0.2.0/24:8000"]})
    assert row["node"] == "10.0.2.5"


def test_amd_with_its_prefix_clocks_and_partitions(latest):
    def scrape(_):
        first, second = (f'gpu_id="{n}",gpu_partition_id="{n}",gpu_uuid="u",job_id="7"' for n in "01")
        text = page("amd_gpu_", first, gfx_activity=50, package_power=600, total_vram=100, free_vram=40)
        text += page("amd_gpu_", first, edge_temperature=0, junction_temperature=61)
        text += page("amd_gpu_", f'{first},clock_type="GPU_CLOCK_TYPE_SYSTEM"', clock=2100)
        text += page("amd_gpu_", f'{first},clock_type="video"', clock=29)
        return text + page("amd_gpu_", second, gfx_activity=0, package_power=0, used_vram=5)

    first, second = latest(scrape, "gpu_samples")
    check(first, utilization=0.5, power_watts=600.0, memory_used_bytes=60 << 20, temperature_c=61.0)
    check(first, sm_clock_mhz=2100.0, jobs=["7"], source="amd", mig_instance="")
    check(second, mig_instance="1", utilization=None, power_watts=None, memory_used_bytes=5 << 20)


def test_nics_through_node_exporter(latest):
    def scrape(n):
        mlx5 = {"received_discards_phy": 2, "received_crc_errors_phy": 3, "received_pause_ctrl_phy": 4}
        mlx5 |= {"received_bytes_phy": 900, "link_down_events_phy": 1}
        bnxt = {"received_fcs_err_frames": 5, "received_pfc_frames": 6, "received_pause_frames": 1}
        return "".join(
            page("node_ethtool_", f'device="{device}"', **{name: n * step for name, step in steps.items()})
            for device, steps in (("a", mlx5), ("b", bnxt), ("other", {"received_pause_frames": 1}))
        )

    mlx5, bnxt = latest(scrape, "rnic_samples")
    check(mlx5, rx_discards=2, rx_errors=3, rx_pause_frames=4, rx_bytes=900, link_downs=1)
    check(bnxt, rx_errors=5, rx_pause_frames=7)


def test_efa_through_its_exporter(latest):
    def scrape(n):
        return page(
            "node_amazonefa_", 'device="rdmap0",port="1"', rx_bytes=10 * n, rx_drops=n, retrans_pkts=2 * n
        )

    check(latest(scrape, "rnic_samples")[0], device="rdmap0", rx_bytes=10, rx_discards=1, retransmits=2)


def test_a_file_or_endpoint_without_known_metrics_says_what_it_held(tmp_path):
    text = "go_threads 1\nllamacpp:requests_processing 1\nllamacpp:requests_deferred 2\n"
    held = "it has 3 metrics, such as llamacpp:requests_deferred, go_threads"
    with pytest.raises(InputError, match=held):
        read(saved(tmp_path / "a.prom", text))
    for body, message in ((text, held), ("<html>Sign in</html>", "it holds no metrics, but '<html>Sign in")):
        with serving(lambda _, body=body: body) as url, pytest.raises(OSError, match=message):
            Endpoint("a", Scrape(url=url), Telemetry(timeout_s=60))()
