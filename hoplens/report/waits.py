"""The requests whose times the drawn models are judged by. One scan serves all the models of a period."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hoplens.explain.table import Row
from hoplens.report.models import Model
from hoplens.report.words import HOPS
from hoplens_schemas.clock import SECOND
from hoplens_sql.terms import ANSWERED


@dataclass(frozen=True)
class Waits:
    """One model's, hop by hop."""

    whole: Row
    steps: list[Row]

    @property
    def known_hops(self) -> list[str]:
        return [hop for hop in HOPS if self.whole[f"{hop}_known"]]

    @property
    def unknown_hops(self) -> list[str]:
        """A gateway takes the switch's place, and most sites have none."""
        absent = "switch" if "gateway" in self.known_hops else "gateway"
        return [hop for hop in HOPS if hop != absent and hop not in self.known_hops]

    @property
    def blind_spots(self) -> str:
        names = " and ".join(HOPS[hop].label.lower() for hop in self.unknown_hops)
        return f" The {names} time is unknown, and counts in the other hops." if names else ""


def read_waits(models: Sequence[Model]) -> dict[str, Waits]:
    """By each model's key."""
    means = ", ".join(f"sum({hop}_ms) / count() AS {hop}_mean" for hop in (*HOPS, "wait"))
    spreads = ", ".join(
        f"count({hop}_ms) AS {hop}_known, sum(has(estimated, '{hop}_ms')) AS {hop}_estimated, "
        f"quantilesExactInclusiveState(0.5, 0.95)({hop}_ms) AS {hop}_times"
        for hop in HOPS
    )
    # ROLLUP adds a row for each model's whole period, with a step of 0. Only that one needs its times sorted.
    quantiles = ", ".join(
        f"if(step = 0, finalizeAggregation({hop}_times), []) AS {hop}_quantiles" for hop in HOPS
    )
    found = timed_rows(
        models,
        f"SELECT * EXCEPT ('_times$'), {quantiles} FROM ("
        f"SELECT at, intDiv(toUnixTimestamp64Nano(start), {SECOND} * its_step) * its_step AS step, "
        f"count() AS n, {means}, {spreads}, sum(gpu_utilization IS NOT NULL AND kind = 'stream') AS with_gpu "
        "FROM timed GROUP BY at, step WITH ROLLUP) AS steps WHERE at > 0",
        step=[model.period.step_s for model in models],
    )
    ordered = (sorted(rows, key=lambda row: row["step"]) for rows in found)
    return {model.key: Waits(rows[0], rows[1:]) for model, rows in zip(models, ordered, strict=True)}


def timed_rows(models: Sequence[Model], query: str, **numbers: list[int]) -> list[list[Row]]:
    """Each model's rows of a query on `timed`, which must group by `at`, the model's place from 1.

    Each list of `numbers` has one for each model, which the query reads as its_NAME.
    """
    found: list[list[Row]] = [[] for _ in models]
    numbers["streams"] = [model.streams for model in models]
    own = ", ".join(f"{list(map(int, values))}[at] AS its_{name}" for name, values in numbers.items())
    for period, extent in {model.whole: model.extent for model in models}.items():
        place, names = _place_of({at: one for at, one in enumerate(models, 1) if one.whole == period})
        timed = (
            f"SELECT *, {place} AS at, {own} FROM requests WHERE {period.holds('start')} AND {extent.served} "
            f"AND {ANSWERED} AND at > 0 AND (kind = 'stream' OR NOT its_streams)"
        )
        for row in extent.rows(f"WITH timed AS ({timed}) {query}", **names):
            found[row["at"] - 1].append(row)
    return found


def _place_of(models: dict[int, Model]) -> tuple[str, dict[str, Any]]:
    """SQL for the place of the model whose `own` a request meets, or 0; and its parameters."""
    places = {
        "whole": {service: at for at, one in models.items() for service in one.whole_services},
        "named": {one.health["model"]: at for at, one in models.items() if one.health["model"]},
        "unnamed": {one.services[0]: at for at, one in models.items() if not one.health["model"]},
    }

    def by(name: str, column: str) -> str:
        wanted = list(places[name].values())
        return f"transform({column}, {{{name}:Array(String)}}, {wanted}, 0)" if wanted else "0"

    model = "ifNull(model, '')"
    of_model = f"if({model} = '', {by('unnamed', 'service')}, {by('named', model)})"
    return f"greatest({by('whole', 'service')}, {of_model})", {name: list(of) for name, of in places.items()}
