"""`hoplens collect packets`."""

import glob
import json
import logging
import os
import secrets
import socket
from collections.abc import Mapping
from typing import Annotated

import typer

from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError

log = logging.getLogger(__name__)


def packets(
    taps: Annotated[
        list[str] | None,
        typer.Option(
            "--tap",
            metavar="NAME=FILE_OR_INTERFACE",
            help="An interface or `any`; a capture, or a folder or pattern of them; or - for standard input. "
            "NAME is edge, cluster, storage, node.NODE or in the site file.",
        ),
    ] = None,
    config: options.Config = None,
    servers: options.Servers = None,
    storage: options.StorageServers = None,
    link_rate: options.LinkRate = None,
    kafka: live_options.Kafka = None,
    out: live_options.Out = None,
    expression: Annotated[
        str | None,
        typer.Option(
            "--filter", metavar="BPF", help="Capture only this from interfaces, in tcpdump's syntax."
        ),
    ] = None,
    share_text: Annotated[
        str | None,
        typer.Option(
            "--share",
            metavar="K/N",
            help="Take the Kth of N parts of the interfaces' traffic, divided by address pair. "
            "Run one collector for each part.",
        ),
    ] = None,
    ring_mb: Annotated[
        int, typer.Option("--ring-mb", min=2, max=2047, help="Kernel memory for each interface's frames.")
    ] = 64,
    again: Annotated[
        bool, typer.Option("--again", help="Have workers take these files even if they have had them before.")
    ] = False,
    listen: live_options.Listen = None,
) -> None:
    """Measure requests, connections and bursts at taps, and publish the rows. No payload leaves."""
    # Arrow's own allocator keeps 25 MB more, and has the kernel clear huge pages again and again.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from hoplens_collectors.packets.live_share import parse_share
    from hoplens_collectors.packets.taps import parse_taps
    from hoplens_schemas.site import load_site

    site = load_site(config, servers or (), storage or (), link_rate)
    locations = parse_taps(taps or ())
    if not locations:
        raise InputError("give --tap NAME=FILE or --tap NAME=INTERFACE, such as --tap edge=eth1")
    if not (kafka or out):
        raise InputError("give --kafka ADDR or --out FILE")
    for tap in locations:
        site.role_of(tap)
    live = _are_interfaces(locations)
    if expression and not live:
        raise InputError("--filter applies to interfaces only; filter a file with tcpdump -r FILE -w NEW")
    share = None if share_text is None else parse_share(share_text)
    if share and not live:
        raise InputError("--share applies to interfaces only")
    if share and "any" in locations.values():
        raise InputError("--share cannot divide `any`, where a packet shows under several addresses")
    if share and share.total > 1 and (site.link_rate or site.ports):
        log.warning("each share sees only part of the traffic toward a port, so microbursts may be missed")
    source = f"packets/{'+'.join(locations)[:400]}" + (f"/{share.number}of{share.total}" if share else "")

    from hoplens_collectors.packets.files.capture import Capture
    from hoplens_collectors.packets.live_files import counted, recording_name, with_span
    from hoplens_collectors.publish import open_publisher
    from hoplens_collectors.service import run_service

    labels = {"taps": json.dumps(sorted(locations)), "expects": json.dumps(sorted(site.taps))}
    with run_service("packets", listen) as service:
        recording = None
        if live:
            from hoplens_collectors.packets.live import capture

            reports = capture(
                locations, site, service.stop, ring_mb, expression, share, None if out else kafka
            )
        else:
            from hoplens.analysis.clocks import read_in_step
            from hoplens_collectors.merge import as_they_come, merge

            captures = {tap: Capture(location, live=True) for tap, location in locations.items()}
            stops = {tap: service.stop for tap, capture in captures.items() if capture.is_pipe}
            readers = read_in_step(site, captures, lambda tap, blocks: counted(tap, blocks, stops.get(tap)))
            sources = [reader.reports for reader in readers]
            reports = as_they_come(sources) if len(stops) > 1 else merge(sources, live=bool(stops))
            if not stops:
                recording = secrets.token_hex(8) if again else recording_name(captures, site)
                reports, span = with_span(reports)
                labels |= span
        service.checks = [lambda: "starting"]
        with open_publisher(
            source,
            kafka=kafka,
            out=out,
            settings=site.worker,
            stop=service.stop,
            recording=recording,
            labels=labels,
        ) as publisher:
            for report in reports:
                if report.watermark_ns < publisher.watermark_ns:
                    publisher.start_over()
                publisher.publish(report)
                service.checks = [publisher.problem]
                if recording and service.stop.is_set():
                    log.info("stopped before the end of the files; the same command goes on from here")
                    break


def _are_interfaces(locations: Mapping[str, str]) -> bool:
    interfaces = {"any", *(name for _, name in socket.if_nameindex())}
    files = [
        place for place in locations.values() if place == "-" or os.path.exists(place) or glob.glob(place)
    ]
    for place in locations.values():
        if place not in files and place not in interfaces:
            raise InputError(f"{place}: no such file or interface")
    if 0 < len(files) < len(locations):
        raise InputError(
            f"--tap: {files[0]} is a file and another tap is an interface; give each kind its own run"
        )
    return not files


def register(app: typer.Typer) -> None:
    app.command()(packets)
