"""Microbursts against the one-second mean."""

from hoplens.explain.table import Row, Table
from hoplens.prose import counted
from hoplens.report import charts, words
from hoplens.report.extent import Period
from hoplens.report.sections import Figure, Section, View
from hoplens.report.subject import Subject
from hoplens_schemas.clock import SECOND

_MOST_PORTS = 5
_MARKED = 100
_LISTED = 10
_ONE_PORT = "port = {port:String} AND tap = {tap:String}"
_MISSING = (
    "No tap saw over 4 KB go toward one address within 100 µs in this range. Bursts show only at a tap in "
    "front of the port; name ports in the site file to have their rates kept at any load."
)


def bursts(subject: Subject) -> Section:
    ports = [(period, port) for period in subject.extent.periods for port in _ports(subject, period)]
    ports.sort(key=lambda pair: (-pair[1]["bursts"], -pair[1]["peak"]))
    total = sum({period: port["total"] for period, port in ports}.values())
    notes = []
    if total > _MOST_PORTS:
        notes.append(
            f"These are the {_MOST_PORTS} of {total:,} ports with the most bursts and highest peaks."
        )
    if ports and subject.extent.service is not None:
        notes.append("A port's rate counts all traffic, not only this service's.")
    views = [_view(subject, *pair) for pair in ports[:_MOST_PORTS]]
    return Section("bursts", "Microbursts against the one-second mean", views, _MISSING, notes)


def _ports(subject: Subject, period: Period) -> list[Row]:
    """Of the taps that see a port, the one with the highest peak is the one before the switch smoothed it."""
    when = period.holds("start")
    return subject.extent.rows(
        f"""
        SELECT *, count() OVER () AS total FROM (
            SELECT port, tap, max(peak_bps) AS peak, max(mean_bps) AS mean, max(rate_bps) AS rate,
                any(found) AS bursts
            FROM port_rates LEFT JOIN (
                SELECT port, tap, count() AS found FROM microbursts WHERE {when} GROUP BY port, tap
            ) AS counted USING (port, tap)
            WHERE {when} GROUP BY port, tap ORDER BY bursts DESC, peak DESC, tap LIMIT 1 BY port
        ) AS ports ORDER BY bursts DESC, peak DESC, port LIMIT {_MOST_PORTS}
        """
    )


def _view(subject: Subject, period: Period, port: Row) -> View:
    where, names = f"{period.holds('start')} AND {_ONE_PORT}", {"port": port["port"], "tap": port["tap"]}
    steps = subject.extent.rows(
        f"SELECT {period.step_of('start')} AS step, max(peak_bps) AS peak, max(mean_bps) AS mean "
        f"FROM port_rates WHERE {where} GROUP BY step",
        **names,
    )
    largest = subject.extent.rows(
        "SELECT *, toUnixTimestamp64Nano(start) AS start_ns "
        f"FROM microbursts WHERE {where} ORDER BY peak_queue_bytes DESC, start LIMIT {_MARKED}",
        **names,
    )
    peak, mean, rate = (words.scaled(port[name], "bit/s") for name in ("peak", "mean", "rate"))
    finding = (
        f"Traffic toward {port['port']} peaked at {peak} over 100 µs, while no second averaged over {mean}. "
    )
    if largest:
        finding += (
            f"{counted(port['bursts'], 'microburst')} outran its {rate}, and the largest needed "
            f"{words.scaled(largest[0]['peak_queue_bytes'], 'B')} of buffer."
        )
    elif port["rate"]:
        finding += f"There was no microburst at its rate of {rate}."
    else:
        finding += "Whether that was a microburst is unknown: give the port's rate with --link-rate."
    notes = [
        f"Seen at the tap {port['tap']}. Each bar is the highest in {words.duration(period.step_s)}. "
        "Seconds with little traffic are kept only for ports that the site file names. "
        "Queues are modelled from packet times, not read from the switch."
    ]
    if port["bursts"] > _MARKED:
        notes.append(f"The {_MARKED} largest bursts are marked.")
    headings = ("Start (UTC)", "Length", "Peak queue", "Senders", "Sent again")
    cells = [_cells(burst) for burst in largest[:_LISTED]]
    table = Table("The largest bursts", headings, [*cells], folded=True) if largest else None
    own = [one for one in subject.incidents.listed if one.row["hop"] == "switch" and one.within(period)]
    overlay = subject.marks.on(period, own)
    figure = _figure(period, port, steps, largest, overlay.shapes)
    return View(
        port["port"], finding, figure, table, notes, period.simulated, period.times_ns, marks=overlay.caption
    )


def _cells(burst: Row) -> tuple[str, ...]:
    return (
        words.moment(burst["start_ns"]),
        words.ms(burst["duration_us"] / 1000),
        words.scaled(burst["peak_queue_bytes"], "B"),
        f"{burst['senders']:,}",
        counted(burst["retransmits"], "segment"),
    )


def _figure(
    period: Period, port: Row, steps: list[Row], largest: list[Row], shapes: list[charts.Part]
) -> Figure:
    times, hover = charts.time_axis(period), "%{y:.3s}bit/s"
    traces = [
        charts.bars(name, colour, period, {row["step"]: row[column] for row in steps})
        | {"hovertemplate": hover}
        for name, colour, column in (
            ("Peak over 100 µs", words.PINK, "peak"),
            ("One-second mean", words.BLUE, "mean"),
        )
    ]
    if port["rate"]:
        traces.append(charts.level("Port's rate", times["range"], port["rate"]))
    if largest:
        traces.append(
            {
                "name": "Microburst",
                "mode": "markers",
                "x": [charts.at(burst["start_ns"] / SECOND) for burst in largest],
                "y": charts.rounded(burst["peak_rate_bps"] for burst in largest),
                "text": [f"queue of {words.scaled(burst['peak_queue_bytes'], 'B')}" for burst in largest],
                "hoverinfo": "text+name",
                "marker": {"color": words.RED, "symbol": "triangle-up", "size": 9},
            }
        )
    return charts.figure(
        traces,
        showlegend=True,
        legend=charts.LEGEND,
        barmode="overlay",
        hovermode="x unified",
        xaxis=times,
        yaxis=charts.log_axis("Rate (bit/s)", exponentformat="SI"),
        shapes=shapes,
    )
