"""The incidents of a run, as `analyze` prints them."""

import shlex
from collections.abc import Iterator

from hoplens.analysis.run import Outcome
from hoplens.explain import headline
from hoplens.prose import spelt_out
from hoplens_schemas.records.incidents import BASELINES, INCIDENTS
from hoplens_sql.connect import shown
from hoplens_sql.store import Store

_SHOWN = 20


def incident_lines(outcome: Outcome, store: Store, db: str) -> Iterator[str]:
    if not outcome.rows[INCIDENTS.name]:
        caveat = "" if outcome.rows[BASELINES.name] else " There was too little to learn a baseline from."
        yield f"\nNo incidents.{caveat}"
        return
    rows = store.rows(f"SELECT * FROM incidents WHERE {outcome.where(INCIDENTS)} ORDER BY start, id")
    yield f"\nIncidents ({len(rows)})"
    for row in rows[:_SHOWN]:
        yield from map(spelt_out, (headline(row), f"  {row['summary']}", f"  Next: {row['next_step']}"))
    if len(rows) > _SHOWN:
        yield f"{len(rows) - _SHOWN} more are in the view incidents."
    yield f"The whole story: hoplens explain --db {shlex.quote(shown(db))} {rows[0]['id']}"
