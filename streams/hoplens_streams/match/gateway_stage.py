"""Makes one request of the legs on both sides of a gateway, and recognises gateways that nobody named."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.legs import LEGS, OPEN_LEGS
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers, joined, rows_at, rows_where, with_columns
from hoplens_streams.hashing import hash_text, mix
from hoplens_streams.lateness import Watermark
from hoplens_streams.match.decide import decide, delays
from hoplens_streams.match.legs import INTERNAL, KEPT, WAITING, is_one_sided, legs_of, sightings_of
from hoplens_streams.match.memory import Memory, Names
from hoplens_streams.match.merged import with_halves
from hoplens_streams.match.results import results_of
from hoplens_streams.match.rows import open_attempts
from hoplens_streams.match.search import indexes
from hoplens_streams.match.topology import Endpoint, Host, Rules
from hoplens_streams.stage import Stage, State

MAX_LEGS = 250_000
_SLICE_LEGS, _SLICE_NS = 1_000, 10 * SECOND


class GatewayStage(Stage):
    name = "gateway"
    inputs = (LEGS, OPEN_LEGS)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        one_tap = sum(site.role_of(tap) != "storage" for tap in site.taps) == 1
        one_sided = is_one_sided(site)
        skew_ns = int(site.clocks.max_skew_s * SECOND)
        self._rules = Rules(skew_ns, one_tap, one_sided, bool(site.taps) and not one_sided)
        self._delays = delays(self._rules)
        self._watermark = Watermark(self.name, self.counters)
        self._endpoints = Memory("endpoints", Endpoint, self.counters)
        self._hosts = Memory("hosts", Host, self.counters)
        self._names = Names()
        self._fresh = {record: record.empty() for record in self.inputs}
        self._rows = LEGS.empty()
        self._legs = legs_of(self._rows, self._names)
        """Those of `_rows`, in order of time."""

    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        """Any leg may belong to any other, unless the site file says which gateway is theirs."""
        return hash_text(self._groups(batch.table))

    def feed(self, batch: Batch) -> None:
        self._watermark.note_late(batch)
        table = self._watermark.caught_up(with_columns(batch.table, address_map=self._groups(batch.table)))
        self._fresh[batch.record] = pa.concat_tables([self._fresh[batch.record], table])

    def advance(self, watermark_ns: int) -> list[Batch]:
        before_ns, watermark_ns = self._watermark.ns, self._watermark.advance(watermark_ns)
        results = self._watermark.take_late()
        for until_ns in self._slices(watermark_ns):
            results += self._step(before_ns, until_ns)
            before_ns = until_ns
        self._hosts.forget(watermark_ns)
        if self._endpoints.forget(watermark_ns):
            known, legs = self._endpoints.records, self._legs
            held = known["called_as"], known["service"]["name"], known["model"]["name"]
            self._names.keep(*held, legs["service"], legs["model"])
        return [batch for batch in results if len(batch.table)]

    def save(self) -> State:
        waiting = with_columns(self._rows, **{f"_{name}": self._legs[name].copy() for name in KEPT})
        fresh = {record.name: table for record, table in self._fresh.items()}
        learned = self._endpoints.save() | self._hosts.save() | self._names.save()
        return self._watermark.save() | learned | fresh | {"waiting": waiting}

    def restore(self, state: State) -> None:
        for part in (self._watermark, self._endpoints, self._hosts, self._names):
            part.restore(state)
        self._fresh = {record: record.conform(state[record.name]) for record in self.inputs}
        self._rows = LEGS.conform(state["waiting"])
        self._legs = legs_of(self._rows, self._names)
        for name in KEPT:
            self._legs[name] = state["waiting"][f"_{name}"].to_numpy()

    def _groups(self, table: pa.Table) -> pa.ChunkedArray:
        """Only legs of one group can pair. Where all gateways are listed, any other server is its own."""
        if self.site.unlisted_gateways:
            return table["address_map"]
        servers = pc.binary_join_element_wise(table["server_ip"], table["server_port"].cast(pa.string()), " ")
        return pc.coalesce(table["address_map"], servers)

    def _slices(self, watermark_ns: int) -> Iterator[int]:
        """A search passes over the legs of its batch that have left or are yet to come, so those are few."""
        times, at = np.sort(integers(self._fresh[LEGS], "time")), 0
        while at < len(times):
            later = int(np.searchsorted(times, times[at] + _SLICE_NS))
            at = max(later, at + _SLICE_LEGS, at + 2 * len(self._legs))
            if at < len(times) and times[at] < watermark_ns:
                yield int(times[at])
        yield watermark_ns

    def _step(self, before_ns: int, until_ns: int) -> list[Batch]:
        arrived, still_open = (self._take(record, until_ns) for record in self.inputs)
        if len(arrived):
            rows, legs = with_halves(arrived, self._names)
            self._rows, self._legs = pa.concat_tables([self._rows, rows]), joined(self._legs, legs)
        time = np.ascontiguousarray(self._legs["time"])
        cursors = np.searchsorted(time, before_ns - self._delays)
        due = len(still_open) or (cursors < np.searchsorted(time, until_ns - self._delays)).any()
        return self._decide(still_open, cursors, until_ns) if due else []

    def _take(self, record: Record, watermark_ns: int) -> pa.Table:
        rows = self._fresh[record]
        due = integers(rows, "time") < watermark_ns
        self._fresh[record] = rows_where(rows, ~due)
        return rows_where(rows, due).combine_chunks()

    def _decide(self, still_open: pa.Table, cursors: NDArray[np.intp], watermark_ns: int) -> list[Batch]:
        still_open = rows_at(still_open, np.argsort(integers(still_open, "time"), kind="stable"))
        legs, sightings = self._legs, sightings_of(still_open, self._names)
        legs["at_server"], sightings["at_server"] = self._endpoints.places(
            legs["server"], sightings["server"]
        )
        legs["at_client"], legs["at_host"], legs["at_door"], legs["at_group"] = self._hosts.places(
            legs["client"], legs["host"], legs["door"], legs["group"]
        )
        if not self.site.unlisted_gateways:
            listed = mix(hash_text(pa.array([*self.site.address_maps], pa.string()))).view(np.int64)
            legs["no_gateway"] = ~np.isin(legs["group"], listed)
        known = self._endpoints.records, self._hosts.records
        self.counters["legs_closed_for_room"] += decide(
            legs,
            *indexes(legs),
            *known,
            self._rules,
            sightings,
            self._delays,
            cursors,
            watermark_ns,
            MAX_LEGS,
        )
        self.counters["internal_exchanges"] += int((legs["fate"] == INTERNAL).sum())
        self._rows = self._rows.combine_chunks()
        results = results_of(self._rows, legs, self._names, self.site, self.counters)
        if sightings["shown"].any():
            still_open = with_columns(still_open, service=self._names.texts(sightings["service"]))
            results.append(open_attempts(rows_where(still_open, sightings["shown"])))
        legs["early_at"] = 0
        waiting = legs["fate"] == WAITING
        self._rows, self._legs = rows_where(self._rows, waiting), legs.take(np.flatnonzero(waiting))
        return results
