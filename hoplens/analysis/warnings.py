"""What a finished run should warn of: signs that its inputs are not what the user meant."""

import ipaddress
from collections.abc import Iterator

from hoplens.analysis.run import Outcome
from hoplens.prose import listed
from hoplens_schemas.records.bursts import PORT_RATES
from hoplens_schemas.records.connections import CAPTURES, CONNECTIONS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.records.storage_ops import STORAGE_OPS
from hoplens_schemas.site.values import join_endpoint
from hoplens_sql.store import Store

_LEAST_VOTES = 3
_BUSIEST = 100_000
_NOTABLE_PEAK_BPS = 1e9
_ONE_WAY_SHARE = 0.1
_NO_DROPS = ("taps_in_order", "taps_reversed", "sessions_evicted", "internal_exchanges")
_LIMITS = "docs/reference/limits.md"
_DROPS = {
    "late": "{} records came after their window had closed; they are in late_records",
    "clients_forgotten": "over {site.workloads.max_clients} clients were active, so {} were forgotten "
    "and their sessions ended early; raise workloads.max_clients in the site file",
    "repeated_copies": "{} requests or storage operations were seen again, by another tap on the same "
    "side or too late to be matched; each is counted once",
}
_TROUBLES = {
    "dropped": "lost about {} packets itself; that is the tap's loss, not the network's",
    "undecoded": "has {} frames that could not be decoded; they were counted and skipped",
    "evicted": "had to forget {} open flows; raise capture.max_flows in the site file",
    "overflows": "reached a limit {} times; see captures.overflows",
    "bad_times": "has {} frames whose time was wild, stepped back or lacked its hardware stamp",
}


def warnings_of(outcome: Outcome, store: Store) -> list[str]:
    found = [*outcome.replaced, *_swapped(outcome), *_one_way(outcome, store), *_troubles(outcome, store)]
    if outcome.taps:
        found += [
            *_silent_endpoints(outcome, store),
            *_storage_as_requests(outcome, store),
            *_unmatched(outcome, store),
            *_unknown_rates(outcome, store),
        ]
    return [*found, *_drops(outcome)]


def _drops(outcome: Outcome) -> Iterator[str]:
    for name, count in sorted(outcome.counters.items()):
        if name in _DROPS:
            yield _DROPS[name].format(count, site=outcome.site)
        elif name not in _NO_DROPS:
            yield f"a limit was reached, so the results lack something: {name} is {count}. See {_LIMITS}"


def _one_way(outcome: Outcome, store: Store) -> Iterator[str]:
    for row in store.rows(
        f"SELECT tap, sum(one_way_frames) AS one_way, one_way / sum(frames) AS share FROM captures "
        f"WHERE {outcome.where(CAPTURES)} GROUP BY tap HAVING share > {_ONE_WAY_SHARE} ORDER BY tap"
    ):
        yield (
            f"tap {row['tap']} sees one direction only for {row['share']:.0%} of its frames, so it "
            "cannot time those requests or tell how they ended. Mirror both directions, or give the other "
            "direction's file too"
        )


def _swapped(outcome: Outcome) -> Iterator[str]:
    wrong, right = outcome.counters["taps_reversed"], outcome.counters["taps_in_order"]
    if wrong >= min(_LEAST_VOTES, outcome.rows[REQUESTS.name] or 1) and wrong > 2 * right:
        yield (
            f"the edge and cluster taps look swapped: in {wrong} of {wrong + right} requests the edge tap "
            "was nearer to the server. The hops are wrong until they are given the other way round"
        )


def _troubles(outcome: Outcome, store: Store) -> Iterator[str]:
    sums = ", ".join(f"sum({name}) AS {name}" for name in _TROUBLES)
    for row in store.rows(
        f"SELECT tap, {sums} FROM captures WHERE {outcome.where(CAPTURES)} GROUP BY tap ORDER BY tap"
    ):
        yield from (
            f"tap {row['tap']} {text.format(row[name])}" for name, text in _TROUBLES.items() if row[name]
        )


def _silent_endpoints(outcome: Outcome, store: Store) -> Iterator[str]:
    site = outcome.site
    servers = store.rows(
        "SELECT server_ip, server_port, any(transport) AS transport FROM connections "
        f"WHERE {outcome.where(CONNECTIONS)} "
        f"GROUP BY ALL ORDER BY count() DESC, sum(payload_bytes) DESC LIMIT {_BUSIEST}"
    )
    seen = [(ipaddress.ip_address(row["server_ip"]), row["server_port"]) for row in servers]
    busiest = [
        join_endpoint(row["server_ip"], row["server_port"]) for row in servers if row["transport"] == "tcp"
    ]
    hint = f"; the busiest TCP servers in the capture are {', '.join(busiest[:3])}" if busiest else ""
    for what, endpoints in (("server", site.server_endpoints), ("storage", site.storage_endpoints)):
        silent = [str(e) for e in dict.fromkeys(endpoints) if not any(e.holds(*server) for server in seen)]
        if silent:
            yield f"{what} address {listed(silent)} matches no traffic{hint}"


def _storage_as_requests(outcome: Outcome, store: Store) -> Iterator[str]:
    for row in store.rows(
        f"SELECT server_ip, server_port FROM requests WHERE {outcome.where(REQUESTS)} AND kind != 'probe' "
        "AND (server_ip, server_port) IN "
        f"(SELECT server_ip, server_port FROM storage_ops WHERE {outcome.where(STORAGE_OPS)}) "
        "ORDER BY ALL LIMIT 1"
    ):
        store_at = join_endpoint(row["server_ip"], row["server_port"])
        yield f"traffic to the storage server {store_at} counts as requests too; add --storage {store_at}"


def _unmatched(outcome: Outcome, store: Store) -> Iterator[str]:
    if not {"edge", "cluster"} <= {outcome.site.role_of(tap) for tap in outcome.taps}:
        return
    (row,) = store.rows(
        "SELECT count() AS total, countIf(length(taps) > 1) AS both FROM requests "
        f"WHERE {outcome.where(REQUESTS)}"
    )
    if row["total"] and not row["both"]:
        yield (
            "no request was seen at both the edge and the cluster tap, so switch_ms is unknown. Check that "
            "the captures cover the same time, that their clocks are within clocks.max_skew_s, and that a "
            "gateway between them is in the site file's address_maps"
        )


def _unknown_rates(outcome: Outcome, store: Store) -> Iterator[str]:
    for row in store.rows(
        f"SELECT port, peak_bps FROM port_rates WHERE {outcome.where(PORT_RATES)} AND rate_bps IS NULL "
        f"AND peak_bps >= {_NOTABLE_PEAK_BPS} ORDER BY peak_bps DESC LIMIT 1"
    ):
        yield (
            f"traffic toward {row['port']} peaked at {row['peak_bps'] / 1e9:.1f} Gbit/s over 100 µs. "
            "Give --link-rate, or ports in the site file, to learn whether that was a microburst"
        )
