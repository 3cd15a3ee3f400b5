"""The closing tables of a run."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from hoplens.analysis.run import Outcome
from hoplens.prose import budget, model_name, objective_sentence, objective_subject, share, spelt_out
from hoplens_schemas.clock import SECOND
from hoplens_schemas.records.bursts import MICROBURSTS
from hoplens_schemas.records.connections import CAPTURES
from hoplens_schemas.records.incidents import BURN_RATES
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.records.storage_ops import STORAGE_OPS
from hoplens_sql.answers import rows_of
from hoplens_sql.store import Store
from hoplens_sql.terms import ANSWERED, PARTS, between

_ROWS_SHOWN = 10
_SLOWEST_SHOWN = 5
_INFERRED = "~"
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
    served = f"{where} AND kind != 'probe' AND {ANSWERED}"
    if any(kind["kind"] != "probe" for kind in kinds):
        first_ns, last_ns = outcome.spans[REQUESTS.name]
        yield from _models(store, first_ns, last_ns + 1)
        yield from _objectives(outcome, store)
        yield from _replicas(store, first_ns, last_ns + 1)
    if store.rows(f"SELECT 1 FROM requests WHERE {served} LIMIT 1"):
        yield from (_hops(store, served), _slowest(store, served))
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
        ") AS matched WHERE clock_offset_ms IS NOT NULL GROUP BY tap, other ORDER BY tap, other"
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


def _models(store: Store, *span_ns: int) -> Iterator[RenderableType]:
    models = rows_of(store, "model_health", *span_ns)
    figures = "requests", "streams", *(f"ttft_p{p}_ms" for p in (50, 95, 99)), "failed", "unknown", "verdict"
    yield _table(
        f"Are users being served? (ms){_cut(models)}",
        ("model", "requests", "streams", "TTFT p50", "p95", "p99", "failed", "unknown", "verdict"),
        [(model_name(row), *(row[name] for name in figures)) for row in models[:_ROWS_SHOWN]],
    )
    for row in models[:_ROWS_SHOWN]:
        shares = {what: row[f"share_of_{what}_inferred"] for what in ("waits", "outcomes")}
        yield from _inferred(model_name(row), shares)


def _objectives(outcome: Outcome, store: Store) -> Iterator[Text]:
    """A request counts in the minute in which it was reported, which may be well after it began."""
    if not outcome.rows[BURN_RATES.name]:
        return
    first_ns, last_ns = outcome.spans[BURN_RATES.name]
    when = " in the last hour" * (last_ns - first_ns >= 3600 * SECOND)
    for row in rows_of(store, "objectives", first_ns, last_ns, top=_ROWS_SHOWN):
        left = f" Budget left: {budget(row['budget_left'])}." * (row["verdict"] != "cannot tell")
        text = f"Objective of {objective_subject(row)}, {row['verdict']}{when}: {objective_sentence(row)}."
        yield Text(spelt_out(text + left))


def _replicas(store: Store, *span_ns: int) -> Iterator[RenderableType]:
    if len(replicas := rows_of(store, "replica_health", *span_ns, top=_ROWS_SHOWN + 1)) > 1:
        times = "ttft_p50_ms", "ttft_p95_ms", "queue_p50_ms", "chunk_gap_p50_ms"
        columns = "attempts", "failed", "unknown", *times
        yield _table(
            f"Replicas (ms){_cut(replicas)}",
            ("replica", "attempts", "failed", "unknown", "TTFT p50", "p95", "queue (est.)", "chunk gap"),
            [(row["replica"], *(row[name] for name in columns)) for row in replicas[:_ROWS_SHOWN]],
        )
        (row,) = store.rows(
            "SELECT avgIf(has(estimated, 'wait_ms'), wait_ms IS NOT NULL) AS waits, "
            "avg(has(estimated, 'outcome')) AS outcomes "
            f"FROM attempts WHERE replica IS NOT NULL AND {between('start', *span_ns)}"
        )
        yield from _inferred("these replicas", row)


def _inferred(subject: str, shares: dict[str, Any]) -> Iterator[Text]:
    if parts := [f"{share(part)} of {what}" for what, part in shares.items() if (part or 0) > 0]:
        yield Text(spelt_out(f"For {subject}, {' and '.join(parts)} are inferred, as under TLS."))


def _cut(rows: Sequence[object]) -> str:
    return f", the worst {_ROWS_SHOWN}" if len(rows) > _ROWS_SHOWN else ""


def _hops(store: Store, where: str) -> Table:
    figures = ", ".join(
        f"count({h}_ms) AS {h}_n, sum({h}_ms) AS {h}_sum, {_QUANTILES}({h}_ms) AS {h}_q, "
        f"countIf(has(estimated, '{h}_ms')) AS {h}_inferred"
        for h in PARTS
    )
    (row,) = store.rows(f"SELECT sum(wait_ms) AS total, {figures} FROM requests WHERE {where}")
    cells: list[Sequence[Any]] = []
    for hop in PARTS:
        if row[f"{hop}_n"]:
            part = row[f"{hop}_sum"] / row["total"] if row["total"] else 0
            cells.append(
                (hop, f"{part:.1%}", *row[f"{hop}_q"], share(row[f"{hop}_inferred"] / row[f"{hop}_n"]))
            )
        elif hop != "gateway":
            cells.append((hop, "unknown", None, None, None, None))
    return _table("Where the wait went (ms)", ("hop", "share", "p50", "p95", "p99", "inferred"), cells)


def _slowest(store: Store, where: str) -> Table:
    rows = store.rows(
        "SELECT substring(toString(start), 12, 12) AS at, client_id, coalesce(replica, node) AS place, "
        "wait_ms, client_network_ms, gateway_ms, switch_ms, storage_ms, cluster_ms, estimated "
        f"FROM requests WHERE {where} ORDER BY wait_ms DESC LIMIT {_SLOWEST_SHOWN}"
    )
    cells = []
    for row in rows:
        middle = "switch" if row["gateway_ms"] is None else "gateway"
        names = [f"{hop}_ms" for hop in ("wait", "client_network", middle, "storage", "cluster")]
        times = [_INFERRED * (name in row["estimated"]) + _cell(row[name]) for name in names]
        cells.append([row["at"], row["client_id"], row["place"], *times])
    middle = "switch" if all(row["gateway_ms"] is None for row in rows) else "gateway"
    headings = ("start (UTC)", "client", "served by", "wait", "network", middle, "storage", "cluster")
    return _table(f"Slowest requests (ms; {_INFERRED} is inferred)", headings, cells, text_columns=3)
