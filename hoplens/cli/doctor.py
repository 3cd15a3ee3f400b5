"""`hoplens doctor`."""

import json
import os
import shutil
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hoplens.cli import live_options, options
from hoplens.prose import spelt_out
from hoplens_schemas.errors import InputError

if TYPE_CHECKING:
    from hoplens.doctor import Finding
    from hoplens_schemas.site import Site

_BROKEN = 1
_MARGIN = 18


def doctor(
    capture: Annotated[
        str | None, typer.Argument(metavar="[CAPTURE]", help="Short for --tap edge=CAPTURE.")
    ] = None,
    taps: Annotated[
        list[str] | None,
        typer.Option(
            "--tap", metavar="NAME=FILE_OR_INTERFACE", help="A tap to try, as the collector has it."
        ),
    ] = None,
    config: options.Config = None,
    servers: options.Servers = None,
    storage: options.StorageServers = None,
    link_rate: options.LinkRate = None,
    kafka: live_options.Kafka = None,
    db: Annotated[
        str | None,
        typer.Option(
            "--db",
            envvar="HOPLENS_DB",
            metavar="DB",
            help=f"A directory or an http(s) URL. Default: {options.DEFAULT_DB}, if it exists.",
        ),
    ] = None,
    node: Annotated[
        str | None,
        typer.Option("--node", envvar="HOPLENS_NODE", metavar="NAME", help="As for `collect host`."),
    ] = None,
    root: Annotated[Path, typer.Option("--root", metavar="DIR", help="As for `collect host`.")] = Path("/"),
    seconds: Annotated[
        float, typer.Option("--seconds", metavar="SECONDS", help="How long to listen on each interface.")
    ] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    draft: Annotated[
        bool,
        typer.Option("--draft-site", help="Check nothing, and print a site file for what the taps show."),
    ] = False,
) -> None:
    """Follow the data from the taps to the newest row, and say where it stops. Exits 1 if it does."""
    from hoplens_collectors.packets.taps import parse_taps
    from hoplens_schemas.site import load_site

    if not 0 < seconds <= 600:
        raise InputError(f"--seconds: expected more than 0 and up to 600, got {seconds}")
    if not root.is_dir():
        raise InputError(f"--root {root}: no such directory")
    site = load_site(config, servers or (), storage or (), link_rate)
    locations = parse_taps([*([f"edge={capture}"] if capture else ()), *(taps or ())])
    for tap in locations:
        site.role_of(tap)
    if draft:
        print(_draft(locations, site, seconds), end="")
        return

    from hoplens.doctor import examine, verdict

    db = db or (options.DEFAULT_DB if os.path.isdir(options.DEFAULT_DB) else None)
    findings = []
    for finding in examine(site, locations, kafka, db, seconds=seconds, root=root, node=node):
        findings.append(finding)
        if not as_json:
            print(_lines(finding), flush=True)
    if as_json:
        print(json.dumps({"verdict": verdict(findings), "findings": list(map(asdict, findings))}, indent=2))
    else:
        print(f"\n{spelt_out(verdict(findings))}")
    if any(finding.status == "fail" for finding in findings):
        raise typer.Exit(_BROKEN)


def _draft(locations: dict[str, str], site: "Site", seconds: float) -> str:
    if not locations:
        raise InputError("--draft-site needs a capture, or --tap NAME=FILE_OR_INTERFACE")
    from hoplens.doctor.draft import draft_site
    from hoplens.doctor.sample import take_sample
    from hoplens_schemas.site import Site

    # With servers named, the engine would look at no others.
    bare = Site(taps=site.taps)
    return draft_site({tap: take_sample(tap, at, bare, seconds) for tap, at in locations.items()}, bare)


def _lines(finding: "Finding") -> str:
    status = finding.status.upper() if finding.status in ("fail", "warn") else finding.status
    return textwrap.fill(
        spelt_out(f"{finding.text}. {finding.advice}" if finding.advice else finding.text),
        max(shutil.get_terminal_size((120, 0)).columns, 60),
        initial_indent=f"{status:<6}{finding.step}".ljust(_MARGIN),
        subsequent_indent=" " * _MARGIN,
        break_long_words=False,
        break_on_hyphens=False,
    )


def register(app: typer.Typer) -> None:
    app.command()(doctor)
