"""Which packets an incident or a request concerns."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

from hoplens_schemas.clock import SECOND
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import NODE_TAP
from hoplens_schemas.site.values import Endpoint

LEAD_S = 10
"""A slice begins so long before its incident, to show the traffic while it was well."""
MAX_SPAN_S = 120
MAX_ENDPOINTS = 64


@dataclass(frozen=True)
class Wanted:
    id: int
    start_ns: int
    end_ns: int
    endpoints: tuple[str, ...] = ()
    """The connections to or from these are wanted."""
    packet_times: tuple[int, ...] = ()
    """So are those that have a packet at exactly one of these times."""
    else_all: bool = False
    """Whether a tap that shows none of them keeps all its connections, as one in front of a gateway must."""

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Raises ValueError, KeyError or TypeError for what `to_json` did not write."""
        values = json.loads(text)
        numbers = [int(values[name]) for name in ("id", "start_ns", "end_ns")]
        times = tuple(map(int, values["packet_times"][:MAX_ENDPOINTS]))
        if not (0 <= numbers[0] < 2**64 and all(0 <= time < 2**63 for time in (*numbers[1:], *times))):
            raise ValueError("a number is out of range")
        endpoints = tuple(str(Endpoint.parse(text)) for text in values["endpoints"][:MAX_ENDPOINTS])
        return cls(numbers[0], numbers[1], numbers[2], endpoints, times)


def wanted_for(incident: Mapping[str, Any], site: Site, tap: str) -> Wanted | None:
    """`start` and `opened` are in nanoseconds. None for the tap of a node that is not concerned."""
    nodes = incident["nodes"]
    endpoints = tuple(dict.fromkeys(map(str, _endpoints(incident, site))))
    elsewhere = tap.startswith(NODE_TAP) and bool(nodes) and tap.removeprefix(NODE_TAP) not in nodes
    if elsewhere and not endpoints:
        return None
    start = incident["start"]
    end = min(max(incident["opened"], start + LEAD_S * SECOND), start + MAX_SPAN_S * SECOND)
    endpoints = endpoints if len(endpoints) <= MAX_ENDPOINTS else ()
    return Wanted(
        int(incident["id"]), max(start - LEAD_S * SECOND, 0), end, endpoints, else_all=not elsewhere
    )


def _endpoints(incident: Mapping[str, Any], site: Site) -> Iterator[Endpoint]:
    """Names that only discovery knows give none."""
    if incident["hop"] == "client_network":
        names = incident["clients"]
    else:
        # A node's reads from storage do not come from its replicas' ports.
        names = (incident["hop"] != "storage" and incident.get("replicas")) or incident["nodes"]
    found = list(_named(names, site))
    yield from found or _named(incident["nodes"], site)


def _named(names: list[str], site: Site) -> Iterator[Endpoint]:
    for name in names:
        if node := site.nodes.get(name):
            yield from (*node.endpoints, *(Endpoint(network, None) for network in node.addresses))
        with suppress(ValueError):
            yield Endpoint.parse(name)
