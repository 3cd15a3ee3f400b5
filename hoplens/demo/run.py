"""Analyzing the recording and the simulated cluster, and printing what was found."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

from hoplens import demo
from hoplens.advice import Advice, Scope, advise, render
from hoplens.analysis.terminal import analyze_and_print, print_next_step
from hoplens.report.build import build_report
from hoplens.report.output import write_output
from hoplens.simulator import simulate
from hoplens_schemas.site import Site, load_site
from hoplens_sql.connect import is_url
from hoplens_sql.store import Store

_MIX = """
SELECT workload, actor, count() AS sessions, sum(requests) AS turns,
    formatReadableDecimalSize(sum(ingress_bytes)) AS ingress,
    formatReadableDecimalSize(sum(egress_bytes)) AS egress
FROM sessions WHERE startsWith(service, 'sim-') GROUP BY ALL ORDER BY actor DESC, workload
"""


def run_demo(db: str) -> None:
    print(demo.DESCRIPTION, flush=True)
    recorded = load_site(demo.STORY_SITE_FILE)
    analyze_and_print(recorded, demo.STORY_TAPS, (), db)
    print(f"\n\n{demo.SIMULATED_DESCRIPTION}", flush=True)
    report = Path("hoplens-demo.html") if is_url(db) else Path(db).expanduser() / "report.html"
    scenario = demo.scenario()
    with tempfile.TemporaryDirectory(prefix="hoplens-") as folder, Store(db) as store:
        files = simulate(folder, scenario)
        site, site_text = load_site(files.config), files.config.read_text()
        taps = {tap: str(path) for tap, path in files.taps.items()}
        analyze_and_print(site, taps, [str(files.telemetry)], db)
        print("\nWorkloads (simulated)")
        print(b"".join(store.formatted(_MIX, "PrettySpaceNoEscapes")).decode())
        site = site.model_copy(update={"models": recorded.models})
        pieces = advise(store, site)
        write_output(str(report), build_report(store, site, Scope(), advice=pieces))
    _print_advice(pieces, recorded)
    if not is_url(db):
        config = Path(db).expanduser() / "simulated-site.toml"
        config.write_text(site_text)
        command = shlex.join(["hoplens", "advise", "--db", db, "--config", str(config)])
        print(f"\nThe simulated advice with its evidence: {command}")
    print_next_step(db)
    print(f"Open the report: {report}")


def _print_advice(pieces: list[Advice], recorded: Site) -> None:
    real = {*recorded.services, *recorded.models, *(f"model {name}" for name in recorded.models)}
    for title, wanted in (("Advice (simulated)", False), ("Advice on the real recording", True)):
        own = [replace(piece, evidence=[]) for piece in pieces if (piece.subject in real) == wanted]
        print(f"\n{title}\n" + render(own, "\n"))
