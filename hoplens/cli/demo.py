"""`hoplens demo`."""

import shlex
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from hoplens.cli.advise import render

_MIX = """
SELECT workload, actor, count() AS sessions, sum(requests) AS turns,
    formatReadableDecimalSize(sum(ingress_bytes)) AS ingress, formatReadableDecimalSize(sum(egress_bytes)) AS
    egress FROM sessions WHERE startsWith(service, 'sim-') GROUP BY ALL ORDER BY actor DESC, workload
"""


def demo(
    db: Annotated[str, typer.Option(metavar="DIR", help="Where to keep the results.")] = "hoplens-demo",
) -> None:
    """Analyze a real recording that ships with hoplens, and a simulated cluster."""
    from hoplens import demo as shipped
    from hoplens.analysis.terminal import analyze_and_print, print_next_step
    from hoplens_schemas.site import load_site

    print(shipped.DESCRIPTION, flush=True)
    analyze_and_print(load_site(shipped.SITE_FILE), shipped.TAPS, (), db)
    print(f"\n\n{shipped.SIMULATED_DESCRIPTION}", flush=True)
    report = _simulated(db)
    print_next_step(db)
    print(f"Open the report: {report}")


def _simulated(db: str) -> Path:
    """Add the simulated cluster, then write the report on both and return its path."""
    from hoplens import demo as shipped
    from hoplens.advice import Scope, advise
    from hoplens.analysis.terminal import analyze_and_print
    from hoplens.demo.outage import replay_outage
    from hoplens.report.build import build_report
    from hoplens.report.output import write_output
    from hoplens.simulator import simulate
    from hoplens_schemas.site import load_site
    from hoplens_sql.connect import is_url
    from hoplens_sql.store import Store

    scenario = shipped.scenario()
    with tempfile.TemporaryDirectory(prefix="hoplens-") as folder, Store(db) as store:
        files = simulate(folder, scenario)
        site, site_text = load_site(files.config), files.config.read_text()
        analyze_and_print(
            site, {tap: str(path) for tap, path in files.taps.items()}, [str(files.telemetry)], db
        )
        replay_outage(store, site, scenario.start_ns)
        print("\nWorkloads (simulated)")
        print(b"".join(store.formatted(_MIX, "PrettySpaceNoEscapes")).decode())
        pieces = advise(
            store, site, Scope(scenario.start, scenario.start + timedelta(seconds=scenario.duration_s))
        )
        report = Path("hoplens-demo.html") if is_url(db) else Path(db).expanduser() / "report.html"
        write_output(str(report), build_report(store, site, Scope()))
    print("Advice (simulated)\n" + render([replace(piece, evidence=[]) for piece in pieces], "\n"))
    if not is_url(db):
        config = Path(db).expanduser() / "simulated-site.toml"
        config.write_text(site_text)
        print(
            f"\nWith its evidence: {shlex.join(['hoplens', 'advise', '--db', db, '--config', str(config)])}"
        )
    return report


def register(app: typer.Typer) -> None:
    app.command()(demo)
