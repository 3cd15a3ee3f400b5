"""Objectives, with the budget that remains."""

from collections import defaultdict

from hoplens.explain.table import Row, Table
from hoplens.prose import budget, objective_sentence, objective_subject, share
from hoplens.report import charts, words
from hoplens.report.extent import Period
from hoplens.report.sections import Figure, Keyed, Section, View
from hoplens.report.subject import Subject

_COLOURS = (words.RED, words.BLUE, words.GREEN, words.VIOLET, words.ORANGE, words.PINK)
_MOST_ROWS = 30
_NAMES = ("service", "model", "tenant", "objective")
_MISSING = "No objective was judged in this range. The site file sets them for services, models and tenants."


def objectives(subject: Subject) -> Section:
    views = [_view(subject, period, rows) for period, rows in subject.objectives.items() if rows]
    return Section("objectives", "Objectives", sorted(views, key=lambda view: view.simulated), _MISSING)


def _view(subject: Subject, period: Period, rows: list[Row]) -> View:
    names = [f"{objective_subject(row)}: {words.title(row['objective'])}" for row in rows[:_MOST_ROWS]]
    drawn = [Keyed(name, colour) for name, colour in zip(names, _COLOURS, strict=False)]
    cells = [(name, *_cells(row)) for name, row in zip([*drawn, *names[len(drawn) :]], rows, strict=False)]
    headings = ("Objective", "Last hour", "Budget left", "Missed", "Allowed", "Not judged")
    overlay = subject.marks.on(period, subject.incidents.listed)
    notes = ["A burn rate of 1 uses up the budget exactly. The column Missed covers the whole period."]
    notes += [f"These are the worst {_MOST_ROWS}. For all: hoplens sql objectives"] * (len(rows) > _MOST_ROWS)
    return View(
        "Simulated objectives" if period.simulated else "Objectives",
        f"For {objective_subject(rows[0])}, {objective_sentence(rows[0])}.",
        _figure(subject, period, dict(zip(drawn, rows, strict=False)), overlay.shapes),
        notes=notes,
        marks=overlay.caption,
        simulated=period.simulated,
        times_ns=period.times_ns,
        key=str(period.start_ns),
        first_table=Table("Each objective, the worst first", headings, cells),
    )


def _cells(row: Row) -> tuple[str, ...]:
    shares = (share(row[name]) for name in ("missed_share", "allowed_share"))
    return row["verdict"], budget(row["budget_left"]), *shares, f"{row['unknown']:,}"


def _figure(subject: Subject, period: Period, drawn: dict[Keyed, Row], shapes: list[charts.Part]) -> Figure:
    keys = {name: [row[column] or "" for column in _NAMES] for name, row in drawn.items()}
    burns: dict[tuple[str, ...], dict[int, float | None]] = defaultdict(dict)
    # A row has the time of its minute's end, and is drawn at its middle.
    middle = "time - INTERVAL 30 SECOND"
    for row in subject.extent.rows(
        f"SELECT {', '.join(_NAMES)}, {period.step_of(middle)} AS step, max(burn_5m) AS burn FROM burn_rates "
        f"WHERE {period.holds(middle)} "
        f"AND has({{keys:Array(Array(String))}}, [{', '.join(_NAMES)}]) GROUP BY ALL",
        keys=list(keys.values()),
    ):
        burns[tuple(row[column] for column in _NAMES)][row["step"]] = row["burn"]
    times = charts.time_axis(period)
    lines = [
        charts.line(charts.literal(name.text), name.colour, period, burns[(*key,)])
        for name, key in keys.items()
    ]
    return charts.figure(
        [*lines, charts.level("The budget just lasts", times["range"], 1)],
        260,
        hovermode="x unified",
        xaxis=times,
        yaxis=charts.axis("Burn rate over 5 minutes", rangemode="tozero"),
        shapes=shapes,
    )
