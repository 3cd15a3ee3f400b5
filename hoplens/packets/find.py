"""Finds the stored slices of an incident, or a request's packets in any slice or in the collectors' rings."""

import binascii
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from backports import zstd
from numpy.typing import NDArray

from hoplens_collectors.packets.frames import Frames
from hoplens_collectors.packets.slices.cut import Cut, decoded
from hoplens_collectors.packets.slices.ring import Records, unpack
from hoplens_collectors.packets.slices.wanted import Wanted
from hoplens_schemas import topics
from hoplens_schemas.clock import MILLISECOND, SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.site.values import join_endpoint
from hoplens_sql.store import Store

# It covers the handshake, and taps whose clocks differ a little.
_MARGIN_NS = 2 * SECOND
_MOST_REQUEST_BYTES = 256 << 20
_ASK_S, _SETTLE_S = 30, 3


@dataclass(frozen=True)
class Slice:
    """One tap's packets, in order of time."""

    frames: Frames
    resent: NDArray[np.bool_]
    cut_short: str | None


def find_packets(store: Store, wanted: int, kafka: str | None) -> tuple[str, dict[str, Slice]]:
    """What the id names, and its packets by tap."""
    if store.rows("SELECT 1 FROM incidents WHERE id = {id:UInt64}", {"id": wanted}):
        parts, reasons = defaultdict[str, list[Records]](list), defaultdict[str, set[str]](set)
        for row in _rows(store, f"id = {wanted:d}"):
            parts[row["tap"]].append(row["records"])
            reasons[row["tap"]] |= {row["cut_short"]} - {None}
        if not parts:
            raise InputError(
                f"no packets are kept for incident {wanted}. A collector keeps them if it captures from "
                "interfaces when the incident opens, and they are stored some seconds later"
            )
        return f"incident {wanted}", {
            tap: _slice(parts[tap], "; ".join(sorted(reasons[tap]))) for tap in parts
        }
    request = _request(store, wanted)
    if kafka and not _stored_parts(store, wanted):
        _ask_collectors(store, request, kafka)
    slices = _from_slices(store, request)
    if not slices:
        hint = (
            "They have left the collectors' rings"
            if kafka
            else "Give --kafka to ask live collectors for them"
        )
        raise InputError(f"no incident's slice holds the packets of request {wanted}. {hint}")
    return f"request {wanted}", slices


def _rows(store: Store, condition: str) -> Iterator[dict[str, Any]]:
    for row in store.rows(
        f"SELECT tap, cut_short, headers FROM packet_slices WHERE {condition} ORDER BY tap"
    ):
        try:
            yield row | {"records": decoded(row["headers"])}
        except (binascii.Error, zstd.ZstdError) as error:
            raise InputError(f"packet_slices: a row of tap {row['tap']!r} is damaged: {error}") from error


def _slice(parts: list[Records], cut_short: str | None) -> Slice:
    """Slices that overlap hold some packets twice."""
    frames, resent = unpack(np.concatenate(parts))
    places = frames.index[["time", "offset", "captured"]].tolist()
    data = frames.data.tobytes()
    firsts = {(time_ns, data[at : at + size]): n for n, (time_ns, at, size) in enumerate(places)}
    order = np.array(sorted(firsts.values(), key=lambda n: (places[n][0], n)), np.intp)
    return Slice(frames[order], resent[order], cut_short or None)


def _request(store: Store, wanted: int) -> Wanted:
    rows = store.rows(
        "SELECT toUnixTimestamp64Nano(start) AS start_ns, duration_ms, client_ip, client_port, "
        "(SELECT groupArray(toUnixTimestamp64Nano(start)) FROM attempts WHERE request_id = {id:UInt64}) "
        "AS attempts FROM requests WHERE id = {id:UInt64}",
        {"id": wanted},
    )
    if not rows:
        raise InputError(f"no incident or request has the id {wanted}")
    row = rows[0]
    # An attempt's connection is known by its first packet, since a gateway gives it other addresses.
    starts = (row["start_ns"], *row["attempts"])
    end_ns = max(starts) + round((row["duration_ms"] or 0) * MILLISECOND)
    client = join_endpoint(row["client_ip"], row["client_port"])
    return Wanted(wanted, max(min(starts) - _MARGIN_NS, 0), end_ns + _MARGIN_NS, (client,), starts)


def _from_slices(store: Store, request: Wanted) -> dict[str, Slice]:
    since, until = (f"fromUnixTimestamp64Nano({ns:d})" for ns in (request.start_ns, request.end_ns))
    parts, reasons = defaultdict[str, list[Records]](list), {}
    for row in _rows(store, f"start <= {until} AND end >= {since}"):
        parts[row["tap"]].append(row["records"])
    for row in store.rows(
        f"SELECT tap, countIf(cut_short IS NULL AND start <= {since} + INTERVAL 2 SECOND "
        f"AND end >= {until} - INTERVAL 2 SECOND) AS whole, any(cut_short) AS reason "
        f"FROM packet_slices WHERE start <= {until} AND end >= {since} GROUP BY tap"
    ):
        reasons[row["tap"]] = (
            None if row["whole"] else row["reason"] or "the slice covers only part of its time"
        )
    slices = {}
    for tap, records in parts.items():
        cut = Cut(request, _MOST_REQUEST_BYTES)
        cut.add(np.concatenate(records))
        if own := [part for _, part in cut.parts()]:
            slices[tap] = _slice(own, reasons[tap])
    return slices


def _stored_parts(store: Store, wanted: int) -> int:
    return int(store.rows(f"SELECT count() AS n FROM packet_slices WHERE id = {wanted:d}")[0]["n"])


def _ask_collectors(store: Store, request: Wanted, address: str) -> None:
    """Their answers come through the workers. It waits until they stop, not knowing how many to expect."""
    from confluent_kafka import KafkaError, Producer

    from hoplens_schemas.kafka import Kafka

    kafka, failures = Kafka.at(address), list[KafkaError | None]()
    kafka.reach()
    producer = Producer(kafka.settings() | {"message.timeout.ms": _ASK_S * 1000})
    producer.produce(
        topics.SLICE_REQUESTS, request.to_json(), partition=0, on_delivery=lambda e, _: failures.append(e)
    )
    producer.flush()
    for failure in filter(None, failures):
        raise InputError(f"cannot write to {topics.SLICE_REQUESTS}: {failure.str()}")
    deadline, found = time.monotonic() + _ASK_S, 0
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if (now := _stored_parts(store, request.id)) > found:
            deadline, found = time.monotonic() + _SETTLE_S, now
