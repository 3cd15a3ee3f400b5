"""Taps on every node see a request twice, at its client and at its server. The server's node reports it."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_collectors.packets import text
from hoplens_collectors.packets.wire.summary import Headers
from hoplens_schemas.record import Batch
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_PROGRESS, REQUEST_STARTS

MAX_LOCAL_ADDRESSES = 65_536


class Node:
    """Learns which addresses are on this node: those whose packets do not come in by an uplink.

    An uplink is a physical interface, or one that has brought in a packet that was routed or tunnelled.
    """

    def __init__(self, physical: Iterable[int] = ()) -> None:
        self._physical = set(physical)
        self._uplinks: set[int] = set()
        self._local: dict[str, int] = {}
        """Each address with the interface where it was last seen."""
        self._learning = False

    def learn(self, first_packets: Headers) -> None:
        if not len(first_packets):
            return
        self._learning = True
        foreign = first_packets["routed"] | np.isin(first_packets["interface_index"], list(self._physical))
        uplinks = set(first_packets["interface"][foreign & ~first_packets["outgoing"]].tolist())
        if uplinks - self._uplinks and len(self._uplinks) < MAX_LOCAL_ADDRESSES:
            self._uplinks |= uplinks
            self._local = {address: at for address, at in self._local.items() if at not in uplinks}
        own = first_packets[~(first_packets["routed"] & first_packets["outgoing"])]
        sources = text.addresses(own["source"]).to_pylist()
        for address, interface in dict(zip(sources, own["interface"].tolist(), strict=True)).items():
            self._local.pop(address, None)
            if interface not in self._uplinks:
                self._local[address] = interface
        while len(self._local) > MAX_LOCAL_ADDRESSES:
            del self._local[next(iter(self._local))]

    def own_rows(self, batch: Batch) -> Batch:
        """A capture of one interface does not show who is local, so all of its rows are kept."""
        if not self._learning or batch.record not in (EXCHANGES, REQUEST_STARTS, REQUEST_PROGRESS):
            return batch
        table, local = batch.table, pa.array(list(self._local), pa.string())
        reporter = table["server_ip"]
        if batch.record is EXCHANGES:
            # The server's node may be gone.
            reporter = pc.if_else(pc.equal(table["ending"], "unreachable"), table["client_ip"], reporter)
        return Batch(batch.record, table.filter(pc.is_in(reporter, local)))
