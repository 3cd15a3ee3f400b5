"""The site's names for the endpoints in a table."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.site import Site
from hoplens_streams.columns import integers, map_endpoints, with_columns
from hoplens_streams.hashing import hash_text, mix

CACHED_ENDPOINTS = 65_536


def flow_hash(table: pa.Table) -> NDArray[np.uint64]:
    """The same for both directions of a flow, whichever side a tap took for the client."""
    client = mix(hash_text(table["client_ip"]), integers(table, "client_port"))
    server = mix(hash_text(table["server_ip"]), integers(table, "server_port"))
    return mix(np.minimum(client, server), np.maximum(client, server))


class Directory:
    """Look-ups in the site file, a column at a time. A name is NULL where the site has none."""

    def __init__(self, site: Site) -> None:
        self._node = _cached(site.node_of)
        self._store = _cached(site.storage_of)

    def server_nodes(self, table: pa.Table) -> pa.Array:
        return map_endpoints(table, "server", self._node)

    def client_nodes(self, table: pa.Table) -> pa.Array:
        # A client's port says nothing of its node.
        return map_endpoints(with_columns(table, client_port=np.zeros(len(table), int)), "client", self._node)

    def stores(self, table: pa.Table) -> pa.Array:
        return map_endpoints(table, "server", self._store)


def _cached(look_up: Callable[[str, int], str | None]) -> Callable[[str, int], str | None]:
    @lru_cache(maxsize=CACHED_ENDPOINTS)
    def cached(address: str, port: int) -> str | None:
        try:
            return look_up(address, port)
        except ValueError:
            # Not an address, so not from our collector. It must not stop a worker.
            return look_up("::", port)

    return cached
