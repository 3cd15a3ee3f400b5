"""Which node a telemetry file describes."""

import ipaddress
import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from hoplens_schemas.site import Site

_log = logging.getLogger(__name__)


class NodeNames:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._noted: set[str] = set()
        self._machines: dict[str, str] = {}
        self._pods: dict[str, set[str]] = {}
        """Both by address, from saved lists of pods."""
        servers = {endpoint.network for endpoint in site.server_endpoints}
        self.sole = next(iter(site.nodes)) if len(site.nodes) == 1 else None
        """The node of a file that names none, where the site has only one."""
        if len(servers) == 1 and (server := servers.pop()) and server.num_addresses == 1:
            self.sole = self.sole or site.node_of(str(server.network_address))

    def learn(self, endpoints: Iterable[Mapping[str, Any]]) -> None:
        """With discovery, requests carry Kubernetes's names of nodes."""
        for endpoint in endpoints:
            if endpoint["node"]:
                self._machines[endpoint["address"]] = endpoint["node"]
                self._noted.add(endpoint["node"])
                if endpoint["role"] != "node":
                    self._pods.setdefault(endpoint["address"], set()).add(endpoint["name"])

    def pod_at(self, name: str) -> str | None:
        pods = self._pods.get(_address(name) or "", ())
        return next(iter(pods)) if len(pods) == 1 else None

    def resolve(self, name: str) -> str:
        """The name that requests carry: the site's for an address, or for a host name with a domain."""
        if name in self._site.nodes:
            return name
        if address := _address(name):
            node = self._site.node_of(address)
            return self._machines.get(address, node) if node == address else node
        short = name.partition(".")[0]
        return short if short in self._site.nodes else name

    def is_listed(self, name: str) -> bool:
        """Whether the site has it as a node, or as the address of a server."""
        address = _address(name)
        networks = (endpoint.network for endpoint in self._site.server_endpoints if endpoint.network)
        return name in self._site.nodes or bool(
            address and any(ipaddress.ip_address(address) in n for n in networks)
        )

    def for_file(self, path: Path, given: str | None, named: Collection[str]) -> str | None:
        """The node of all the file's rows, or None if those that the file names stand."""
        if len(named) > 1:
            if given:
                _log.warning("%s names several nodes, so %s= is not applied to it", path, given)
            return None
        if given:
            return self.resolve(given)
        for part in (stem(path), *reversed(path.parent.parts)):
            if part in self._site.nodes or is_address(part):
                return self.resolve(part)
        return None if named else self.sole

    def note(self, path: Path, node: str) -> None:
        """Say, once for each node, that no request carries its name."""
        if node not in self._site.nodes and not is_address(node) and node not in self._noted:
            self._noted.add(node)
            _log.info("%s: stored as node %r. To join it to requests, put ADDRESS= before it", path, node)


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def is_address(name: str) -> bool:
    return _address(name) is not None


def _address(name: str) -> str | None:
    try:
        return str(ipaddress.ip_address(name.strip("[]")))
    except ValueError:
        return None
