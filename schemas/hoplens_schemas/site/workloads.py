"""The site file's settings for sessions, workload types and objectives."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, field_validator, model_validator

from hoplens_schemas.records.sessions import MEASURES, UNKNOWN, WORKLOADS
from hoplens_schemas.site.values import Names, Networks, Section

Actor = Literal["user", "agent"]


class Objectives(Section):
    """What a service promises."""

    ttft_ms: float | None = Field(default=None, gt=0)
    """The longest acceptable time to first token."""
    chunk_gap_ms: float | None = Field(default=None, gt=0)
    """The longest acceptable gap between two chunks of a stream."""
    target: float = Field(default=0.95, ge=0.5, lt=1)
    """The share of streams that must keep within each of those two limits."""
    error_ratio: float | None = Field(default=None, ge=0, lt=1)
    """The share of requests that may fail: a 5xx or 429, a gRPC error, or an answer that never ends."""


def _one_of(name: str, known: Iterable[str], what: str) -> str:
    known = list(known)
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"
        raise ValueError(f"{name!r} is no {what}; {hint}")
    return name


class Range(Section):
    """Bounds on one measure of a session. Both are included."""

    min: float | None = None
    """The least value."""
    max: float | None = None
    """The greatest value."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("expected min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}), so nothing can match")
        return self


class WorkloadType(Section):
    """A workload type of the site's own. Rules put sessions into it."""

    actor: Actor
    """user or agent."""


class Rule(Section):
    """Gives a type to the sessions that meet all its conditions. In a list, one match is enough."""

    workload: str
    """U1 to U3, A1 to A4, or a name under workloads.types."""
    shared: bool = False
    """Whether many people are behind each of these clients."""
    clients: Networks = ()
    """Addresses or networks of clients. A rule with only this pins them."""
    services: Names = ()
    """Names of services. `*` and `?` are wildcards, here and in the next three."""
    routes: Names = ()
    """Routes, such as "/v1/embeddings"."""
    user_agents: Names = ()
    """First product names in User-Agent, such as "langchain*"."""
    jobs: Names = ()
    """Jobs or pods on the serving node."""
    when: dict[str, Range] = {}
    """Bounds on numeric columns of `sessions`, such as `concurrency = { min = 8 }`."""

    @field_validator("when")
    @classmethod
    def _check_measures(cls, when: dict[str, Range]) -> dict[str, Range]:
        for name in when:
            _one_of(name, (field.name for field in MEASURES), "measure of a session")
        return when

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.clients or self.services or self.routes or self.user_agents or self.jobs or self.when):
            raise ValueError("expected a condition: clients, services, routes, user_agents, jobs or when")
        return self


def _time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"expected a time zone such as UTC or Europe/Paris, got {name!r}") from None
    return name


Hour = Annotated[int, Field(ge=0, le=24)]


class Workloads(Section):
    """How sessions are cut and classified."""

    idle_minutes: float = Field(default=30, gt=0, le=10_080)
    """The pause that ends a session."""
    max_clients: int = Field(default=50_000, ge=1, le=2**24)
    """Pairs of client and service kept per partition. The longest silent are written out and forgotten."""
    time_zone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    """The zone in which hours of the day are counted."""
    working_hours: tuple[Hour, Hour] | None = None
    """From and to, such as [8, 19]. If set, requests outside them weigh a little toward an agent."""
    min_requests: int = Field(default=3, ge=1)
    """A session with fewer requests is unknown, unless a rule or its client's schedule says otherwise."""
    min_confidence: float = Field(default=0.6, ge=0.5, le=1)
    """A label with less confidence becomes unknown."""
    human_pause_s: float = Field(default=40, ge=0.01, le=3600)
    """The pause after a full answer that is as likely from a person as from a tool loop."""
    large_request_bytes: int = Field(default=65_536, gt=0, lt=2**50)
    """The mean request size from which an upload is very large (A2)."""
    large_response_bytes: int = Field(default=131_072, gt=0, lt=2**50)
    """The mean size from which a whole answer is media (U3)."""
    min_concurrency: float = Field(default=1.8, gt=1)
    """The mean number of requests in flight from which a client works in parallel (A3)."""
    max_period_jitter: float = Field(default=0.1, gt=0, le=0.3)
    """How far a run may be off its period, as a share of it, and still be on schedule (A4)."""
    types: dict[str, WorkloadType] = {}
    """The site's own types, by name."""
    rules: tuple[Rule, ...] = ()
    """Tried in order, before the built-in classifier. The first that matches decides."""

    @field_validator("types")
    @classmethod
    def _check_names(cls, types: dict[str, WorkloadType]) -> dict[str, WorkloadType]:
        for name in types:
            if name in (*WORKLOADS, UNKNOWN):
                raise ValueError(f"{name!r} is built in; give your type another name")
            if not re.fullmatch(r"\w[\w .-]{0,63}", name):
                raise ValueError(
                    f"expected a name of up to 64 letters, digits, spaces, - . or _, got {name!r}"
                )
        return types

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for index, rule in enumerate(self.rules):
            try:
                _one_of(rule.workload, (*WORKLOADS, *self.types), "workload type")
            except ValueError as error:
                raise ValueError(f"rules[{index}].workload: {error}") from None
        if self.working_hours and self.working_hours[0] == self.working_hours[1]:
            raise ValueError("working_hours: from and to are the same hour")
        return self

    def actor_of(self, workload: str) -> Actor:
        if workload in self.types:
            return self.types[workload].actor
        return "user" if workload.startswith("U") else "agent"
