"""Replicas beside their peers.

Failures are those of attempts, so that a retry hides none. Times are the clients', as an incident's are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hoplens.explain.table import Row, Table
from hoplens.prose import counted, milliseconds, share
from hoplens_schemas.clock import SECOND
from hoplens_sql.store import Store
from hoplens_sql.terms import ANSWERED, within

PEERS = ""
"""The name that stands for all replicas that are not in focus."""
MOST_IN_FOCUS = 5
"""The replicas in focus that get rows of their own."""

_LEVELS = {"first_token": "0.5, 0.95", "queue": "0.5", "gap": "0.5", "answer": "0.5, 0.95"}
_TIMES = ", ".join(f"quantilesExactInclusive({at})({name}) AS {name}_ms" for name, at in _LEVELS.items())
# `questions` has a bit for each question that a row belongs to, and `at` is one of them, from 1.
# ROLLUP adds a replica's totals as step 0, and a side's as place 0. It sorts all times again for each key,
# so the three keys that need no totals are packed into `side`.
_QUERY = f"""
WITH {{questions}} AS questions, cityHash64(assumeNotNull(replica)) AS key,
    toUnixTimestamp64Nano(start) AS time_ns,
    start_ns >= {{{{since:Array(Int64)}}}}[at] AND start_ns < {{{{until:Array(Int64)}}}}[at] AS in_totals,
    arrayMap(names -> arrayMap(cityHash64, names), {{{{focus:Array(Array(String))}}}}) AS focus,
    indexOf(focus[at], replica_key) AS rank, {{{{steps:Array(Int64)}}}}[at] AS step_s
SELECT 4 * at + 2 * in_totals + (rank > 0) AS side,
    intDiv(side, 4) AS question, bitTest(side, 1) AS counted, bitTest(side, 0) AS in_focus,
    least(rank, {MOST_IN_FOCUS + 1}) + 1 AS place,
    greatest(intDiv(start_ns, {SECOND} * step_s) * step_s, 1) AS step,
    uniqExact(replica_key) AS replicas, sum(attempt) AS n,
    count(failed) AS known, countIf(ifNull(failed, false)) AS failures, count(first_token) AS streams,
    {_TIMES},
    avgIf(guessed, NOT attempt) > 0.5 AS inferred, avgIf(guessed, attempt) > 0.5 AS outcome_inferred
FROM (
    SELECT arrayJoin(bitPositionsToArray(questions)) + 1 AS at, time_ns AS start_ns, key AS replica_key,
        1 AS attempt, failed, has(estimated, 'outcome') AS guessed,
        NULL AS first_token, NULL AS queue, NULL AS gap, NULL AS answer
    FROM attempts WHERE replica IS NOT NULL AND {{during}}
    UNION ALL
    SELECT arrayJoin(bitPositionsToArray(questions)) + 1, time_ns, key, 0, NULL, has(estimated, 'wait_ms'),
        if(kind = 'stream', wait_ms, NULL), if(kind = 'stream', queue_ms, NULL), inter_chunk_mean_ms,
        if(kind = 'stream', NULL, wait_ms)
    FROM requests WHERE replica IS NOT NULL AND kind != 'probe' AND {ANSWERED} AND {{during}}
) AS seen
GROUP BY side, place, step WITH ROLLUP
ORDER BY n, side
"""


class Question(NamedTuple):
    """Which replicas to set beside which peers, and over what time."""

    focus: Sequence[str]
    where: str
    """SQL for the attempts and requests of both."""
    names: Row
    """The parameters of `where`."""
    totals_ns: tuple[int, int]
    steps_ns: tuple[int, int]
    """It overlaps `totals_ns`."""
    step_s: int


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


def beside_peers(store: Store, questions: Sequence[Question]) -> list[Peers]:
    """The answer to each of up to 64 questions, from one scan."""
    if not questions:
        return []
    spans = [(min(ends := (*one.totals_ns, *one.steps_ns)), max(ends)) for one in questions]
    names: Row = {
        "focus": [list(one.focus) for one in questions],
        "since": [one.totals_ns[0] for one in questions],
        "until": [one.totals_ns[1] for one in questions],
        "steps": [one.step_s for one in questions],
    }
    bits = []
    for at, (one, (since_ns, until_ns)) in enumerate(zip(questions, spans, strict=True)):
        where = one.where.replace("{", f"{{q{at}_")
        names |= {f"q{at}_{name}": value for name, value in one.names.items()}
        bits.append(f"if(time_ns >= {since_ns:d} AND time_ns < {until_ns:d} AND {where}, {1 << at}, 0)")
    rows = store.rows(_QUERY.format(questions=" + ".join(bits), during=within("start", spans)), names)
    return [
        _answer(one.focus, [r for r in rows if r["question"] == at]) for at, one in enumerate(questions, 1)
    ]


def _answer(focus: Sequence[str], rows: list[Row]) -> Peers:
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
