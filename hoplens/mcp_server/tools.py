"""The tools: every named query, `explain` and `advise`. None takes SQL."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from hoplens import advice
from hoplens.advice.capacity import capacity
from hoplens.advice.data import check_name, load_requests
from hoplens.advice.kv_cache import DEFAULT_CATCH
from hoplens.arguments import parse_range
from hoplens.explain import explain
from hoplens.mcp_server.bounds import MAX_ROWS, Result, bounded
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from hoplens_sql.answers import ask
from hoplens_sql.library import Parameter, Query, all_queries
from hoplens_sql.store import Store

_RANGE = "FROM..TO in ISO 8601, UTC unless they name a zone."


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_max_length=1000)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[Arguments]
    run: Callable[[Store, Any], Result]


class ExplainArguments(Arguments):
    id: str = Field(
        "", description="An incident or request id, X-Request-Id or trace id. Default: the newest incident"
    )


class ScopeArguments(Arguments):
    range: str = Field("", description=f"The time to look at: {_RANGE} Default: all")
    service: str = Field("", description="Only this service; empty for all")
    model: str = Field("", description="Only this model; empty for all")


class CapacityArguments(ScopeArguments):
    ttft_ms: float = Field(
        0, ge=0, le=1e7, description="The TTFT objective to plan for; 0 for the site file's"
    )


class AdviseArguments(ScopeArguments):
    catch: float = Field(
        DEFAULT_CATCH, gt=0, lt=1, description="The share of next turns that KV cache should be kept for"
    )
    before: str = Field("", description=f"With `after`, compare two ranges instead: {_RANGE}")
    after: str = Field("", description="The range after the change")


def all_tools(site: Site) -> list[Tool]:
    story = (
        "The story of one incident (its replicas beside their peers, the evidence, what to do) or one "
        "request (its outcome, attempts, hops and time in the queue)."
    )
    forecast = (
        "For each model: how many replicas its TTFT objective needs, how much more traffic today's can "
        "take, and what happens if one is lost or a tenant doubles. It says when the data cannot tell."
    )
    counsel = (
        "Advice with its evidence, on objectives, KV cache, capacity, priorities, replicas, switch buffers "
        "and GPU placement; or whether a change helped."
    )
    return [
        *map(_query_tool, all_queries().values()),
        Tool("explain", story, ExplainArguments, _explain),
        Tool("advise", counsel, AdviseArguments, partial(_advise, site)),
        Tool("capacity", forecast, CapacityArguments, partial(_capacity, site)),
    ]


def _query_tool(query: Query) -> Tool:
    def run(store: Store, arguments: Arguments) -> Result:
        given = {
            name: value for name, value in arguments.model_dump(exclude_unset=True).items() if value != ""
        }
        answer = ask(store, query.name, given, MAX_ROWS)
        return bounded(
            "rows",
            answer.rows,
            more=answer.truncated,
            since=answer.since,
            until=answer.until,
            note=answer.note,
        )

    fields: dict[str, Any] = {parameter.name: _field(parameter) for parameter in query.parameters}
    model = create_model(query.name, __base__=Arguments, **fields)
    return Tool(query.name, f"{query.question} {query.reading}", model, run)


def _field(parameter: Parameter) -> tuple[type, Any]:
    if parameter.kind in ("text", "time") or parameter.name == "id":
        return str, Field(parameter.default or "", description=parameter.description)
    kind = int if parameter.kind == "integer" else float
    return kind, Field(parameter.default, ge=0, description=parameter.description)


def _explain(store: Store, arguments: ExplainArguments) -> Result:
    return bounded("lines", explain(store, arguments.id or None).split("\n"))


def _advise(site: Site, store: Store, arguments: AdviseArguments) -> Result:
    if bool(arguments.before) != bool(arguments.after) or (arguments.before and arguments.range):
        raise InputError("give before and after together, and without range")
    if arguments.before:
        pieces = advice.compare(store, _scope(store, arguments, "before"), _scope(store, arguments, "after"))
    else:
        pieces = advice.advise(store, site, _scope(store, arguments), arguments.catch)
    note = advice.silence(pieces, compared=bool(arguments.before))
    return bounded("advice", [asdict(piece) for piece in pieces], note=note)


def _capacity(site: Site, store: Store, arguments: CapacityArguments) -> Result:
    pieces = list(capacity(load_requests(store, _scope(store, arguments)), site, arguments.ttft_ms or None))
    note = None if pieces else "No model has enough answered streams with a known replica in this range."
    return bounded("advice", [asdict(piece) for piece in pieces], note=note)


def _scope(store: Store, arguments: ScopeArguments, range_name: str = "range") -> advice.Scope:
    service, model, text = arguments.service or None, arguments.model or None, getattr(arguments, range_name)
    check_name(store, "service", service)
    check_name(store, "model", model)
    start, end = parse_range(range_name, text) if text else (None, None)
    return advice.Scope(start, end, service, model)
