"""The cost and accuracy of pairing as one gateway gets busier. Run: python -m benchmarks.pairing

The requests of the recording `mixed`, which share no id between their legs, are drawn again at random times.
Copies of one request are alike in size and rhythm, which real requests are not.
"""

import time

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.records.requests import MATCHED_REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.columns import equals, floats, integers, rows_where, with_columns
from hoplens_streams.match.gateway_stage import GatewayStage
from hoplens_streams.match.stage import MatchStage
from tests.support.engines import TAPS, analyzed, exchanges, shifted

REQUESTS, STEP_NS = 60_000, 2 * SECOND
RUNS = ((500, TAPS), (2_000, TAPS), (8_000, TAPS), (8_000, {"edge": {}}), (8_000, {"cluster": {}}))


def crowd(rate: int) -> tuple[pa.Table, list[dict[str, object]]]:
    """Both legs of each request, and its row in the recording. A request's number is its client's port."""
    rng, rows = np.random.default_rng(0), analyzed("mixed")
    inner_start = {attempt["request_id"]: attempt["start"] for attempt in rows["attempts"]}
    originals = [row for row in rows["requests"] if row["id"] in inner_start]
    drawn = [originals[at] for at in rng.integers(len(originals), size=REQUESTS)]
    starts = np.array([row["start"] for row in drawn])
    shift = starts.min() + (rng.uniform(0, REQUESTS / rate, REQUESTS) * SECOND).astype(np.int64) - starts
    legs = []
    for tap, own_starts in (("edge", starts), ("cluster", [inner_start[row["id"]] for row in drawn])):
        table = exchanges("mixed", tap).sort_by("start")
        table = shifted(table.take(np.searchsorted(integers(table, "start"), own_starts)), shift)
        legs.append(
            with_columns(
                table, seq=rng.permutation(2**22)[:REQUESTS] * 2 + len(legs), client_port=np.arange(REQUESTS)
            )
        )
    return pa.concat_tables(legs), drawn


def run(legs: pa.Table, site: Site) -> tuple[pa.Table, float, int]:
    """The requests, the gateway stage's CPU time, and its largest state in bytes."""
    times = integers(legs, "time")
    match, gateway = MatchStage(site), GatewayStage(site)
    found, cpu_s, largest, before = [], 0.0, 0, 0
    for watermark in (*range(times.min(), times.max() + 2 * STEP_NS, STEP_NS), END):
        match.feed(Batch(EXCHANGES, rows_where(legs, (times >= before) & (times < watermark))))
        given, before, began = match.advance(watermark), watermark, time.process_time()
        for batch in given:
            gateway.feed(batch)
        found += [batch.table for batch in gateway.advance(watermark) if batch.record is MATCHED_REQUESTS]
        cpu_s += time.process_time() - began
        largest = max(largest, sum(table.nbytes for table in gateway.save().values()))
    return pa.concat_tables(found).sort_by("client_port"), cpu_s, largest


def main() -> None:
    print("| Taps | Requests a second | In flight | Counted | Right replica | Wrong | CPU for each | State |")
    for rate, taps in RUNS:
        legs, true = crowd(rate)
        rows, cpu_s, largest = run(rows_where(legs, equals(legs, "tap", *taps)), Site(taps=taps))
        replicas = zip(rows["replica"].to_pylist(), rows["client_port"].to_pylist(), strict=True)
        right = [replica == true[number]["replica"] for replica, number in replicas if replica]
        paired = f"{sum(right) / REQUESTS:.1%} | {right.count(False) / REQUESTS:.2%}" if taps is TAPS else "|"
        print(
            f"| {', '.join(taps)} | {rate:,} | {rate * floats(rows, 'duration_ms').mean() / 1000:,.0f} "
            f"| {len(rows) / REQUESTS:.1%} "
            f"| {paired} | {cpu_s / REQUESTS * 1e6:.0f} µs | {largest / 2**20:.0f} MiB |"
        )


if __name__ == "__main__":
    main()
