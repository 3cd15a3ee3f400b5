"""Replicas beside their peers.

Failures are those of attempts, so that a retry hides none. Times are the clients', as an incident's are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hoplens.explain.table import Row, Table
from hoplens.prose import counted, milliseconds, share
from hoplens_sql.store import Store
from hoplens_sql.terms import ANSWERED

PEERS = ""
"""The name that stands for all replicas that are not in focus."""
MOST_IN_FOCUS = 5
"""So many get their own rows."""

_SHARED = "start, cityHash64(assumeNotNull(replica)) AS replica_key"
_TIMES = ", ".join(
    f"quantilesExactInclusive(0.5, 0.95)({name}) AS {name}_ms"
    for name in ("first_token", "queue", "gap", "answer")
)
# ROLLUP adds rows with a step of 0 for a replica's totals, and with a place of 0 for a side's.
_QUERY = f"""
WITH indexOf(arrayMap(name -> cityHash64(name), {{{{focus:Array(String)}}}}), replica_key) AS at
SELECT {{counted}} AS counted, at > 0 AS in_focus, least(at, {MOST_IN_FOCUS + 1}) + 1 AS place,
    {{step}} AS step, uniqExact(replica_key) AS replicas, sum(attempt) AS n,
    count(failed) AS known, countIf(ifNull(failed, false)) AS failures, count(first_token) AS streams,
    {_TIMES},
    avgIf(guessed, NOT attempt) > 0.5 AS inferred, avgIf(guessed, attempt) > 0.5 AS outcome_inferred
FROM (
    SELECT {_SHARED}, 1 AS attempt, failed, has(estimated, 'outcome') AS guessed,
        NULL AS first_token, NULL AS queue, NULL AS gap, NULL AS answer
    FROM attempts WHERE replica IS NOT NULL AND {{where}}
    UNION ALL
    SELECT {_SHARED}, 0, NULL, has(estimated, 'wait_ms'), if(kind = 'stream', wait_ms, NULL),
        if(kind = 'stream', queue_ms, NULL), inter_chunk_mean_ms, if(kind = 'stream', NULL, wait_ms)
    FROM requests WHERE replica IS NOT NULL AND kind != 'probe' AND {ANSWERED} AND {{where}}
) AS seen
GROUP BY counted, in_focus, place, step WITH ROLLUP
ORDER BY n
"""


@dataclass(frozen=True)
class Peers:
    """Each row has the `name` of a replica in focus, or PEERS."""

    focus: Sequence[str]
    totals: list[Row]
    together: list[Row]
    """The total of all replicas in focus, if they have any."""
    steps: list[Row]
    """A step that is only partly counted has two rows, the larger last."""

    def table(self, caption: str, *, at_fault: bool = False) -> Table | None:
        """With `at_fault`, several replicas in focus also get a row together."""
        rows = sorted(self.totals, key=lambda row: [*self.focus, PEERS].index(row["name"]))
        if at_fault:
            rows[:0] = [
                row | {"name": f"All {row['replicas']} at fault"}
                for row in self.together
                if row["replicas"] > 1
            ]
        if any(row["streams"] for row in rows):
            headings = ("Median first token", "p95", "Median queue", "Gap between chunks")
            return Table(caption, ("Replica", "Attempts", "Failed", *headings), [*map(_of_streams, rows)])
        cells = [(*_counts(row), *_quantiles(row["answer_ms"], row["inferred"])) for row in rows]
        return (
            Table(caption, ("Replica", "Attempts", "Failed", "Median answer", "p95"), cells) if rows else None
        )


def beside_peers(
    store: Store, focus: Sequence[str], where: str, names: Row, step: str = "1", counted: str = "1"
) -> Peers:
    """Of the attempts and requests that meet the condition `where`, whose parameters are `names`.

    `step` is SQL for a row's step in time, and `counted` the condition for it to count in the totals.
    """
    query = _QUERY.format(
        where=where, step=f"materialize(toInt64({step}))", counted=f"materialize({counted})"
    )
    rows = store.rows(query, names | {"focus": list(focus)})
    places = dict(enumerate((PEERS, *focus[:MOST_IN_FOCUS]), 1))
    named = [row | {"name": places[row["place"]]} for row in rows if row["place"] in places]
    return Peers(
        focus[:MOST_IN_FOCUS],
        [row for row in named if row["counted"] and not row["step"]],
        [row for row in rows if row["counted"] and row["in_focus"] and not row["place"]],
        [row for row in named if row["step"]],
    )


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
