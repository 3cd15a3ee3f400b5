"""`advise` and the summary of `analyze` never contradict each other on an objective."""

import io

import pytest
from rich.console import Console

from hoplens.advice import advise
from hoplens.analysis.run import Outcome
from hoplens.analysis.summary import print_summary
from hoplens_schemas.record import Batch
from hoplens_schemas.records.gaps import GAPS
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from hoplens_streams.columns import with_columns
from tests.support.detect import at, batch, detect, requests, rows_of

SITE = Site.model_validate({"services": {"chat": {"endpoints": "10.0.2.5", "objectives": {"ttft_ms": 500}}}})
SLOW = {"cluster_ms": 900.0}
UNSEEN = {"cluster_ms": None, "kind": "unknown", "outcome": "unknown"}
CASES = {
    "well within": (lambda t: SLOW if t < 3 else {}, [], "met"),
    "just within": (lambda t: SLOW if t < 14 else {}, [], "met, too close to call"),
    "just over": (lambda t: SLOW if t < 16 else {}, [], "missed, too close to call"),
    "slow streams that broke off": (lambda t: SLOW | {"outcome": "cut_off"} if t < 40 else {}, [], "missed"),
    "unknown, and reported late": (lambda t: UNSEEN | {"time": 430} if t >= 280 else {}, [], "cannot tell"),
    "a tap that was not watched": (lambda t: {}, [(100, 160)], "cannot tell"),
}


@pytest.mark.parametrize(("change", "unwatched", "verdict"), CASES.values(), ids=CASES)
def test_advice_and_summary_agree(tmp_path, change, unwatched, verdict):
    timings = requests(300, lambda t, _: change(t))
    gaps = batch(GAPS, [{"time": b, "tap": "edge", "start": a, "end": b} for a, b in unwatched])
    results = detect(timings, gaps, site=SITE)
    rates = [row["time"] for row in rows_of("burn_rates", results)]
    blank = batch(REQUESTS, [{"end": 0}] * len(timings.table)).table
    same = set(blank.schema.names) & set(timings.table.schema.names)
    stored = Batch(REQUESTS, with_columns(blank, **{name: timings.table[name] for name in same}))
    outcome = Outcome(SITE, [], spans={"requests": (at(0), at(299)), "burn_rates": (min(rates), max(rates))})
    outcome.rows.update(requests=len(blank), burn_rates=len(rates))
    with Store(tmp_path) as store:
        for one in (stored, gaps, *(b for b in results if b.record.name == "burn_rates")):
            store.insert(one)
        print_summary(outcome, store, Console(file=(summary := io.StringIO()), width=300))
        (piece,) = (piece for piece in advise(store, SITE, forecast=False) if piece.topic == "objectives")
    verdict, _, by_chance = verdict.partition(", ")
    assert piece.numbers["verdict"] == (by_chance or verdict.replace("cannot tell", "unknown"))
    figures = piece.text.partition(": ")[2].partition("; ")[0]
    assert f"Objective of service chat, {verdict}: {figures}; " in summary.getvalue()
