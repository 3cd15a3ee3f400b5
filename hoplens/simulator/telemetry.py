"""What dcgm-exporter, vLLM and the node exporter would have said on each node, and Slurm's sacct."""

import hashlib
import uuid
from collections.abc import Iterator
from dataclasses import astuple, fields
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hoplens.simulator.engine import Engine, Work
from hoplens.simulator.faults import Conditions, conditions_at
from hoplens.simulator.scenario import Scenario

Floats = NDArray[np.float64]

_THERMAL_SLOWDOWN = 0x40
_CPUS = 2


class Series(NamedTuple):
    name: str
    kind: str
    labels: str
    values: Any
    """One for each scrape, or one for all."""


def until(times: Floats, events: Floats, amounts: Any = 1.0) -> Floats:
    """The sum of the amounts whose event has happened by each time."""
    order = np.argsort(events)
    totals = np.concatenate([[0], np.cumsum(np.broadcast_to(amounts, events.shape)[order])])
    result: Floats = totals[np.searchsorted(events[order], times, side="right")]
    return result


def _within(times: Floats, starts: Floats, ends: Floats) -> Floats:
    """The time spent inside the spans by each time."""
    return times * _under_way(times, starts, ends) - until(times, starts, starts) + until(times, ends, ends)


def _under_way(times: Floats, starts: Floats, ends: Floats) -> Floats:
    return until(times, starts) - until(times, ends)


class _Node:
    def __init__(self, scenario: Scenario, name: str, engine: Engine) -> None:
        self.name, self.engine, self.step_s = name, engine, scenario.telemetry_interval_s
        self.misplaced = name in scenario.misplaced
        self.times = np.arange(0, scenario.duration_s, self.step_s)
        self.rng = np.random.default_rng((scenario.seed, 6, list(scenario.nodes).index(name)))
        states = [conditions_at(scenario.faults, name, time_s) for time_s in self.times.tolist()]
        self.state = {f.name: np.array([getattr(s, f.name) for s in states]) for f in fields(Conditions)}
        works = np.array([astuple(work) for work in engine.works], float).reshape(-1, len(fields(Work)))
        self.work = {f.name: works[:, n] for n, f in enumerate(fields(Work))}

    def noisy(self, values: Any, spread: float = 0.1) -> Floats:
        result: Floats = values * self.rng.lognormal(0, spread, len(self.times))
        return result

    def counter(self, per_s: Any) -> Floats:
        return np.cumsum(self.noisy(per_s) * self.step_s)

    def share(self, start: str, end: str) -> Floats:
        """How many requests were in this phase, as the mean of each interval."""
        spans = self.work[start], self.work[end]
        return (_within(self.times, *spans) - _within(self.times - self.step_s, *spans)) / self.step_s

    def dcgm(self) -> Iterator[Series]:
        state = self.state
        prefill, decode = self.share("prefill_s", "prefilled_s"), 1 - 0.9 ** self.share("first_s", "last_s")
        busy = 1 - (1 - np.clip(prefill, 0, 1)) * (1 - decode) * (1 - state["gpu_stolen"] ** 0.25)
        busy = np.where(state["hung"], 1, busy) * (state["xid"] == 0)
        tensor = np.clip(self.noisy(0.6 * prefill + 0.1 * decode + 0.6 * state["gpu_stolen"], 0.05), 0, 0.95)
        identity = uuid.UUID(hashlib.sha256(self.name.encode()).hexdigest()[:32])
        labels = (
            f'gpu="0",UUID="GPU-{identity}",pci_bus_id="00000000:19:00.0",device="nvidia0",'
            f'modelName="Simulated GPU",Hostname="{self.name}"'
        )
        gauges = {
            "DEV_GPU_UTIL": np.round(100 * busy),
            "PROF_PIPE_TENSOR_ACTIVE": tensor,
            "DEV_SM_CLOCK": np.round(1980 * state["gpu_speed"]),
            "DEV_GPU_TEMP": np.round(np.where(state["throttled"], 92, self.noisy(45 + 25 * busy, 0.01))),
            "DEV_POWER_USAGE": self.noisy(110 + 150 * busy + 450 * tensor, 0.02),
            "DEV_FB_USED": 73_000,
            "DEV_FB_FREE": 8000,
            "DEV_CLOCK_THROTTLE_REASONS": _THERMAL_SLOWDOWN * state["throttled"],
            "DEV_PCIE_LINK_WIDTH": state["pcie_width"],
            "DEV_PCIE_MAX_LINK_WIDTH": 16,
            # The field keeps the last code.
            "DEV_XID_ERRORS": np.maximum.accumulate(state["xid"]),
        }
        return (Series(f"DCGM_FI_{name}", "gauge", labels, values) for name, values in gauges.items())

    def vllm(self) -> Iterator[Series]:
        times, work, labels = self.times, self.work, 'engine="0",model_name="sim"'
        looked_s, levels = np.array([(-np.inf, 0), *self.engine.cache_levels]).T
        gauges = {
            "num_requests_running": _under_way(times, work["prefill_s"], work["last_s"]),
            "num_requests_waiting": _under_way(times, work["queued_s"], work["prefill_s"]),
            "kv_cache_usage_perc": levels[np.searchsorted(looked_s, times) - 1],
        }
        yield from (Series(f"vllm:{name}", "gauge", labels, values) for name, values in gauges.items())
        for name, event, amounts in (
            ("prompt_tokens", "first_s", work["prompt_tokens"]),
            ("generation_tokens", "last_s", work["output_tokens"]),
            ("prefix_cache_queries", "prefill_s", work["prompt_tokens"]),
            ("prefix_cache_hits", "prefill_s", work["cached_tokens"]),
            ("num_preemptions", "prefill_s", work["preempted"]),
        ):
            yield Series(f"vllm:{name}_total", "counter", labels, until(times, work[event], amounts))
        finished = until(times, work["last_s"])
        yield Series("vllm:request_success_total", "counter", f'{labels},finished_reason="stop"', finished)
        for name, start, end, event in (
            ("time_to_first_token", "queued_s", "first_s", "first_s"),
            ("request_queue_time", "queued_s", "prefill_s", "last_s"),
            ("request_prefill_time", "prefill_s", "first_s", "last_s"),
            ("request_decode_time", "first_s", "last_s", "last_s"),
            ("e2e_request_latency", "queued_s", "last_s", "last_s"),
        ):
            family, count = f"vllm:{name}_seconds", until(times, work[event])
            yield Series(f"{family}_bucket", "histogram", f'{labels},le="+Inf"', count)
            yield Series(f"{family}_count", "", labels, count)
            yield Series(f"{family}_sum", "", labels, until(times, work[event], work[end] - work[start]))

    def host(self) -> Iterator[Series]:
        starved = self.state["cpu_starvation"]
        busy = np.clip(self.noisy(0.15 + 0.02 * self.share("first_s", "last_s")) + 2 * starved, 0, 0.999)
        for cpu in range(_CPUS):
            for mode, share in (("user", 0.8 * busy), ("system", 0.2 * busy), ("idle", 1 - busy)):
                seconds = np.cumsum(share * self.step_s)
                yield Series("node_cpu_seconds_total", "counter", f'cpu="{cpu}",mode="{mode}"', seconds)
        yield Series(
            "node_pressure_cpu_waiting_seconds_total", "counter", "", self.counter(0.005 + 0.8 * starved)
        )
        # The local disk holds only logs: KV cache goes over the network.
        writes = np.round(self.counter(20))
        for name, values in (
            ("reads_completed", 0),
            ("read_bytes", 0),
            ("read_time_seconds", 0),
            ("writes_completed", writes),
            ("written_bytes", 16_384 * writes),
            ("write_time_seconds", 0.0002 * writes),
            ("io_time_seconds", 0.0002 * writes),
            ("io_time_weighted_seconds", 0.0002 * writes),
        ):
            yield Series(f"node_disk_{name}_total", "counter", 'device="nvme0n1"', values)
        yield from self._rnic()
        yield from self._pci()

    def _rnic(self) -> Iterator[Series]:
        state, labels = self.state, 'device="mlx5_0",port="1"'
        moved = 1e9 * (0.01 + self.share("prefill_s", "prefilled_s")) * ~state["link_down"]
        for name, per_s in (
            ("port_data_received_bytes", moved),
            ("port_data_transmitted_bytes", moved),
            ("port_packets_received", moved / 4096),
            ("port_packets_transmitted", moved / 4096),
            ("symbol_error", state["link_errors_per_s"]),
            ("port_errors_received", state["link_errors_per_s"]),
            ("local_ack_timeout_errors", state["link_errors_per_s"] / 2),
            ("rp_cnp_packets_handled", 2 + state["cnps_per_s"]),
            ("np_ecn_marked_roce_packets_received", 2 + state["cnps_per_s"]),
            ("resp_remote_access_errors", state["access_errors_per_s"]),
        ):
            yield Series(f"node_infiniband_{name}_total", "counter", labels, np.round(self.counter(per_s)))
        downs = np.cumsum(np.diff(state["link_down"].astype(int), prepend=0) > 0)
        yield Series("node_infiniband_link_downed_total", "counter", labels, downs)
        yield Series("node_infiniband_state_id", "gauge", labels, np.where(state["link_down"], 1, 4))
        yield Series("node_infiniband_rate_bytes_per_second", "gauge", labels, 25e9)
        for name, per_s in (("pause", 20_000), ("pause_duration", 1e6)):
            values = np.round(self.counter(per_s * state["pause_share"]))
            yield Series(f"node_ethtool_received_prio3_{name}", "untyped", 'device="ens1np0"', values)

    def _pci(self) -> Iterator[Series]:
        nic = ("9a", "97", 1) if self.misplaced else ("1a", "17", self.state["far_rnic"].astype(int))
        for (bus, parent, numa), kind, vendor in (
            (("19", "17", 0), "030200", "10de"),
            (nic, "020700", "15b3"),
        ):
            place = f'segment="0000",bus="{bus}",device="00",function="0"'
            above = f'parent_segment="0000",parent_bus="{parent}",parent_device="00",parent_function="0"'
            what = f'class_id="0x{kind}",vendor_id="0x{vendor}"'
            yield Series("node_pcidevice_info", "gauge", f"{place},{above},{what}", 1)
            yield Series("node_pcidevice_numa_node", "gauge", place, numa)
            width = self.state["pcie_width"] if vendor == "10de" else 16
            yield Series("node_pcidevice_current_link_width", "gauge", place, width)
            yield Series("node_pcidevice_max_link_width", "gauge", place, 16)


def write_telemetry(scenario: Scenario, engines: dict[str, Engine], folder: Path) -> None:
    """A folder for each node, with a file of appended scrapes for each exporter."""
    for name, engine in engines.items():
        node = _Node(scenario, name, engine)
        (folder / name).mkdir(parents=True, exist_ok=True)
        stamps = scenario.start_ns // 10**6 + np.round(node.times * 1000).astype(np.int64)
        for exporter, series in (("dcgm", node.dcgm()), ("vllm", node.vllm()), ("node", node.host())):
            write_scrapes(folder / name / f"{exporter}.prom", list(series), stamps, ~node.state["silent"])
    (folder / "sacct.txt").write_text("".join(f"{line}\n" for line in _jobs(scenario)))


def write_scrapes(
    path: Path, series: list[Series], stamps: NDArray[np.int64], scraped: NDArray[np.bool_]
) -> None:
    names = [one.name for one in series]
    series = sorted(series, key=lambda one: names.index(one.name))
    lines, declared = [], set()
    for index, (name, kind, labels, _) in enumerate(series):
        if kind and name not in declared:
            declared.add(name)
            lines.append(f"# TYPE {name.removesuffix('_bucket')} {kind}\n")
        lines.append(f"{name}{'{{' + labels + '}}' if labels else ''} {{{index + 1}:.15g}} {{0}}\n")
    template = "".join(lines)
    values = np.column_stack([np.broadcast_to(one.values, stamps.shape) for one in series]).round(6)
    with path.open("w") as file:
        for stamp, row in zip(stamps[scraped].tolist(), values[scraped].tolist(), strict=True):
            file.write(template.format(stamp, *row))


def _jobs(scenario: Scenario) -> Iterator[str]:
    def clock(time_s: float) -> str:
        return f"{scenario.start.astimezone(UTC) + timedelta(seconds=time_s):%Y-%m-%dT%H:%M:%S}"

    yield "JobID|JobName|User|Partition|State|Start|End|NodeList|AllocTRES"
    jobs = [("serve", -3600.0, scenario.duration_s + 60, node) for node in scenario.nodes]
    for fault in scenario.faults:
        if name := fault.conditions.job:
            jobs += [
                (name, fault.start_s, fault.end_s, node)
                for node in scenario.nodes
                if fault.node in (None, node)
            ]
    for number, (name, start_s, end_s, node) in enumerate(jobs, 1001):
        yield f"{number}|{name}|sim|gpu|COMPLETED|{clock(start_s)}|{clock(end_s)}|{node}|gres/gpu=1,node=1"
