"""Makes one `matched_requests` row of each pair of copies."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.records.flow_fields import DESCRIPTION, UNSEEN_ENDINGS
from hoplens_schemas.records.requests import MATCHED_REQUESTS
from hoplens_schemas.site import Site
from hoplens_schemas.site.values import join_endpoint
from hoplens_streams.columns import equals, flags, integers, label_lists, map_endpoints, span_ms
from hoplens_streams.directory import Directory, flow_hash
from hoplens_streams.hashing import mix
from hoplens_streams.match.gateways import real_clients, sides_of
from hoplens_streams.match.hops import split_wait, transit_ms
from hoplens_streams.pairing import Paired


def matched_requests(paired: Paired, site: Site, directory: Directory) -> pa.Table:
    outer, inner = paired.outer, paired.inner
    proxied = sides_of(outer, site, directory).proxied & paired.both
    hops = split_wait(paired, same_bytes=~proxied)
    told = _best_account(paired)
    inferred, stream = flags(told, "inferred"), equals(told, "kind", "stream")
    way_in, way_out = transit_ms(paired, "first_byte")
    one_way = site.clocks.synchronised & ~proxied
    has_wait = ~np.isnan(hops.wait)
    has_between = ~np.isnan(hops.between)
    unsure_wait = has_wait & (inferred | hops.doubtful)
    same_id = pc.equal(outer["request_id"], inner["request_id"]).fill_null(False).to_numpy()
    either_inferred = flags(outer, "inferred") | flags(inner, "inferred")
    wait_start = integers(inner, "request_end")
    wait_end = wait_start + np.round(np.nan_to_num(hops.inner_wait) * MILLISECOND).astype(np.int64)

    columns = {field.name: told[field.name] for field in DESCRIPTION} | {
        "id": mix(flow_hash(outer), integers(outer, "seq"), integers(outer, "start")),
        "start": outer["start"],
        "end": outer["end"],
        "time": paired.time,
        "client_id": real_clients(outer, inner, site, directory),
        "service": pc.coalesce(
            directory.services(inner), directory.services(outer), _default_services(outer, site, directory)
        ),
        "node": directory.server_nodes(inner),
        "client_ip": outer["client_ip"],
        "client_port": outer["client_port"],
        "server_ip": inner["server_ip"],
        "server_port": inner["server_port"],
        "taps": _taps(paired),
        "request_bytes": outer["request_bytes"],
        "response_bytes": outer["response_bytes"],
        "retransmits": np.maximum(integers(outer, "retransmits"), integers(inner, "retransmits")),
        "microburst": pc.coalesce(outer["microburst"], inner["microburst"]),
        "client_network_ms": hops.client_network,
        "upload_ms": hops.upload,
        "switch_ms": np.where(proxied, np.nan, hops.between),
        "gateway_ms": np.where(proxied, hops.between, np.nan),
        "cluster_ms": hops.inner_wait,
        "wait_ms": hops.wait,
        "ttft_ms": np.where(stream, hops.wait, np.nan),
        "duration_ms": np.maximum(span_ms(outer, "start", "end"), 0),
        "one_way_in_ms": np.where(one_way, way_in, np.nan),
        "one_way_out_ms": np.where(one_way, way_out, np.nan),
        "clock_offset_ms": np.where(proxied, np.nan, (way_in - way_out) / 2),
        "estimated": label_lists(
            {
                "kind": inferred,
                "ending": inferred,
                "response_bytes": equals(told, "ending", "multiplexed"),
                "chunks": inferred & (integers(told, "chunks") >= 0),
                "client_network_ms": flags(outer, "client_rtt_carried"),
                "switch_ms": has_between & ~proxied & hops.doubtful,
                "gateway_ms": has_between & proxied & (hops.doubtful | either_inferred | ~same_id),
                "cluster_ms": unsure_wait,
                "wait_ms": unsure_wait,
                "ttft_ms": unsure_wait & stream,
            }
        ),
        "inner_tap": inner["tap"],
        "inner_start": inner["start"],
        "wait_start": wait_start,
        "wait_end": pa.array(wait_end, mask=~has_wait),
    }
    return MATCHED_REQUESTS.from_columns(columns)


def _best_account(paired: Paired) -> pa.Table:
    """The outer copy, which is nearer to what the client felt, unless the inner one shows more."""

    def worth(table: pa.Table) -> NDArray[np.int64]:
        seen_end = ~equals(table, "ending", *UNSEEN_ENDINGS)
        return 4 * (integers(table, "first_content") >= 0) + 2 * seen_end + ~flags(table, "inferred")

    better = worth(paired.inner) > worth(paired.outer)
    if not better.any():
        return paired.outer
    return pa.concat_tables([paired.outer, paired.inner]).take(np.arange(len(better)) + len(better) * better)


def _default_services(table: pa.Table, site: Site, directory: Directory) -> pa.Array:
    """The endpoint. All that stands behind a gateway is one service, whichever leg was seen."""
    endpoints = map_endpoints(table, "server", join_endpoint)
    if not site.address_maps:
        return endpoints
    outside = pa.array([str(gateway.outside) for gateway in site.address_maps.values()])
    position = pc.index_in(directory.gateways(table), pa.array(list(site.address_maps)))
    return pc.coalesce(outside.take(position), endpoints)


def _taps(paired: Paired) -> pa.Array:
    count = len(paired.both)
    names = pa.concat_arrays([paired.outer["tap"].combine_chunks(), paired.inner["tap"].combine_chunks()])
    positions = np.column_stack([np.arange(count), np.arange(count) + count])
    shown = np.column_stack([np.ones(count, bool), paired.both])
    offsets = np.concatenate([[0], (1 + paired.both).cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, names.take(positions[shown]))
