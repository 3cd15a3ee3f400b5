"""Hops over time."""

from hoplens.explain.table import Row, Table
from hoplens.prose import counted, share
from hoplens.report import charts, words
from hoplens.report.models import Model
from hoplens.report.sections import Figure, Keyed, Section, View
from hoplens.report.subject import NO_REQUESTS, Subject
from hoplens.report.words import HOPS


def hops_over_time(subject: Subject) -> Section:
    return Section("hops", "Where the wait goes", [_view(subject, s) for s in subject.answering], NO_REQUESTS)


def _view(subject: Subject, model: Model) -> View:
    waits = subject.waits[model.key]
    whole, known, unknown = waits.whole, waits.known_hops, waits.unknown_hops
    largest = max(known, key=lambda hop: whole[f"{hop}_mean"])
    finding = (
        f"Over {counted(whole['n'], model.noun)}, the mean {model.measure} was "
        f"{words.ms(whole['wait_mean'], model.estimated)}. The largest part, "
        f"{share(_share(whole, largest))}, was the {HOPS[largest].label.lower()} hop."
    )
    notes = [
        f"Each bar is the mean of the {model.noun}s that began in {words.duration(model.period.step_s)}."
    ]
    notes += [f"{HOPS[hop].label} time needs {HOPS[hop].needs}." for hop in unknown]
    table = Table(
        "The wait by hop, over the whole period",
        ("Hop", "Share", "Median", "p95", "Known for"),
        [_cells(whole, hop) for hop in HOPS if hop in known or hop in unknown],
    )
    overlay = subject.marks.on(model.period, [one for one in subject.incidents.listed if model.suffers(one)])
    return View(
        model.name,
        finding + waits.blind_spots,
        _figure(model, waits.steps, known, overlay.shapes),
        table,
        notes,
        model.simulated,
        model.period.times_ns,
        model.key,
        marks=overlay.caption,
    )


def _share(whole: Row, hop: str) -> float | None:
    return min(whole[f"{hop}_mean"] / whole["wait_mean"], 1) if whole["wait_mean"] else None


def _cells(whole: Row, hop: str) -> tuple[str | Keyed, ...]:
    name, known = Keyed(HOPS[hop].label, HOPS[hop].colour), whole[f"{hop}_known"]
    if not known:
        return name, "unknown", "unknown", "unknown", "0%"
    times = (words.ms(value, whole[f"{hop}_estimated"] > known / 2) for value in whole[f"{hop}_quantiles"])
    return name, share(_share(whole, hop)), *times, share(known / whole["n"])


def _figure(model: Model, steps: list[Row], known: list[str], shapes: list[charts.Part]) -> Figure:
    period = model.period
    bars = [
        charts.bars(HOPS[hop].label, HOPS[hop].colour, period, {r["step"]: r[f"{hop}_mean"] for r in steps})
        | {"hovertemplate": "%{y:,.1f} ms"}
        for hop in known
    ]
    return charts.figure(
        bars,
        360,
        showlegend=True,
        legend=charts.LEGEND | {"traceorder": "normal"},
        barmode="stack",
        hovermode="x unified",
        xaxis=charts.time_axis(period),
        yaxis=charts.axis(f"Mean {model.measure} (ms)", rangemode="tozero"),
        shapes=shapes,
    )
