"""Whether each tap can be read, and shows what a request is measured from."""

import ipaddress
import socket
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

from hoplens.doctor.findings import Finding
from hoplens.prose import counted, listed
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from hoplens_schemas.site.values import join_endpoint

if TYPE_CHECKING:
    from hoplens.doctor.sample import Sample

_found = partial(Finding, "taps")
_GRANT = "Run the collector as root, or give it CAP_NET_RAW as deploy/systemd/hoplens-packets.service does."
_NOTABLE_SHARE = 0.001


def check_taps(taps: Mapping[str, str], site: Site, seconds: float) -> Iterator[Finding]:
    if not taps:
        right = "may capture" if _may_capture() else "may not capture: it lacks CAP_NET_RAW"
        yield _found("skip", f"this process {right}", "Give --tap NAME=INTERFACE to try a tap.")
        return
    from hoplens.doctor.sample import is_file, take_sample

    for tap, location in taps.items():
        try:
            sample = take_sample(tap, location, site, seconds)
        except InputError as error:
            yield _found("fail", f"{tap}: {error}", _GRANT if "CAP_NET_RAW" in str(error) else "Check --tap.")
            continue
        if sample.captures["frames"].sum():
            yield from _judge(tap, sample, site)
        elif is_file(location):
            yield _found("fail", f"{tap}: {location} holds no frame", "Record it again while requests run.")
        else:
            yield _found(
                "fail",
                f"{tap}: no frame passed {location} in {seconds:g} s",
                "Check that its link is up, and that the switch mirrors to it.",
            )


def _may_capture() -> bool:
    try:
        # Protocol 0 receives nothing.
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0).close()
    except (OSError, AttributeError):
        return False
    return True


def _judge(tap: str, sample: "Sample", site: Site) -> Iterator[Finding]:
    totals = {name: int(sample.captures[name].sum()) for name in ("frames", "dropped", "undecoded")}
    frames = totals["frames"]
    is_storage = site.role_of(tap) == "storage"
    measured = len(sample.storage if is_storage else sample.exchanges)
    noun = "storage operation" if is_storage else "request"
    seen = f"{tap}: {counted(frames, 'frame')}, {counted(len(sample.connections), 'connection')}"
    if problem := _why_nothing(sample, site, is_storage, measured):
        yield _found("fail", f"{seen}, but {problem[0]}", problem[1])
        return
    yield _found("ok", f"{seen}, {counted(measured, noun)}")
    if totals["dropped"] > _NOTABLE_SHARE * frames:
        yield _found(
            "warn",
            f"{tap}: it lost about {counted(totals['dropped'], 'frame')} itself",
            "Mirror fewer ports to it, or give the collector a --filter or a larger --ring-mb.",
        )
    if totals["undecoded"] > _NOTABLE_SHARE * frames:
        yield _found(
            "warn",
            f"{tap}: {counted(totals['undecoded'], 'frame')} could not be decoded",
            "Check the snap length and the link type.",
        )


def _why_nothing(sample: "Sample", site: Site, is_storage: bool, measured: int) -> tuple[str, str] | None:
    tcp = sample.connections[sample.connections["transport"] == "tcp"]
    talking = tcp[tcp["payload_bytes"] > 0]
    # A request whose answer is still awaited has one direction too, but is acknowledged.
    if len(talking) and not (talking["client_rtt_ms"].notna() | talking["server_rtt_ms"].notna()).any():
        return "only one direction of each", "Mirror both directions of the port to this interface."
    if measured:
        return None
    if tcp.empty:
        return "none is TCP", "Check that the mirror session covers the ports that requests pass."
    busiest = tcp.groupby(["server_ip", "server_port"])["payload_bytes"].sum().sort_values(ascending=False)
    servers = [(str(address), int(port)) for address, port in busiest.index]
    named = site.storage_endpoints if is_storage else site.server_endpoints
    if named and not any(e.holds(ipaddress.ip_address(a), port) for a, port in servers for e in named):
        return (
            f"none goes to {listed([str(endpoint) for endpoint in named])}; the busiest servers are "
            f"{listed([join_endpoint(*server) for server in servers])}",
            "Correct the site file. `hoplens doctor --draft-site` drafts one from this tap.",
        )
    return "no request on them", "Send one meanwhile, or listen longer with --seconds."
