"""Replicas beside their peers.

Failures are those of attempts, so that a retry hides none. Times are the clients', as an incident's are.
"""

from collections.abc import Sequence

from hoplens.explain.table import Row, Table
from hoplens.prose import counted, milliseconds, share
from hoplens_sql.store import Store
from hoplens_sql.terms import ANSWERED

PEERS = ""
_TIMES = ("first_token", "queue", "gap", "answer")


def at_replicas(where: str) -> str:
    """SQL for a row for each attempt, with `failed`, and one for each answered request, with its times.

    `name` is the replica if that is in the parameter `focus`, and else PEERS.
    """
    shared = "start, replica, if(replica IN {focus:Array(String)}, ifNull(toString(replica), ''), '') AS name"
    return f"""(
        SELECT {shared}, 1 AS attempt, failed, has(estimated, 'outcome') AS guessed,
            {", ".join(f"NULL AS {name}" for name in _TIMES)}
        FROM attempts WHERE replica IS NOT NULL AND {where}
        UNION ALL
        SELECT {shared}, 0, NULL, has(estimated, 'wait_ms'), ttft_ms, if(kind = 'stream', queue_ms, NULL),
            inter_chunk_mean_ms, if(ttft_ms IS NULL, wait_ms, NULL)
        FROM requests WHERE replica IS NOT NULL AND kind != 'probe' AND {ANSWERED} AND {where}
    ) AS seen"""


def beside_peers(store: Store, caption: str, focus: Sequence[str], where: str, names: Row) -> Table | None:
    """A row for each replica in `focus`, and one for all others that meet the condition `where`."""
    times = ", ".join(f"quantilesExactInclusive(0.5, 0.95)({name}) AS {name}_ms" for name in _TIMES)
    rows = store.rows(
        "SELECT name, uniqExact(replica) AS replicas, sum(attempt) AS n, count(failed) AS known, "
        f"countIf(ifNull(failed, false)) AS failures, count(first_token) AS streams, {times}, "
        "avgIf(guessed, NOT attempt) > 0.5 AS inferred, avgIf(guessed, attempt) > 0.5 AS outcome_inferred "
        f"FROM {at_replicas(where)} GROUP BY name",
        names | {"focus": list(focus)},
    )
    if not rows:
        return None
    rows.sort(key=lambda row: [*focus, PEERS].index(row["name"]))
    if any(row["streams"] for row in rows):
        headings = ("Median first token", "p95", "Median queue", "Gap between chunks")
        return Table(caption, ("Replica", "Attempts", "Failed", *headings), [*map(_of_streams, rows)])
    cells = [(*_counts(row), *_quantiles(row["answer_ms"], row["inferred"])) for row in rows]
    return Table(caption, ("Replica", "Attempts", "Failed", "Median answer", "p95"), cells)


def failed_share(failures: int, unknown: int, total: int, inferred: bool = False) -> str:
    """Of those whose outcome is known. The others are named, and never count as successes."""
    if unknown == total:
        return "unknown"
    text = "≈ " * inferred + share(failures / (total - unknown))
    return f"{text} ({unknown:,} unknown)" if unknown else text


def _counts(row: Row) -> tuple[str, ...]:
    failed = failed_share(row["failures"], row["n"] - row["known"], row["n"], bool(row["outcome_inferred"]))
    return row["name"] or counted(row["replicas"], "peer"), f"{row['n']:,}", failed


def _of_streams(row: Row) -> tuple[str, ...]:
    queue, gap = _quantiles(row["queue_ms"], True)[0], _quantiles(row["gap_ms"], row["inferred"])[0]
    return *_counts(row), *_quantiles(row["first_token_ms"], row["inferred"]), queue, gap


def _quantiles(values: list[float], inferred: object) -> list[str]:
    """ClickHouse gives nan for the quantile of nothing."""
    return [milliseconds(value if value == value else None, bool(inferred)) for value in values]
