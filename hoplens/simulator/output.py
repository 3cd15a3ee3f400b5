"""Running a scenario into a folder."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hoplens.simulator import scenario as layout
from hoplens.simulator.calls import TAPS
from hoplens.simulator.cluster import Cluster
from hoplens.simulator.fabric import fabric_frames, switch_settings, write_switch
from hoplens.simulator.faults import FAULT_KINDS
from hoplens.simulator.pcap import write_captures
from hoplens.simulator.scenario import Scenario
from hoplens.simulator.telemetry import write_telemetry
from hoplens_schemas.errors import InputError

TRUTH_FORMAT = 1


@dataclass(frozen=True)
class Simulation:
    """Where a simulation's files are. `taps`, `telemetry` and `config` are what `hoplens.analyze` takes."""

    folder: Path

    @property
    def taps(self) -> dict[str, Path]:
        return {tap: self.folder / f"{tap}.pcap" for tap in TAPS}

    @property
    def telemetry(self) -> Path:
        return self.folder / "telemetry"

    @property
    def config(self) -> Path:
        return self.folder / "site.toml"

    def truth(self) -> dict[str, Any]:
        """The faults, each client's workload, and each request as its client saw it."""
        truth: dict[str, Any] = json.loads((self.folder / "truth.json").read_text())
        return truth


def simulate(folder: Path | str, scenario: Scenario | None = None) -> Simulation:
    """Write a simulated cluster's captures, telemetry, site file and truth into a new or empty folder."""
    scenario, result = scenario or Scenario(), Simulation(Path(folder))
    try:
        result.folder.mkdir(parents=True, exist_ok=True)
        if any(result.folder.iterdir()):
            raise InputError(f"{folder}: not empty; give a new folder, so that nothing is overwritten")
        cluster = Cluster(scenario)
        cluster.run()
        frames = {"cluster": fabric_frames(scenario)} if scenario.fabric else {}
        write_captures(
            cluster.calls, result.taps, scenario.start_ns, scenario.duration_s, scenario.snaplen, frames
        )
        write_telemetry(scenario, cluster.engines, result.telemetry)
        if scenario.fabric:
            write_switch(scenario, cluster.calls, result.telemetry / next(iter(scenario.nodes)))
        result.config.write_text(_site_file(scenario))
        (result.folder / "truth.json").write_text(json.dumps(_truth(cluster)))
    except OSError as error:
        raise InputError(
            f"{error.filename or folder}: cannot write the simulation: {error.strerror}"
        ) from error
    return result


def _site_file(scenario: Scenario) -> str:
    *replicas, media = scenario.nodes.values()
    services = {
        "sim-llm": (replicas, (layout.TLS_PORT, layout.PLAIN_PORT)),
        "sim-images": ([media], (layout.MEDIA_TLS_PORT, layout.MEDIA_PLAIN_PORT)),
    }
    lines = [
        f"# A simulated cluster, from seed {scenario.seed}.",
        f'link_rate = "{layout.PORT_GBIT}Gbit"',
        'telemetry.timezone = "UTC"',
        "clocks = { synchronised = true, max_skew_s = 2 }",
        f"taps = {{ {', '.join(f'{tap} = {{}}' for tap in TAPS)} }}",
        *(f'nodes.{name}.addresses = "{address}"' for name, address in scenario.nodes.items()),
        'storage.sim-kv = {{ endpoints = "{}:{}", kv_cache = true }}'.format(*layout.STORE),
    ]
    for number, (name, (addresses, ports)) in enumerate(services.items(), 1):
        outside = layout.GATEWAY_OUTSIDE.format(number)
        endpoints = [
            f"{address}:{port}" for address in addresses + [outside] * scenario.gateway for port in ports
        ]
        lines.append(f"services.{name}.endpoints = {json.dumps(endpoints)}")
        for port in ports * scenario.gateway:
            inside = json.dumps([f"{address}:{port}" for address in addresses])
            lines.append(
                f'address_maps.sim-gateway-{port} = {{ outside = "{outside}:{port}", inside = '
                f'{inside}, mode = "proxy" }}'
            )
    lines.append("services.sim-llm.objectives = { ttft_ms = 800, chunk_gap_ms = 250, error_ratio = 0.01 }")
    if scenario.fabric:
        lines.append(switch_settings(scenario))
    return "\n".join(lines) + "\n"


def _truth(cluster: Cluster) -> dict[str, Any]:
    scenario = cluster.scenario

    def clock(time_s: float) -> int:
        return scenario.start_ns + round(time_s * 1e9)

    seen = [o for o in cluster.outcomes if o.begin_s >= 0 and o.done_s < scenario.duration_s]
    counts = Counter(outcome.client.number for outcome in seen)
    return {
        "format": TRUTH_FORMAT,
        "simulated": True,
        "seed": scenario.seed,
        "faults": [
            asdict(f)
            | {"hop": FAULT_KINDS[f.kind].hop, "start_ns": clock(f.start_s), "end_ns": clock(f.end_s)}
            for f in scenario.faults
        ],
        "clients": [
            {
                "address": client.address,
                "workload": client.workload,
                "shared": client.address == layout.OFFICE,
                "whole": counts[client.number] == sum(map(len, client.threads)),
            }
            for client in cluster.clients
            if client.number in counts
        ],
        "requests": [
            {
                "client_ip": outcome.client.address,
                "client_port": outcome.port,
                "node": outcome.client.node,
                "workload": outcome.client.workload,
                "streamed": outcome.client.streamed,
                "returning": outcome.returning,
                "start_ns": clock(outcome.sent_s),
                "wait_ms": None if outcome.wait_s is None else round(1000 * outcome.wait_s, 3),
                "storage_ms": round(1000 * outcome.storage_s, 3),
            }
            for outcome in seen
        ],
    }
