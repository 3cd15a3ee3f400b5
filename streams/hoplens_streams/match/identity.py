"""Names the two ends of a request, from the site file and from discovery. The site file wins."""

import ipaddress
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_schemas.site import Site
from hoplens_schemas.site.values import Address, join_endpoint
from hoplens_streams.columns import equals, integers
from hoplens_streams.directory import CACHED_ENDPOINTS, Directory
from hoplens_streams.discovery import Discovery
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.match.memory import is_known
from hoplens_streams.runs import distinct

BY_ENDPOINT, BY_DISCOVERY, BY_SITE = range(3)
"""Where the name of a service comes from. Of a request's two legs, the greater wins."""

_STANDINGS = {
    "engine": "replica",
    "gateway": "gateway",
    "service": "virtual",
    "other": "other",
    "node": "other",
}
_ROLES, _STANDING_OF_ROLE = pa.array(list(_STANDINGS)), pa.array(list(_STANDINGS.values()))


class _Server(NamedTuple):
    """What the site file says of an endpoint."""

    endpoint: str
    standing: str | None
    address_map: str | None
    front: str | None
    node: str | None
    service: str | None
    default_service: str
    replica: str | None
    model: str | None
    version: str | None


class Identity:
    def __init__(self, site: Site, counters: Counter[str]) -> None:
        self.discovery = Discovery(counters)
        self._site = site
        self._directory = Directory(site)
        self._server = lru_cache(CACHED_ENDPOINTS)(self._look_up)
        self._tenant = lru_cache(CACHED_ENDPOINTS)(lambda address: site.tenant_of(str(_parsed(address))))
        self._has_tenants = any(tenant.networks for tenant in site.tenants.values())

    def server_nodes(self, table: pa.Table) -> pa.Array:
        return self._nodes(table, "server", self._directory.server_nodes(table))

    def client_nodes(self, table: pa.Table) -> pa.Array:
        return self._nodes(table, "client", self._directory.client_nodes(table))

    def is_declared_proxy(self, table: pa.Table) -> Any:
        if not self._site.address_maps:
            return np.zeros(len(table), bool)
        return equals(self._servers(table), "standing", "gateway")

    def servers(self, table: pa.Table) -> dict[str, Any]:
        """The columns of `legs` that describe the server."""
        site = self._servers(table)
        rank = np.where(is_known(site["service"]), BY_SITE, BY_ENDPOINT)
        names = {name: site[name] for name in ("standing", "front", "node", "service", "replica", "version")}
        names["usual_model"], unready = site["model"], np.zeros(len(table), bool)
        if self.discovery:
            pods = self._discovered(table, "server")
            standing = _STANDING_OF_ROLE.take(pc.index_in(pods["role"], _ROLES))
            # To be named as a server says only that it is no database.
            just_named = equals(site, "standing", "server") & ~equals(pods, "role", "other", "node")
            names["standing"] = pc.coalesce(_unless(just_named, site["standing"]), standing, site["standing"])
            found = {
                "front": _unless(~equals(pods, "role", "gateway"), pods["name"]),
                "replica": _unless(~equals(pods, "role", "engine", "other"), pods["name"]),
                "usual_model": pods["model"],
            } | {name: pods[name] for name in ("node", "service", "version")}
            names |= {name: pc.coalesce(names[name], values) for name, values in found.items()}
            unready = equals(pods, "state", "not_ready", "terminating", "gone")
            rank = np.maximum(rank, is_known(pods["service"]) * BY_DISCOVERY)
        no_replica = equals(pa.table({"is": names["standing"]}), "is", "gateway", "virtual")
        return names | {
            "address_map": site["address_map"],
            "unready": unready,
            "node": pc.coalesce(names["node"], table["server_ip"]),
            "service": pc.coalesce(names["service"], site["default_service"]),
            "service_rank": rank,
            "replica": _unless(no_replica, pc.coalesce(names["replica"], site["endpoint"])),
            "version": _unless(no_replica, names["version"]),
        }

    def clients(self, table: pa.Table, servers: dict[str, Any]) -> dict[str, Any]:
        """The columns of `legs` that describe the client."""
        via, vouched = pa.nulls(len(table), pa.string()), np.zeros(len(table), bool)
        inside = pa.table({name: servers[name] for name in ("address_map", "standing")})
        for name, gateway in self._site.address_maps.items():
            # NAT passes on whatever the client wrote, so only a proxy's word counts.
            if gateway.mode == "proxy":
                own = equals(inside, "address_map", name) & equals(inside, "standing", "replica")
                if gateway.sources and own.any():
                    senders = pc.unique(table["client_ip"]).to_pylist()
                    known = [s for s in senders if any(_parsed(s) in n for n in gateway.sources)]
                    own &= equals(table, "client_ip", *known)
                via, vouched = pc.if_else(own, name, via), vouched | (own & gateway.trusted)
        forwarded = _unless(~vouched, table["forwarded_for"])
        client = pc.coalesce(forwarded, table["client_ip"])
        tenant = pa.nulls(len(table), pa.string())
        if self._has_tenants:
            coded = client.combine_chunks().dictionary_encode()
            tenant = pa.array(map(self._tenant, coded.dictionary.to_pylist()), pa.string()).take(
                coded.indices
            )
        if self.discovery:
            pods = self.discovery.at(client, np.zeros(len(table), np.int64), _as_of(table))
            from_gateway = equals(pods, "role", "gateway")
            via = pc.coalesce(via, _unless(~from_gateway, pods["name"]))
            tenant = pc.coalesce(_unless(from_gateway, pods["namespace"]), tenant)
        return {"via": via, "real_client": forwarded, "client_tenant": tenant}

    def _nodes(self, table: pa.Table, side: str, by_site: pa.Array) -> pa.Array:
        if not self.discovery:
            return by_site
        named = pc.if_else(pc.equal(by_site, table[f"{side}_ip"]), None, by_site)
        return pc.coalesce(named, self._discovered(table, side)["node"], by_site)

    def _discovered(self, table: pa.Table, side: str) -> pa.Table:
        ports = integers(table, "server_port") * (side == "server")
        return self.discovery.at(table[f"{side}_ip"], ports, _as_of(table))

    def _servers(self, table: pa.Table) -> pa.Table:
        ports = integers(table, "server_port")
        examples, numbers = distinct(mix(hash_text(table["server_ip"]), ports))
        found = list(
            map(self._server, table["server_ip"].take(examples).to_pylist(), ports[examples].tolist())
        )
        columns = [pa.array([row[at] for row in found], pa.string()) for at in range(len(_Server._fields))]
        return pa.Table.from_arrays(columns, _Server._fields).take(numbers)

    def _look_up(self, text: str, port: int) -> _Server:
        site, parsed = self._site, _parsed(text)
        address, endpoint = str(parsed), join_endpoint(text, port)
        name, replica = site.gateway_of(address, port), site.replica_of(address, port)
        gateway = None if name is None else site.address_maps[name]
        node = site.node_of(address, port)
        if gateway and gateway.outside.holds(parsed, port):
            standing = "gateway" if gateway.mode == "proxy" else "virtual"
        elif gateway or replica:
            standing = "replica"
        else:
            standing = "server" if any(e.holds(parsed, port) for e in site.server_endpoints) else ""
        return _Server(
            endpoint,
            standing or None,
            name,
            name if standing == "gateway" else None,
            None if node == address else node,
            site.service_of(address, port),
            # All that stands behind a gateway is one service, whichever leg was seen.
            str(gateway.outside) if gateway else endpoint,
            replica,
            None if replica is None else site.replicas[replica].model,
            None if replica is None else site.replicas[replica].version,
        )


def _parsed(address: str) -> Address:
    try:
        return ipaddress.ip_address(address)
    except ValueError:
        # Not an address, so not from our collector. It must not stop a worker.
        return ipaddress.ip_address("::")


def _as_of(table: pa.Table) -> Any:
    return np.minimum(integers(table, "start"), integers(table, "time"))


def _unless(hidden: Any, column: Any) -> Any:
    return pc.if_else(hidden, None, column) if hidden.any() else column
