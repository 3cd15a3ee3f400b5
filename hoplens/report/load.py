"""GPU utilization against time to first token."""

from hoplens.explain.table import Row, Table
from hoplens.prose import counted
from hoplens.report import charts, words
from hoplens.report.models import Model
from hoplens.report.sections import Section, View
from hoplens.report.subject import Subject
from hoplens.report.waits import timed_rows

_DOTS = 800
_LEAST_STREAMS = 20
_NO_STREAMS = "No streamed answer is in this range, so there is no time to first token to compare."
_NO_GPUS = (
    "No stream has a GPU sample from its node and time. Run hoplens collect host on the GPU nodes, or give "
    "analyze --telemetry NODE=PATH the output of nvidia-smi or dcgm-exporter, with NODE the server's address."
)


def load(subject: Subject) -> Section:
    totals = {key: waits.whole["with_gpu"] for key, waits in subject.waits.items()}
    models = [model for model in subject.answering if totals[model.key]]
    # The dots are the streams whose hash is below a bound, so that no sort is needed.
    found = timed_rows(
        models,
        "SELECT at, 10 * least(toInt32(gpu_utilization * 10 + 1e-4), 9) AS low, count() AS n, "
        "quantilesExactInclusive(0.5, 0.95)(wait_ms) AS ends, ends[1] AS p50, ends[2] AS p95, "
        "groupArrayIf([100 * gpu_utilization, wait_ms], cityHash64(id) <= its_bound) AS dots FROM timed "
        "WHERE kind = 'stream' AND gpu_utilization IS NOT NULL GROUP BY at, low ORDER BY low",
        bound=[min(_DOTS * 2**64 // totals[model.key], 2**64 - 1) for model in models],
    )
    views = [_view(subject, model, bands) for model, bands in zip(models, found, strict=True)]
    streams = any(model.health["streams"] for model in subject.models)
    return Section("load", "GPU load against first token", views, _NO_GPUS if streams else _NO_STREAMS)


def _view(subject: Subject, model: Model, bands: list[Row]) -> View:
    total = sum(band["n"] for band in bands)
    dots = sorted(dot for band in bands for dot in band["dots"])
    full = [band for band in bands if band["n"] >= _LEAST_STREAMS]
    traces = [
        {
            "name": "One stream",
            "mode": "markers",
            "x": charts.rounded(x for x, _ in dots),
            "y": charts.rounded(y for _, y in dots),
            "marker": {"color": words.GREY, "size": 4, "opacity": 0.45},
        },
        _curve("Median", words.BLUE, full, "p50"),
        _curve("p95", words.RED, full, "p95"),
    ]
    promising = subject.site.models.get(model.name) or subject.site.services.get(model.services[0])
    promised = promising.objectives if promising else None
    if promised and promised.ttft_ms:
        traces.append(charts.level(f"Objective, {words.ms(promised.ttft_ms)}", [0, 100], promised.ttft_ms))
    figure = charts.figure(
        traces,
        showlegend=True,
        legend=charts.LEGEND,
        xaxis=charts.axis("GPU utilization as the request arrived", ticksuffix="%", range=[-2, 102]),
        yaxis=charts.log_axis("Time to first token (ms)", exponentformat="none"),
    )
    notes = [f"The lines join bands of ten points that hold {_LEAST_STREAMS} streams or more."]
    if total > len(dots):
        notes.append(f"The dots are a sample of {len(dots):,} of {total:,} streams. The lines count all.")
    estimated = model.estimated
    rows = [(_band(b), f"{b['n']:,}", *(words.ms(b[p], estimated) for p in ("p50", "p95"))) for b in bands]
    table = Table("The bands' figures", ("Utilization", "Streams", "Median", "p95"), [*rows], folded=True)
    finding = f"{counted(total, 'stream')} had a GPU sample, too few or too alike to show a trend."
    if len(full) > 1:
        worst = max(full[1:], key=lambda band: band["p95"])
        finding = (
            f"The p95 time to first token was {words.ms(full[0]['p95'], estimated)} with the GPU at "
            f"{_band(full[0])}. Under more load it was at most "
            f"{words.ms(worst['p95'], estimated)}, at {_band(worst)}."
        )
    return View(model.name, finding, figure, table, notes, model.simulated, model.period.times_ns)


def _band(band: Row) -> str:
    return f"{band['low']} to {band['low'] + 10}%"


def _curve(name: str, colour: str, bands: list[Row], column: str) -> charts.Part:
    return {
        "name": name,
        "mode": "lines+markers",
        "x": [band["low"] + 5 for band in bands],
        "y": charts.rounded(band[column] for band in bands),
        "line": {"color": colour, "width": 2.5},
    }
