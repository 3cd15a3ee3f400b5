"""Drafting a site file from what taps show. What is only a guess stays a comment."""

import ipaddress
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hoplens.doctor.sample import Sample
from hoplens.prose import counted, listed, spelt_out
from hoplens_schemas.site import Site
from hoplens_schemas.site.values import join_endpoint

_STORAGE_PROTOCOLS = {"nfs", "nvme-tcp", "redis"}
_INFERENCE_ROUTE = re.compile(
    r"completions|embed|generate|infer|predict|rerank|/v1/(responses|messages|images|audio)|/api/chat", re.I
)
_BLOCK_BYTES = 32_768
_MAX_SERVERS = 4096
_MAX_LEFT_OUT = 10


@dataclass
class Server:
    """A TCP endpoint, as all taps saw it."""

    address: str
    port: int
    roles: set[str] = field(default_factory=set)
    protocols: set[str] = field(default_factory=set)
    routes: set[str] = field(default_factory=set)
    clients: set[str] = field(default_factory=set)
    sequences: set[int] = field(default_factory=set)
    payload_bytes: int = 0
    requests: int = 0
    streams: int = 0
    forwarded: bool = False

    @property
    def endpoint(self) -> str:
        return join_endpoint(self.address, self.port)

    @property
    def infers(self) -> bool:
        """Its routes say so. Where they cannot be read, it streams."""
        if self.routes:
            return any(map(_INFERENCE_ROUTE.search, self.routes)) or 2 * self.streams > self.requests
        return self.streams >= max(1, self.requests / 10) and "tcp" not in self.protocols

    def __str__(self) -> str:
        asked = f"{counted(self.requests, 'request')}, {self.streams:,} streamed" if self.requests else ""
        facts = [
            "/".join(sorted(self.protocols)),
            asked,
            f"{self.payload_bytes:,} bytes",
            listed(sorted(self.routes)),
        ]
        return f"{self.endpoint}: {'; '.join(filter(None, facts))}"


def draft_site(samples: Mapping[str, Sample], site: Site) -> str:
    """The text of a site file. `site` gives the taps' roles."""
    servers = _servers(samples, site)
    hosts = {server.address for server in servers if server.infers and "storage" not in server.roles}
    stores = [server for server in servers if _stores(server, hosts)]
    serving = [server for server in servers if server.infers and server not in stores]
    gateways = _gateways(serving) if {"edge", "cluster"} <= {site.role_of(tap) for tap in samples} else []
    outside = [gateway for gateway, _, _ in gateways]
    behind = [server for server in serving if server not in outside]
    blocks = [
        _comments(
            "Drafted by `hoplens doctor` from a sample of traffic. Check each entry, and name it as you like."
        ),
        _comments(
            "Packets do not show a port's rate. Without it no microburst is found.", 'link_rate = "100Gbit"'
        ),
        *([f"[taps.{_text(tap)}]", f'role = "{site.role_of(tap)}"'] for tap in samples),
        *_services(behind),
        *_nodes(behind),
        *map(_storage, range(1, len(stores) + 1), stores),
        *(_address_map(number, *gateway) for number, gateway in enumerate(gateways, 1)),
        _left_out(
            [server for server in servers if server not in serving and server not in stores], bool(serving)
        ),
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _servers(samples: Mapping[str, Sample], site: Site) -> list[Server]:
    """The busiest, in the order of their addresses."""
    found: dict[tuple[str, int], Server] = {}
    key = ["server_ip", "server_port"]
    for tap, sample in samples.items():
        tcp = sample.connections[
            (sample.connections["transport"] == "tcp") & (sample.connections["payload_bytes"] > 0)
        ]
        busiest = tcp.groupby(key)["payload_bytes"].sum().nlargest(_MAX_SERVERS).to_dict()
        for place, rows in tcp.groupby(key):
            if place in busiest:
                address, port = str(rows["server_ip"].iloc[0]), int(rows["server_port"].iloc[0])
                server = found.setdefault((address, port), Server(address, port))
                server.roles.add(site.role_of(tap))
                server.protocols.update(rows["protocol"].dropna())
                server.clients.update(rows["client_ip"])
                server.payload_bytes = max(server.payload_bytes, int(rows["payload_bytes"].sum()))
        for _, rows in sample.exchanges[sample.exchanges["kind"] != "probe"].groupby(key):
            if asked := found.get((rows["server_ip"].iloc[0], rows["server_port"].iloc[0])):
                asked.protocols.update(rows["protocol"])
                asked.routes.update(rows["route"].dropna())
                asked.sequences.update(rows["seq"])
                asked.requests = max(asked.requests, len(rows))
                asked.streams = max(asked.streams, int((rows["kind"] == "stream").sum()))
                asked.forwarded |= bool(rows["forwarded_for"].notna().any())
    return sorted(found.values(), key=lambda s: (ipaddress.ip_address(s.address).packed, s.port))


def _stores(server: Server, hosts: set[str]) -> bool:
    """It speaks a storage protocol, is behind the storage tap, or hands blocks to the inference servers."""
    if server.protocols & _STORAGE_PROTOCOLS or "storage" in server.roles:
        return True
    blocks = server.requests > 0 and server.payload_bytes >= _BLOCK_BYTES * server.requests
    return blocks and not server.infers and server.clients <= hosts and server.address not in hosts


def _gateways(serving: list[Server]) -> list[tuple[Server, list[Server], str]]:
    """Endpoints that only the edge tap saw, each with those that only the cluster tap saw, and its mode."""
    inner = [server for server in serving if server.roles == {"cluster"}]
    found = []
    for outer in (server for server in serving if server.roles == {"edge"}):
        if translated := [server for server in inner if server.sequences & outer.sequences]:
            found.append((outer, translated, "nat"))
        elif inner:
            found.append((outer, inner, "proxy"))
    return found


def _services(servers: list[Server]) -> Iterator[list[str]]:
    by_port = defaultdict(list)
    for server in servers:
        by_port[server.port].append(server)
    for port, members in sorted(by_port.items()):
        yield [
            *_comments(*map(str, members)),
            f"[services.port-{port}]",
            f"endpoints = {_endpoints(members)}",
        ]


def _nodes(servers: list[Server]) -> Iterator[list[str]]:
    hint = _comments("Name each node after its host, so that `collect host` there is joined to its requests.")
    for number, address in enumerate(dict.fromkeys(server.address for server in servers), 1):
        yield [*(hint if number == 1 else ()), f"[nodes.node-{number}]", f"addresses = [{_text(address)}]"]


def _storage(number: int, server: Server) -> list[str]:
    table = [f"[storage.store-{number}]", f"endpoints = {_endpoints([server])}"]
    return [*_comments(str(server)), *table, *_comments("kv_cache = true")]


def _address_map(number: int, outer: Server, inner: list[Server], mode: str) -> list[str]:
    reason = "they share sequence numbers" if mode == "nat" else "each is seen at one tap only"
    return [
        *_comments(str(outer), f"Taken for a gateway to the inside endpoints, since {reason}."),
        f"[address_maps.gateway-{number}]",
        f"outside = {_text(outer.endpoint)}",
        f"inside = {_endpoints(inner)}",
        f'mode = "{mode}"',
        *(
            _comments("It names its clients. To believe it:", "trusted = true")
            if any(s.forwarded for s in inner)
            else ()
        ),
    ]


def _left_out(servers: list[Server], any_named: bool) -> list[str]:
    busiest = sorted(servers, key=lambda server: -server.payload_bytes)[:_MAX_LEFT_OUT]
    lines = [] if any_named else ["No endpoint looked like inference, so every TCP server will count as one."]
    if servers:
        lines += [f"Left out: {counted(len(servers), 'other TCP server')}. The busiest:", *map(str, busiest)]
    return _comments(*lines)


def _comments(*lines: str) -> list[str]:
    return [f"# {spelt_out(line)}" for line in lines]


def _endpoints(servers: list[Server]) -> str:
    return json.dumps([server.endpoint for server in servers])


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
