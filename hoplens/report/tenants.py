"""Each tenant's requests."""

from hoplens.explain.peers import failed_share
from hoplens.explain.table import Row, Table
from hoplens.prose import counted
from hoplens.report import words
from hoplens.report.extent import Period
from hoplens.report.sections import Section, View
from hoplens.report.subject import Subject

_MOST_ROWS = 30
_NO_TENANTS = (
    "No request in this range shows its tenant. Tenants come from a header or from networks that the site "
    "file names, or from the namespaces of client pods."
)


def tenants(subject: Subject) -> Section:
    views = [_tenants(subject, period) for period in subject.extent.periods]
    return Section("tenants", "Tenants", [*filter(None, views)], _NO_TENANTS)


def _tenants(subject: Subject, period: Period) -> View | None:
    extent = subject.extent
    named = f"{extent.served} AND {period.holds('start')} AND tenant != ''"
    if not extent.rows(f"SELECT 1 FROM requests WHERE {named} LIMIT 1"):
        return None
    rows = extent.answer("tenant_usage", period, "* EXCEPT (tokens_in, tokens_out)", _MOST_ROWS)
    if not any(row["tenant"] for row in rows):
        return None
    headings = ("Tenant", "Model", "Requests", "Failed", "Median first token", "p95")
    table = Table("Each tenant's requests", headings, [*map(_tenant_cells, rows)])
    cut = f" These are the {_MOST_ROWS} busiest pairs of tenant and model." * (len(rows) == _MOST_ROWS)
    busiest = next(row for row in rows if row["tenant"])
    finding = f"The busiest is {busiest['tenant']}, with {counted(busiest['requests'], 'request')}.{cut}"
    return View("All tenants", finding, table=table, simulated=period.simulated, times_ns=period.times_ns)


def _tenant_cells(row: Row) -> tuple[str, ...]:
    inferred = (row["share_of_waits_inferred"] or 0) > 0.5
    return (
        *(row[name] or "unknown" for name in ("tenant", "model")),
        f"{row['requests']:,}",
        failed_share(row["failures"], row["unknown"], row["requests"]),
        *(words.ms(row[name], inferred) for name in ("ttft_p50_ms", "ttft_p95_ms")),
    )
