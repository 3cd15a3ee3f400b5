"""Pairs the two legs of a request through a proxy, which share no sequence number."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_streams.columns import equals, integers
from hoplens_streams.match.gateways import Sides
from hoplens_streams.match.legs import LEG, NO_LEG, OFFSETS_KEPT, partners
from hoplens_streams.stage import State

_COLUMNS = {"first": "first_content", "last": "last_content", "until": "_until"}
"""Those of a leg's fields that the table names otherwise."""

Rows = NDArray[np.intp]


class ProxyMatcher:
    def __init__(self, skew_ns: int) -> None:
        self._skew_ns = skew_ns
        self._offsets: dict[str, list[int]] = {}

    def choose(self, waiting: pa.Table, sides: Sides, watermark_ns: int) -> tuple[Rows, Rows]:
        """Rows of outside legs whose window has closed, and of the inside legs that they pair with."""
        legs, named = _legs(waiting), pa.table({"gateway": sides.gateway})
        closing = sides.proxied & ~sides.inner & (legs["until"] < watermark_ns)
        pairs = [np.zeros((2, 0), np.intp)]
        for gateway in sorted(sides.gateway.filter(closing).unique().to_pylist()):
            own = equals(named, "gateway", gateway)
            outside, inside = np.flatnonzero(own & ~sides.inner), np.flatnonzero(own & sides.inner)
            outside = outside[np.lexsort((legs["start"][outside], legs["until"][outside]))]
            inside = inside[np.argsort(legs["start"][inside], kind="stable")]
            count, offsets = int(closing[outside].sum()), self._offsets.get(gateway, [])
            chosen, self._offsets[gateway] = partners(
                legs.take(outside), count, legs.take(inside), offsets, self._skew_ns
            )
            found = np.flatnonzero(chosen != NO_LEG)
            pairs.append(np.stack([outside[found], inside[chosen[found]]]))
        outside, inside = np.concatenate(pairs, axis=1)
        return outside, inside

    def save(self) -> dict[str, pa.Table]:
        offsets = pa.array(list(self._offsets.values()), pa.list_(pa.int64()))
        return {
            "proxy_offsets": pa.table({"gateway": pa.array(list(self._offsets), pa.string()), "ns": offsets})
        }

    def restore(self, state: State) -> None:
        rows = state["proxy_offsets"].to_pylist()
        self._offsets = {row["gateway"]: list(map(int, row["ns"][-OFFSETS_KEPT:])) for row in rows}


def _legs(table: pa.Table) -> NDArray[np.void]:
    legs = np.empty(len(table), LEG)
    for name in LEG.names or ():
        legs[name] = integers(table, _COLUMNS.get(name, name))
    return legs
