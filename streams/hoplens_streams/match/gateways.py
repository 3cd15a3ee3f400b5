"""Which side of a gateway a request was seen on."""

import ipaddress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, map_endpoints
from hoplens_streams.directory import Directory


@dataclass(frozen=True)
class Sides:
    gateway: pa.Array
    """The address map that lists the row's server, or NULL."""
    translated: NDArray[np.bool_]
    proxied: NDArray[np.bool_]
    inner: NDArray[np.bool_]
    """On the servers' side: of its proxy if it has one, else of the switch."""


def sides_of(table: pa.Table, site: Site, directory: Directory) -> Sides:
    inner = equals(table, "role", "cluster")
    if not site.address_maps:
        none = np.zeros(len(table), bool)
        return Sides(pa.nulls(len(table), pa.string()), none, none, inner)
    gateway = directory.gateways(table)
    named = pa.table({"gateway": gateway})
    proxied = equals(named, "gateway", *(name for name, m in site.address_maps.items() if m.mode == "proxy"))
    mapped = pc.is_valid(gateway).to_numpy(zero_copy_only=False)
    return Sides(gateway, mapped & ~proxied, proxied, np.where(proxied, _is_inside(table, site), inner))


def real_clients(outer: pa.Table, inner: pa.Table, site: Site, directory: Directory) -> pa.ChunkedArray:
    """The address that a trusted gateway gave on its inside leg, else the one that the outer tap saw."""
    trusted = {name: gateway for name, gateway in site.address_maps.items() if gateway.trusted}
    if not trusted or inner["forwarded_for"].null_count == len(inner):
        return outer["client_ip"]
    named = pa.table({"gateway": directory.gateways(inner)})
    believed = np.zeros(len(inner), bool)
    for name, gateway in trusted.items():
        # NAT passes on whatever the client wrote, so only a proxy's word counts.
        own = equals(named, "gateway", name) & (gateway.mode == "proxy")
        if gateway.sources:
            senders = pc.unique(inner["client_ip"]).to_pylist()
            known = [s for s in senders if any(ipaddress.ip_address(s) in n for n in gateway.sources)]
            own &= equals(inner, "client_ip", *known)
        believed |= own
    forwarded = pc.if_else(believed & _is_inside(inner, site), inner["forwarded_for"], None)
    return pc.coalesce(forwarded, outer["client_ip"])


def _is_inside(table: pa.Table, site: Site) -> NDArray[np.bool_]:
    def side(address: str, port: int) -> str:
        parsed = ipaddress.ip_address(address)
        return "out" if any(m.outside.holds(parsed, port) for m in site.address_maps.values()) else "in"

    return equals(pa.table({"side": map_endpoints(table, "server", side)}), "side", "in")
