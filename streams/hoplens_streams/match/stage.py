"""Joins every tap's view of a request, and names the nodes that the next stage is keyed by."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.bursts import MICROBURSTS, PORT_RATES
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_STARTS
from hoplens_schemas.records.fabric import PFC_PAUSES, ROCE_FLOWS
from hoplens_schemas.records.requests import ARRIVALS, MATCHED_REQUESTS
from hoplens_schemas.records.storage_ops import NODE_STORAGE_EXCHANGES, STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers, with_columns
from hoplens_streams.directory import Directory, flow_hash
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.lateness import Watermark
from hoplens_streams.match.gateways import sides_of
from hoplens_streams.match.hops import inner_lead_ms
from hoplens_streams.match.proxy import ProxyMatcher
from hoplens_streams.match.rows import matched_requests
from hoplens_streams.pairing import Paired, Pairing
from hoplens_streams.stage import Stage, State

_STORED_AS_THEY_ARE = (CONNECTIONS, CAPTURES, MICROBURSTS, PORT_RATES, ROCE_FLOWS, PFC_PAUSES)
_PASSED_ON = (*_STORED_AS_THEY_ARE, ARRIVALS, NODE_STORAGE_EXCHANGES)
_SAME_PARTITION_NS = 2 * SECOND


class MatchStage(Stage):
    name = "match"
    inputs = (EXCHANGES, REQUEST_STARTS, STORAGE_EXCHANGES, *_STORED_AS_THEY_ARE)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._skew_ns = int(site.clocks.max_skew_s * SECOND)
        roles = {site.role_of(tap) for tap in site.taps}
        self._one_sided = bool(roles) and not {"edge", "cluster"} <= roles
        self._directory = Directory(site)
        self._watermark = Watermark(self.name, self.counters)
        self._pairing = Pairing(EXCHANGES, self._skew_ns, self.counters)
        self._proxies = ProxyMatcher(self._skew_ns)
        self._passing = {record: record.empty() for record in _PASSED_ON}

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        if "client_ip" not in batch.table.column_names:
            return hash_text(batch.table["tap"])
        if batch.record in (REQUEST_STARTS, STORAGE_EXCHANGES):
            # They meet nothing here, so a batch need not be split.
            return mix(integers(batch.table, "time") // _SAME_PARTITION_NS)
        flows = flow_hash(batch.table)
        if not self.site.address_maps:
            return flows
        gateways = self._directory.gateways(batch.table)
        return np.where(pc.is_valid(gateways).to_numpy(zero_copy_only=False), hash_text(gateways), flows)

    def feed(self, batch: Batch) -> None:
        if batch.record in _STORED_AS_THEY_ARE:
            # They have no window to miss.
            self._pass_on(batch)
            return
        self._watermark.note_late(batch)
        table = self._watermark.caught_up(batch.table)
        if batch.record is EXCHANGES:
            self._hold(table)
        elif batch.record is REQUEST_STARTS:
            table = with_columns(table, node=self._directory.server_nodes(table))
            self._pass_on(Batch(ARRIVALS, ARRIVALS.conform(table)))
        else:
            table = with_columns(
                table, node=self._directory.client_nodes(table), store=self._directory.stores(table)
            )
            self._pass_on(Batch(NODE_STORAGE_EXCHANGES, NODE_STORAGE_EXCHANGES.conform(table)))

    def advance(self, watermark_ns: int) -> list[Batch]:
        watermark_ns = self._watermark.advance(watermark_ns)
        results = self._watermark.take_late()
        results += [Batch(record, table) for record, table in self._passing.items() if len(table)]
        self._passing = {record: record.empty() for record in _PASSED_ON}
        paired = Paired.concat(
            self._pairing.take_pairs(watermark_ns),
            *self._take_proxied(watermark_ns),
            self._pairing.take_expired(watermark_ns),
        )
        if len(paired.both):
            nearer = inner_lead_ms(paired)
            self.counters.update(taps_in_order=int((nearer > 0).sum()), taps_reversed=int((nearer < 0).sum()))
            results.append(Batch(MATCHED_REQUESTS, matched_requests(paired, self.site, self._directory)))
        return results

    def save(self) -> State:
        passing = {record.name: table for record, table in self._passing.items()}
        return self._watermark.save() | self._pairing.save() | self._proxies.save() | passing

    def restore(self, state: State) -> None:
        self._watermark.restore(state)
        self._pairing.restore(state)
        self._proxies.restore(state)
        self._passing = {
            record: record.conform(state.get(record.name, record.empty())) for record in _PASSED_ON
        }

    def _pass_on(self, batch: Batch) -> None:
        self._passing[batch.record] = pa.concat_tables([self._passing[batch.record], batch.table])

    def _hold(self, table: pa.Table) -> None:
        sides = sides_of(table, self.site, self._directory)
        flow = np.where(sides.translated, hash_text(sides.gateway), flow_hash(table))
        wait_ns = np.full(len(table), 0 if self._one_sided else self._skew_ns)
        # An inside leg is chosen when the outside leg's window closes, so its own must stay open longer.
        wait_ns[sides.proxied] = self._skew_ns * (1 + sides.inner[sides.proxied])
        self._pairing.add(table, mix(flow, integers(table, "seq")), sides.inner, wait_ns)

    def _take_proxied(self, watermark_ns: int) -> list[Paired]:
        waiting = self._pairing.waiting
        if not len(waiting) or not any(
            gateway.mode == "proxy" for gateway in self.site.address_maps.values()
        ):
            return []
        outside, inside = self._proxies.choose(
            waiting, sides_of(waiting, self.site, self._directory), watermark_ns
        )
        return [self._pairing.take(outside, inside, integers(waiting, "_until")[outside])]
