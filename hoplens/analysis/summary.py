"""The closing tables of a run."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from hoplens.analysis.run import Outcome
from hoplens.prose import spelt_out
from hoplens_schemas.records.bursts import MICROBURSTS
from hoplens_schemas.records.connections import CAPTURES
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.records.storage_ops import STORAGE_OPS
from hoplens_sql.store import Store
from hoplens_sql.terms import PARTS

_SERVICES_SHOWN = 10
_SLOWEST_SHOWN = 5
_QUANTILES = "quantilesExactInclusive(0.5, 0.95, 0.99)"


def print_summary(outcome: Outcome, store: Store, console: Console) -> None:
    for part in _parts(outcome, store):
        console.print(part)


def _parts(outcome: Outcome, store: Store) -> Iterator[RenderableType]:
    for row in store.rows(
        f"SELECT tap, sum(frames) AS frames FROM captures WHERE {outcome.where(CAPTURES)} "
        "GROUP BY tap ORDER BY tap"
    ):
        yield Text(f"Tap {row['tap']}: {row['frames']:,} frames")
    yield from _clocks(outcome, store)
    where = outcome.where(REQUESTS)
    kinds = store.rows(f"SELECT kind, count() AS n FROM requests WHERE {where} GROUP BY kind ORDER BY n DESC")
    if kinds:
        yield Text("Requests: " + ", ".join(f"{k['n']:,} {k['kind']}" for k in kinds))
    elif outcome.taps:
        yield Text("No requests were found.")
    served = f"{where} AND kind != 'probe' AND wait_ms IS NOT NULL"
    if store.rows(f"SELECT 1 FROM requests WHERE {served} LIMIT 1"):
        yield from (_services(store, served), _hops(store, served), _slowest(store, served))
    others = [
        f"{count:,} {name}" for name, count in sorted(outcome.rows.items()) if name.endswith("_samples")
    ]
    for record in (STORAGE_OPS, MICROBURSTS):
        others += [f"{outcome.rows[record.name]:,} {record.name}"] if outcome.rows[record.name] else []
    if others:
        yield Text("Also stored: " + ", ".join(others))


def _clocks(outcome: Outcome, store: Store) -> Iterator[Text]:
    for row in store.rows(
        "SELECT tap, other, median(clock_offset_ms) AS ms, count() AS n FROM ("
        "SELECT taps[2] AS tap, taps[1] AS other, clock_offset_ms FROM requests "
        f"WHERE {outcome.where(REQUESTS)} UNION ALL "
        "SELECT assumeNotNull(far_tap), storage_ops.tap, clock_offset_ms FROM storage_ops "
        f"WHERE {outcome.where(STORAGE_OPS)}"
        ") WHERE clock_offset_ms IS NOT NULL GROUP BY tap, other ORDER BY tap, other"
    ):
        own, other = (outcome.site.taps.get(row[name]) for name in ("tap", "other"))
        corrected_ms = 1000 * ((own.clock_offset_s if own else 0) - (other.clock_offset_s if other else 0))
        offset = round(row["ms"] + corrected_ms, 1) + 0.0
        yield Text(
            f"Clock offset of {row['tap']} from {row['other']}: {offset:+.1f} ms ({row['n']:,} matches)"
        )


def _table(
    title: str, headings: Sequence[str], rows: Sequence[Sequence[Any]], text_columns: int = 1
) -> Table:
    table = Table(
        title=f"\n{title}",
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        min_width=len(title),
    )
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    return table


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "-" if value != value else f"{value:,.1f}"
    return "-" if value is None else spelt_out(str(value))


def _services(store: Store, where: str) -> Table:
    rows = store.rows(
        f"SELECT service, count() AS n, count(ttft_ms) AS streams, {_QUANTILES}(ttft_ms) AS ttft, "
        "count() OVER () AS total "
        f"FROM requests WHERE {where} GROUP BY service ORDER BY n DESC, service LIMIT {_SERVICES_SHOWN}"
    )
    cells = [(r["service"], r["n"], r["streams"], *(r["ttft"] if r["streams"] else [None] * 3)) for r in rows]
    cut = f", the {len(rows)} busiest of {rows[0]['total']:,} services" * (rows[0]["total"] > len(rows))
    return _table(
        f"Time to first token (ms){cut}", ("service", "requests", "streams", "TTFT p50", "p95", "p99"), cells
    )


def _hops(store: Store, where: str) -> Table:
    figures = ", ".join(
        f"count({h}_ms) AS {h}_n, sum({h}_ms) AS {h}_sum, {_QUANTILES}({h}_ms) AS {h}_q" for h in PARTS
    )
    (row,) = store.rows(f"SELECT sum(wait_ms) AS total, {figures} FROM requests WHERE {where}")
    cells: list[Sequence[Any]] = []
    for hop in PARTS:
        if row[f"{hop}_n"]:
            share = row[f"{hop}_sum"] / row["total"] if row["total"] else 0
            cells.append((hop, f"{share:.1%}", *row[f"{hop}_q"]))
        elif hop != "gateway":
            cells.append((hop, "unknown", None, None, None))
    return _table("Where the wait went (ms)", ("hop", "share", "p50", "p95", "p99"), cells)


def _slowest(store: Store, where: str) -> Table:
    rows = store.rows(
        "SELECT substring(toString(start), 12, 12) AS at, client_id, node, wait_ms, client_network_ms, "
        "coalesce(gateway_ms, switch_ms) AS between_ms, storage_ms, cluster_ms, "
        "gateway_ms IS NOT NULL AS proxied "
        f"FROM requests WHERE {where} ORDER BY wait_ms DESC LIMIT {_SLOWEST_SHOWN}"
    )
    between = "gateway" if any(row["proxied"] for row in rows) else "switch"
    headings = ("start (UTC)", "client", "node", "wait", "network", between, "storage", "cluster")
    return _table(
        "Slowest requests (ms)", headings, [list(row.values())[:-1] for row in rows], text_columns=3
    )
