"""The targets of `hoplens probe`: those that the user names, or that discovery lists."""

import ipaddress
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hoplens_schemas.errors import InputError
from hoplens_schemas.site.telemetry import check_url
from hoplens_schemas.site.values import Endpoint, join_endpoint

if TYPE_CHECKING:
    from hoplens_sql.store import Store

ENGINE_PORT = 8000
"""Taken where discovery knows no port of a pod."""
_NAMED = re.compile(r"([\w./-]+)=(.*)")
_DISCOVERED = """
SELECT name, argMax(address, (time, port)) AS at, argMax(port, (time, port)) AS on_port FROM endpoints
WHERE role = {role:String} AND end IS NULL AND ifNull(state, 'ready') = 'ready'
    AND ifNull(expires, toDateTime64(0, 9)) > now()
GROUP BY name ORDER BY name
"""


def replica_urls(specs: Sequence[str]) -> dict[str, str]:
    """From [NAME=]URL or [NAME=]HOST:PORT. Without a name it is HOST:PORT, as in `requests.replica`."""
    urls = {}
    for spec in specs:
        name, url = parts.groups() if (parts := _NAMED.fullmatch(spec)) else (None, spec)
        url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            urls[name or check_url(url).split("/")[2]] = check_url(url)
        except ValueError as error:
            raise InputError(f"a replica: {error}") from None
    return urls


def node_addresses(specs: Sequence[str], port: int) -> dict[str, tuple[str, int]]:
    """From [NAME=]ADDRESS[:PORT]. A network is refused, so that nothing is scanned."""
    addresses = {}
    for spec in specs:
        name, text = parts.groups() if (parts := _NAMED.fullmatch(spec)) else (None, spec)
        try:
            endpoint = Endpoint.parse(text)
            address = ipaddress.ip_address(str(Endpoint(endpoint.network, None)))
        except ValueError:
            raise InputError(
                f"expected a node as NAME=ADDRESS[:PORT], with one IP address, got {spec!r}"
            ) from None
        addresses[name or str(address)] = str(address), endpoint.port or port
    return addresses


def discovered_replicas(store: "Store") -> dict[str, str]:
    return {
        row["name"]: join_endpoint(row["at"], row["on_port"] or ENGINE_PORT) for row in _rows(store, "engine")
    }


def discovered_nodes(store: "Store", port: int) -> dict[str, tuple[str, int]]:
    return {row["name"]: (row["at"], port) for row in _rows(store, "node")}


def _rows(store: "Store", role: str) -> list[dict[str, Any]]:
    return store.rows(_DISCOVERED, {"role": role})
