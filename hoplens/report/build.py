"""Putting the page together."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path

import jinja2
from markupsafe import Markup

from hoplens.advice import TOPICS, Advice, Scope, advise
from hoplens.prose import budget, counted, spelt_out
from hoplens.report import words
from hoplens.report.bursts import bursts
from hoplens.report.caveats import caveats
from hoplens.report.extent import Extent
from hoplens.report.hops import hops_over_time
from hoplens.report.incidents import find_incidents
from hoplens.report.links import Links
from hoplens.report.load import load
from hoplens.report.marks import Marks
from hoplens.report.models import MOST_LISTED, find_models
from hoplens.report.objectives import objectives
from hoplens.report.replicas import replicas
from hoplens.report.sections import Keyed
from hoplens.report.sessions import sessions
from hoplens.report.subject import Subject
from hoplens.report.tenants import tenants
from hoplens.report.timeline import timeline
from hoplens.report.verdict import verdict
from hoplens.report.waterfall import waterfall
from hoplens_schemas.clock import END
from hoplens_schemas.site import Site
from hoplens_sql.answers import rows_of
from hoplens_sql.store import Store

_PAGE = Path(__file__).parent / "page"
_ADVICE_PER_TOPIC = 6
_ADVICE_REQUESTS = 50_000
_MOST_FORECASTS = 2
"""Each model's takes seconds."""
_LONGEST_TEXT = 1000


def build_report(
    store: Store,
    site: Site,
    scope: Scope,
    request: str | None = None,
    warnings: Sequence[str] = (),
    advice: list[Advice] | None = None,
) -> str:
    """The whole page. `request` names the one to draw first, and `warnings` join the caveats.

    `advice` is that for the same scope, if the caller has it already.
    """
    extent = Extent(store, scope)
    incidents = find_incidents(extent)
    promised = {p: rows_of(store, "objectives", *p.times_ns, service=scope.service) for p in extent.periods}
    subject = Subject(extent, site, incidents, find_models(extent, incidents), Marks(extent), promised)
    one_request = waterfall(subject, request)
    sections = [replicas(subject), one_request]
    sections += [
        draw(subject) for draw in (hops_over_time, timeline, objectives, tenants, sessions, load, bursts)
    ]
    listed = subject.models[:MOST_LISTED]
    names = words.told_apart([one.name for one in listed], [one.whole.start_ns for one in listed])
    advice_notes: list[str] = []
    if advice is None:
        advice, advice_notes = _advice(subject, scope)
    drawn = any(view.figure for section in sections for view in section.views)
    scripts = [_plotly()] * drawn + [(_PAGE / "page.js").read_text(encoding="utf-8")]
    return _template().render(
        covered=_covered(extent),
        service=scope.service,
        has_data=bool(extent.periods),
        simulated=[period.simulated for period in extent.periods],
        verdict=verdict(subject, advice),
        incidents=incidents,
        models=list(zip(names, listed, strict=True)),
        other_models=len(subject.models) - len(listed),
        objectives_of=subject.objectives_of,
        links=Links(subject, sections),
        caveats=list(caveats(subject, warnings)),
        sections=sections if extent.periods else [one_request] * bool(one_request.views),
        advice={topic: [piece for piece in advice if piece.topic == topic] for topic in TOPICS},
        advice_per_topic=_ADVICE_PER_TOPIC,
        advice_notes=advice_notes,
        simulated_subjects=_simulated_ports(extent) | {one.name for one in subject.models if one.simulated},
        version=metadata.version("hoplens"),
        style=Markup((_PAGE / "page.css").read_text(encoding="utf-8")),
        scripts=[Markup(script) for script in scripts],
        script_hashes=[base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts],
    )


def _covered(extent: Extent) -> str:
    if extent.periods:
        return words.span(extent.periods[0].start_ns, extent.periods[-1].end_ns)
    return words.span(extent.start_ns, extent.end_ns) if 0 < extent.start_ns < extent.end_ns < END else ""


def _simulated_ports(extent: Extent) -> set[str]:
    """A port is named by its address, so only the time of its bursts tells."""
    during = " OR ".join(["0", *(period.holds("start") for period in extent.periods if period.simulated)])
    return {row["port"] for row in extent.rows(f"SELECT DISTINCT port FROM microbursts WHERE {during}")}


def _advice(subject: Subject, scope: Scope) -> tuple[list[Advice], list[str]]:
    """With notes on what was left out."""
    if not subject.extent.periods:
        return [], []
    notes, forecast = [], len({model.name for model in subject.models}) <= _MOST_FORECASTS
    if sum(model.health["requests"] for model in subject.models) > _ADVICE_REQUESTS:
        notes.append(f"This rests on the latest {_ADVICE_REQUESTS:,} requests. hoplens advise reads more.")
    if not forecast:
        notes.append("For how many replicas a model needs: hoplens advise --model NAME")
    scope = replace(scope, most_requests=_ADVICE_REQUESTS)
    return advise(subject.extent.store, subject.site, scope, forecast=forecast), notes


def _plotly() -> str:
    """The script that the installed plotly package carries."""
    spec = util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the report needs plotly", name="plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def _readable(value: object) -> object:
    """Names come from the wire: they may be endless, or hold marks that turn the text around them."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return spelt_out(value[:_LONGEST_TEXT]) + "…" * (len(value) > _LONGEST_TEXT)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_readable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, counted=counted, budget=budget)
    environment.tests["keyed"] = lambda cell: isinstance(cell, Keyed)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("page.html")
