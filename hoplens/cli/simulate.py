"""`hoplens simulate`."""

import shlex
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from hoplens.arguments import parse_time
from hoplens_schemas.errors import InputError


def simulate(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder for the files.")],
    seed: Annotated[int, typer.Option(help="The same seed and options give the same files.")] = 0,
    minutes: Annotated[float, typer.Option(min=0.1, max=10_080, help="How long the captures last.")] = 10,
    sessions_per_minute: Annotated[float, typer.Option(help="The load.")] = 12,
    start: Annotated[
        str, typer.Option(metavar="TIME", help="ISO 8601, UTC unless it names a zone; or now.")
    ] = "2026-01-05T09:00:00",
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND:START_S:DURATION_S[:STRENGTH[:NODE]]",
            help="Such as slow_storage:300:120:1:sim-gpu-2.",
        ),
    ] = None,
    kv_retention: Annotated[
        list[str] | None,
        typer.Option(metavar="WORKLOAD=SECONDS", help="How long the GPUs keep KV cache. Default: 30."),
    ] = None,
    gateway: Annotated[bool, typer.Option(help="Put a proxy between the edge and cluster taps.")] = False,
) -> None:
    """Write the captures and telemetry of a simulated cluster."""
    from hoplens import simulator

    scenario = simulator.Scenario(
        seed=seed,
        duration_s=60 * minutes,
        sessions_per_minute=sessions_per_minute,
        start=datetime.now(UTC) if start == "now" else parse_time("--start", start),
        faults=tuple(map(simulator.Fault.parse, fault or ())),
        kv_retention_s=dict(map(_retention, kv_retention or ())),
        gateway=gateway,
    )
    if late := [one for one in scenario.faults if one.start_s >= scenario.duration_s]:
        raise InputError(
            f"--fault {late[0].kind}: it starts at {late[0].start_s:g} s, after --minutes {minutes:g}"
        )
    result = simulator.simulate(folder, scenario)
    taps = (word for tap, path in result.taps.items() for word in ("--tap", f"{tap}={path}"))
    command = ["hoplens", "analyze", *taps, "--telemetry", result.telemetry, "--config", result.config]
    print(f"Wrote a simulated cluster. To read it:\n{shlex.join(map(str, command))}")


def _retention(text: str) -> tuple[str, float]:
    workload, _, seconds = text.partition("=")
    try:
        return workload, float(seconds)
    except ValueError:
        raise InputError(f"--kv-retention: expected WORKLOAD=SECONDS, such as U2=300, got {text!r}") from None


def register(app: typer.Typer) -> None:
    app.command()(simulate)
