"""Telemetry through the real broker."""

from hoplens_collectors.publish import open_publisher
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.pipeline import Pipeline
from tests.live.checks import assert_same_rows, publish
from tests.support import machines
from tests.support.stack import wait_for
from tests.support.telemetry import saved
from tests.support.traffic import START_NS, latest_rows, reports


def test_workers_join_telemetry_as_analyze_does(stack, tmp_path):
    start = START_NS // SECOND
    for node in range(1, 5):
        lines = (
            f"{metric} {(second * node) % 100} {start + second}000\n"
            for second in range(0, 120, node)
            for metric in ('DCGM_FI_DEV_GPU_UTIL{gpu="0"}', "vllm:num_requests_waiting")
        )
        saved(tmp_path / f"files/10.250.0.{node}.prom", "".join(lines))
    saved(tmp_path / "files/jobs", f"JobID|Start|End|NodeList\n7|{start + 50}|{start + 90}|10.250.0.[1-2]\n")
    [source] = read_telemetry([str(tmp_path / "files")], Site())
    [telemetry], taps = source, {tap: reports(tap, 800) for tap in ("edge", "cluster")}
    batches = [batch for report in (telemetry, *taps["edge"], *taps["cluster"]) for batch in report.batches]
    site = Site.model_validate({"taps": {tap: {} for tap in taps}})
    expected = latest_rows(Pipeline(site).step(batches, END))
    assert 0 < expected[REQUESTS]["gpu_utilization"].null_count < 800
    assert ["7"] in expected[REQUESTS]["jobs"].to_pylist()

    with open_publisher("host/all", kafka=stack.kafka, out=None, recording="a") as publisher:
        publisher.publish(telemetry)
    for tap, packets in taps.items():
        publish(stack, tap, packets)
    assert_same_rows(stack, expected, stack.run("worker", "--config", stack.site(idle_s=600)))


def test_collect_host_reaches_the_views_and_ends_on_sigterm(stack, tmp_path):
    machines.write(tmp_path, machines.rnic("mlx5_0"))
    worker = stack.run("worker", "--config", stack.site())
    collector = stack.run("collect", "host", "--node", "gpu-1", "--root", tmp_path, "--interval", 0.2)

    def received():
        assert worker.alive()
        assert collector.alive()
        return stack.store.rows("SELECT sum(rx_bytes) AS n FROM rnic_samples WHERE node = 'gpu-1'")[0]["n"]

    wait_for(lambda: received() == 0, "the first samples")
    machines.write(tmp_path, {"sys/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data": 1000})
    wait_for(lambda: received() == 4000, "the counter's increase")
    assert collector.metric("hoplens_source_up", '"rnic"') == 1
    assert stack.count("telemetry_sources") >= 8
    collector.stop()
    collector.finish()
