"""Joins the taps' copies of a request, judges it, and names its two ends.

A request that both taps saw on one connection is then complete. Any other may be one leg of a request
through a gateway, and goes on to the gateway stage.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.bursts import MICROBURSTS, PORT_RATES
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.discovery import ENDPOINTS
from hoplens_schemas.records.exchanges import EXCHANGES, REQUEST_PROGRESS, REQUEST_STARTS
from hoplens_schemas.records.fabric import PFC_PAUSES, ROCE_FLOWS
from hoplens_schemas.records.legs import CLOSED, LEGS, OPEN_LEGS
from hoplens_schemas.records.requests import ARRIVALS
from hoplens_schemas.records.storage_ops import NODE_STORAGE_EXCHANGES, STORAGE_EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, has_column, integers, rows_where, with_columns
from hoplens_streams.directory import Directory, flow_hash
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.lateness import Watermark
from hoplens_streams.match.hops import best_account, count_tap_order
from hoplens_streams.match.identity import BY_ENDPOINT, Identity
from hoplens_streams.match.legs import is_inference, is_one_sided
from hoplens_streams.match.memory import is_known
from hoplens_streams.match.outcome import Judge
from hoplens_streams.match.rows import direct_rows, open_attempts
from hoplens_streams.pairing import Paired, Pairing
from hoplens_streams.stage import Stage, State

_STORED_AS_THEY_ARE = (CONNECTIONS, CAPTURES, MICROBURSTS, PORT_RATES, ROCE_FLOWS, PFC_PAUSES)
_PASSED_ON = (*_STORED_AS_THEY_ARE, ARRIVALS, NODE_STORAGE_EXCHANGES)
_NAMED = (REQUEST_STARTS, STORAGE_EXCHANGES, REQUEST_PROGRESS)
"""They wait for the watermark only so that discovery has caught up."""
_CLOSED = replace(CLOSED, nullable=True)
_COPIES = replace(EXCHANGES, fields=(*EXCHANGES.fields, _CLOSED))
_SAME_PARTITION_NS = 2 * SECOND
_COPY_WAIT_NS = SECOND
"""Copies that are reported further apart meet in the gateway stage."""


class MatchStage(Stage):
    name = "match"
    inputs = (EXCHANGES, *_NAMED, *_STORED_AS_THEY_ARE)
    broadcast = (ENDPOINTS,)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        skew_ns = int(site.clocks.max_skew_s * SECOND)
        wait_ns = 0 if is_one_sided(site) else min(_COPY_WAIT_NS, skew_ns)
        self._directory = Directory(site)
        self._identity = Identity(site, self.counters)
        self._judge = Judge(self.counters)
        self._watermark = Watermark(self.name, self.counters)
        self._pairing = Pairing(_COPIES, skew_ns, wait_ns, self.counters, grace_ns=skew_ns - wait_ns)
        self._held = {record: record.empty() for record in (*_PASSED_ON, *_NAMED)}

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        table = batch.table
        if not has_column(table, "client_ip"):
            return hash_text(table["tap"])
        if batch.record in (EXCHANGES, REQUEST_PROGRESS):
            return mix(hash_text(table["server_ip"]), integers(table, "server_port"))
        # They meet nothing here, so a batch need not be split.
        return mix(integers(table, "time") // _SAME_PARTITION_NS)

    def feed(self, batch: Batch) -> None:
        table = batch.table
        if batch.record is ENDPOINTS:
            self._identity.discovery.feed(table)
            return
        # What is stored as it is has no window to miss.
        if batch.record not in _STORED_AS_THEY_ARE:
            self._watermark.note_late(batch)
            table = self._watermark.caught_up(table)
        if batch.record is EXCHANGES:
            table = table.append_column(_CLOSED.arrow, batch.table["time"])
            self._pairing.add(table, *self._tags(table))
        else:
            self._held[batch.record] = pa.concat_tables([self._held[batch.record], table])

    def advance(self, watermark_ns: int) -> list[Batch]:
        watermark_ns = self._watermark.advance(watermark_ns)
        results = self._watermark.take_late()
        results += [Batch(record, self._held[record]) for record in _PASSED_ON]
        self._held |= {record: record.empty() for record in _PASSED_ON}
        starts, operations, still_open = (self._take(record, watermark_ns) for record in _NAMED)
        if len(starts):
            starts = with_columns(starts, node=self._identity.server_nodes(starts))
            results.append(Batch(ARRIVALS, ARRIVALS.conform(starts)))
        if len(operations):
            node, store = self._identity.client_nodes(operations), self._directory.stores(operations)
            operations = with_columns(operations, node=node, store=store)
            results.append(Batch(NODE_STORAGE_EXCHANGES, NODE_STORAGE_EXCHANGES.conform(operations)))
        paired = self._pairing.take(watermark_ns)
        if len(paired.both) or len(still_open):
            results += self._judged(paired, still_open)
        self._judge.forget(watermark_ns)
        self._identity.discovery.advance(watermark_ns)
        return [batch for batch in results if len(batch.table)]

    def save(self) -> State:
        held = {record.name: table for record, table in self._held.items()}
        learned = self._judge.save() | dict(self._identity.discovery.save())
        return self._watermark.save() | self._pairing.save() | learned | held

    def restore(self, state: State) -> None:
        for part in (self._watermark, self._judge, self._identity.discovery):
            part.restore(state)
        # A release that paired gateways' legs here kept no `closed`, and other keys and windows.
        copies = {name: state[name] for name in ("unpaired", "unadmitted")}
        older = {
            name: with_columns(t, closed=t["time"])
            for name, t in copies.items()
            if not has_column(t, "closed")
        }
        self._pairing.restore({**state, **older})
        self._pairing.retag(self._tags, self._watermark.ns)
        self._held = {record: record.conform(state.get(record.name, record.empty())) for record in self._held}

    def _tags(self, table: pa.Table) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
        """Of a connection to a declared proxy, the first copy is all that is needed."""
        inner = equals(table, "role", "cluster") & ~self._identity.is_declared_proxy(table)
        return mix(flow_hash(table), integers(table, "seq")), inner

    def _take(self, record: Record, watermark_ns: int) -> pa.Table:
        rows = self._held[record]
        due = integers(rows, "time") < watermark_ns
        self._held[record] = rows_where(rows, ~due)
        return rows_where(rows, due).combine_chunks()

    def _judged(self, paired: Paired, still_open: pa.Table) -> list[Batch]:
        told = best_account(paired)
        verdicts = self._judge.judge(told, paired.time, paired.both, still_open)
        results = []
        if len(told):
            results += self._finished(paired, told, verdicts.legs)
        if len(still_open):
            columns = self._identity.servers(still_open)
            columns["usual_model"] = pc.coalesce(columns["usual_model"], verdicts.open_models)
            results += self._open(_extended(OPEN_LEGS, still_open, columns), verdicts.open_direct)
        return results

    def _finished(self, paired: Paired, told: pa.Table, verdicts: dict[str, Any]) -> list[Batch]:
        servers = self._identity.servers(paired.inner)
        columns = verdicts | servers | self._identity.clients(paired.outer, servers)
        columns["usual_model"] = pc.coalesce(servers["usual_model"], verdicts["usual_model"])
        outer = _extended(LEGS, paired.outer, columns | {"time": paired.time})
        direct = paired.both & ~equals(outer, "standing", "gateway", "virtual")
        results = [Batch(LEGS, rows_where(outer, ~direct))]
        if direct.any():
            # What meets a closed port that has never served, or is not ready, is a scan or a check.
            unknown = ~verdicts["direct"] & pc.is_null(outer["standing"]).to_numpy()
            stray = (integers(told, "request_bytes") == 0) & (unknown | servers["unready"])
            internal = direct & (stray | (equals(outer, "standing", "other") & ~is_inference(told)))
            self.counters["internal_exchanges"] += int(internal.sum())
            inner = _extended(LEGS, paired.inner, columns | {"time": paired.time})
            kept = Paired(outer, inner, paired.both, paired.time).where(direct & ~internal)
            count_tap_order(kept, kept.both, self.counters)
            results += direct_rows(kept, self.site)
        return results

    def _open(self, legs: pa.Table, direct: NDArray[np.bool_]) -> list[Batch]:
        """Only those go on of which it is not yet known whose they are."""
        wanted = ~equals(legs, "kind", "probe") & ~equals(legs, "standing", "gateway", "virtual")
        wanted &= ~direct | equals(legs, "role", "cluster")
        named = (integers(legs, "service_rank") > BY_ENDPOINT) | is_known(legs["address_map"])
        known = (direct & ~equals(legs, "standing", "other")) | (named & equals(legs, "standing", "replica"))
        return [
            open_attempts(rows_where(legs, wanted & known)),
            Batch(OPEN_LEGS, rows_where(legs, wanted & ~known)),
        ]


def _extended(record: Record, table: pa.Table, columns: dict[str, Any]) -> pa.Table:
    return record.from_columns(
        {name: columns[name] if name in columns else table[name] for name in record.types}
    )
