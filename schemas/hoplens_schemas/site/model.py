"""The tables of the site file, and the look-ups that they answer."""

import ipaddress
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from hoplens_schemas.errors import InputError
from hoplens_schemas.site.detect import Detect
from hoplens_schemas.site.telemetry import Telemetry
from hoplens_schemas.site.values import (
    Address,
    Endpoints,
    EndpointValue,
    Names,
    Networks,
    Rate,
    Section,
    join_endpoint,
)
from hoplens_schemas.site.worker import Worker
from hoplens_schemas.site.workloads import Objectives, Workloads

Role = Literal["edge", "cluster", "storage"]
ROLES: tuple[Role, ...] = get_args(Role)
NODE_TAP = "node."
"""A tap named node.NAME is a cluster tap on that node, and reports only the servers that run there."""


class Tap(Section):
    """A place where packets are captured."""

    role: Role | None = None
    """edge (clients' side of the switch), cluster (servers' side) or storage. Defaults to the name."""
    clock_offset_s: float = Field(default=0, ge=-1e9, le=1e9)
    """How far this tap's clock is known to run ahead. It is taken off every packet's time."""
    timestamps: Literal["capture", "arista", "cpacket", "metamako"] = "capture"
    """Where packet times come from: the capture, or a packet broker's header or trailer."""


class Port(Section):
    """A switch port, for the microburst model."""

    addresses: Networks = Field(min_length=1)
    """The destination addresses behind it."""
    rate: Rate
    """Its rate, such as "100Gbit"."""
    burst_threshold_bytes: int | None = Field(default=None, gt=0, lt=2**50)
    """The queue that makes a burst. Defaults to the larger of 32 KB and 100 µs at the port's rate."""


class Service(Section):
    """A named set of inference endpoints."""

    endpoints: Endpoints = Field(min_length=1)
    """Addresses or networks, each with an optional port."""
    objectives: Objectives = Objectives()
    """What the service promises."""


class Node(Section):
    """A machine that serves requests."""

    addresses: Networks = ()
    """All its addresses, those that it reads storage from included."""
    endpoints: Endpoints = ()
    """Endpoints that it serves on an address that it shares with other nodes."""
    gpus: Names = ()
    """UUIDs or indexes of the GPUs that serve requests. Defaults to all."""
    nics: Names = ()
    """Names of the RDMA devices that serve requests. Defaults to all."""


class Replica(Section):
    """One engine, of which a node may run several."""

    endpoints: Endpoints = Field(min_length=1)
    """Its address, with the port if it shares the address."""
    model: str | None = Field(default=None, min_length=1)
    """What it serves, for requests whose text does not show it."""
    version: str | None = Field(default=None, min_length=1)
    """Its revision."""
    gpus: Names = ()
    """UUIDs or indexes of its GPUs. Defaults to all of its node's."""


class Model(Section):
    """A model, by the name that its replicas give it."""

    objectives: Objectives = Objectives()
    """What is promised of its requests."""


class Tenant(Section):
    """Someone who pays for requests."""

    networks: Networks = ()
    """Its clients' addresses. They count where neither a header nor discovery names a tenant."""
    objectives: Objectives = Objectives()
    """What it is promised."""


class Storage(Section):
    """A named set of storage endpoints."""

    endpoints: Endpoints = Field(min_length=1)
    """Addresses or networks, each with an optional port."""
    kv_cache: bool = False
    """Whether it holds KV cache."""


class AddressMap(Section):
    """A gateway. One that is not listed is recognised from the traffic."""

    outside: EndpointValue
    """The endpoint that clients connect to."""
    inside: Endpoints = Field(min_length=1)
    """The endpoints that it forwards to."""
    mode: Literal["nat", "proxy"] = "nat"
    """nat rewrites addresses and keeps sequence numbers; proxy ends the connection."""
    trusted: bool = False
    """Whether to believe the client address in its PROXY protocol or X-Forwarded-For header."""
    sources: Networks = ()
    """The addresses that it connects from. If given, only they are trusted."""


class Clocks(Section):
    """How the taps' clocks relate."""

    max_skew_s: float = Field(default=10, gt=0, le=3600)
    """How long a request waits for its copy from another tap. It must exceed the clocks' difference."""
    synchronised: bool = False
    """Whether all taps share a clock (PTP, or one machine), so that one-way latency can be trusted."""


def _harmless_header(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise ValueError(f"expected a header's name, such as X-Tenant, got {name!r}")
    if re.search(
        r"authorization|cookie|key$|token|secret|passw|signature|jwt|session|credential", name.lower()
    ):
        raise ValueError(
            f"{name} may hold a credential, which is never stored; name a header with the tenant's name"
        )
    return name


class Capture(Section):
    """What the packet collector keeps, and its limits for each tap."""

    max_flows: int = Field(default=1_048_576, ge=1, le=2**26)
    """Connections tracked at once. Past it, one that has long been silent is reported and forgotten."""
    stall_s: float = Field(default=60, ge=3, le=86_400)
    """Silence in the middle of an answer after which it is reported as stalled."""
    answer_s: float = Field(default=600, ge=3, le=86_400)
    """Time without any output after which a request is reported as unanswered."""
    routes: Names = ()
    """Paths of your own APIs, such as "/summarize/*/draft". A segment of a path is stored only if it is in
    one of these, in a workload rule or in a public inference API. Any other is stored as `*`."""
    user_agents: Names = ()
    """Product names in User-Agent to store, beside those in workload rules and the well-known ones."""
    tenant_header: Annotated[str, AfterValidator(_harmless_header)] | None = None
    """The HTTP header that names the tenant, such as "X-Tenant". One that holds a credential is refused."""
    headers_mb: int = Field(default=256, ge=0, le=65_536)
    """Memory for the headers of recent packets, from which incidents' slices are cut. 0 keeps none."""
    slice_mb: int = Field(default=8, ge=1, le=256)
    """Headers kept for one incident. Past it, only some of its connections are kept."""
    slices_mb_per_day: int = Field(default=256, ge=1, le=65_536)
    """Compressed slices stored in a day. Past it, further slices are empty and say so."""


class Store(Section):
    """The database."""

    retention_days: int | None = Field(default=None, ge=1, le=36_500)
    """Days that rows are kept after ingestion. Unset, a database keeps its own: 30 for a new server or
    a worker's folder, and no limit for any other folder.
    """


class Site(Section):
    """Everything that the site file and the SITE flags say."""

    link_rate: Rate | None = None
    """The rate toward any address that no port lists."""
    servers: Endpoints = ()
    """Inference endpoints outside any named service, as `--server` gives them."""
    storage_servers: Endpoints = ()
    """Storage endpoints outside any named storage, as `--storage` gives them."""
    unlisted_gateways: bool = True
    """Whether any proxy or NAT may be missing from `address_maps`. If not, other servers' requests are spread
    over all workers, and are never taken for the legs of one request."""
    taps: dict[str, Tap] = {}
    ports: dict[str, Port] = {}
    services: dict[str, Service] = {}
    nodes: dict[str, Node] = {}
    replicas: dict[str, Replica] = {}
    models: dict[str, Model] = {}
    tenants: dict[str, Tenant] = {}
    storage: dict[str, Storage] = {}
    address_maps: dict[str, AddressMap] = {}
    clocks: Clocks = Clocks()
    capture: Capture = Capture()
    store: Store = Store()
    worker: Worker = Worker()
    telemetry: Telemetry = Telemetry()
    workloads: Workloads = Workloads()
    detect: Detect = Detect()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, tap in self.taps.items():
            if tap.role is None and name not in ROLES and not name.startswith(NODE_TAP):
                raise ValueError(f"taps.{name}.role: expected edge, cluster or storage, got nothing")
        if both := set(self.server_endpoints) & set(self.storage_endpoints):
            raise ValueError(f"{min(map(str, both))} is named both as a server and as storage")
        return self

    @property
    def server_endpoints(self) -> Endpoints:
        """Every endpoint that serves requests. Empty means every TCP server that is not storage."""
        named = (*self.servers, *(e for service in self.services.values() for e in service.endpoints))
        mapped = (e for gateway in self.address_maps.values() for e in (gateway.outside, *gateway.inside))
        replicas = (e for replica in self.replicas.values() for e in replica.endpoints)
        return (*named, *mapped, *replicas) if named else ()

    @property
    def storage_endpoints(self) -> Endpoints:
        return (*self.storage_servers, *(e for storage in self.storage.values() for e in storage.endpoints))

    def role_of(self, tap: str) -> Role:
        if tap in self.taps and (role := self.taps[tap].role):
            return role
        if tap in ROLES:
            return tap
        if tap.startswith(NODE_TAP):
            return "cluster"
        raise InputError(
            f"tap {tap!r} has no role: name it edge, cluster or storage, "
            f'or put role = "edge" under [taps.{tap}] in the site file'
        )

    def service_of(self, address: str, port: int) -> str | None:
        """The service that lists this endpoint most specifically, if any does."""
        return _most_specific({name: s.endpoints for name, s in self.services.items()}, address, port)

    def replica_of(self, address: str, port: int) -> str | None:
        return _most_specific({name: r.endpoints for name, r in self.replicas.items()}, address, port)

    def tenant_of(self, address: str) -> str | None:
        parsed = ipaddress.ip_address(address)
        owners = [(n.prefixlen, name) for name, t in self.tenants.items() for n in t.networks if parsed in n]
        return max(owners)[1] if owners else None

    def storage_of(self, address: str, port: int) -> str:
        name = _most_specific({name: s.endpoints for name, s in self.storage.items()}, address, port)
        return name or join_endpoint(address, port)

    def gateway_of(self, address: str, port: int) -> str | None:
        """The address map that has this endpoint on either side."""
        sides = {name: (gateway.outside, *gateway.inside) for name, gateway in self.address_maps.items()}
        return _most_specific(sides, address, port)

    def node_of(self, address: str, port: int = 0) -> str:
        parsed = ipaddress.ip_address(address)
        nodes = self._nodes_at.get(parsed, {}) | self._nodes_at.get(None, {})
        if name := _most_specific({name: node.endpoints for name, node in nodes.items()}, address, port):
            return name
        owners = [(n.prefixlen, name) for name, node in nodes.items() for n in node.addresses if parsed in n]
        return max(owners)[1] if owners else address

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        if update and "nodes" in update:
            vars(copy).pop("_nodes_at", None)
        return copy

    @cached_property
    def _nodes_at(self) -> dict[Address | None, dict[str, Node]]:
        """So that a look-up need not try every node. Under None are those that list whole networks."""
        found: dict[Address | None, dict[str, Node]] = {}
        for name, node in self.nodes.items():
            for network in (*node.addresses, *(endpoint.network for endpoint in node.endpoints)):
                single = network is not None and network.prefixlen == network.max_prefixlen
                found.setdefault(network.network_address if network and single else None, {})[name] = node
        return found


def _most_specific(candidates: dict[str, Endpoints], address: str, port: int) -> str | None:
    parsed = ipaddress.ip_address(address)
    holders = [(e.specificity, name) for name, es in candidates.items() for e in es if e.holds(parsed, port)]
    return max(holders)[1] if holders else None
