"""The policy file: which incidents get which actions, and the guards."""

import difflib
import os
import re
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from hoplens.mitigate.incident import Incident
from hoplens.mitigate.names import is_one_node, is_one_replica
from hoplens_schemas.records.incidents import CAUSES, HOPS, SCOPES
from hoplens_schemas.site.telemetry import check_url
from hoplens_schemas.site.values import Names, Section

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = ("replica", "node", "model", "service", "cause", "hop", "incident")
_RESOLUTIONS = ("recovered", "accepted", "no_data", "input_ended")
_KINDS = ("alertmanager", "webhook", "haproxy", "isolate", "cordon", "drain", "command")
_DAY_S = 86_400


def _among(known: Sequence[str]) -> AfterValidator:
    def check(values: tuple[str, ...]) -> tuple[str, ...]:
        for value in values:
            if value not in known:
                close = difflib.get_close_matches(value.lower(), known, 1)
                hint = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"
                raise ValueError(f"unknown value {value!r}; {hint}")
        return values

    return AfterValidator(check)


def _like(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            # Not quoted, since it may be a secret in the wrong place.
            raise ValueError(f"expected {expected}")
        return text

    return AfterValidator(check)


def _node(name: str) -> str:
    if not is_one_node(name):
        raise ValueError(f"expected the name of one node, got {name!r}")
    return name


def _replica(name: str) -> str:
    if not is_one_replica(name):
        raise ValueError(f"expected the name of one replica, got {name!r}")
    return name


def _readable(path: Path) -> Path:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    return path


def _certificates(path: Path) -> Path:
    try:
        ssl.create_default_context(cafile=_readable(path))
    except ssl.SSLError:
        raise ValueError(f"{path} holds no certificate in PEM format") from None
    return path


def _program(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words or not os.path.isabs(words[0]) or any("\0" in word for word in words):
        raise ValueError("expected a list of a program's absolute path and its arguments. No shell is used")
    if PLACEHOLDER.search(words[0]) or not (os.path.isfile(words[0]) and os.access(words[0], os.X_OK)):
        raise ValueError(f"{words[0]!r} is not a program. Give each argument as its own item of a list")
    for name in (name for word in words for name in PLACEHOLDER.findall(word)):
        if name not in _PLACEHOLDERS:
            raise ValueError(f"unknown placeholder {{{name}}}; expected one of {', '.join(_PLACEHOLDERS)}")
    return words


_Name = Annotated[str, _like(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", "a name of letters, digits, - and _")]
_Variable = Annotated[str, _like(r"[A-Z_][A-Z0-9_]*", "the name of an environment variable, in capitals")]
_Label = Annotated[str, _like(r"[A-Za-z_][A-Za-z0-9_]*", "a label name of letters, digits and _")]
_Program = Annotated[Names, AfterValidator(_program)]


class Guards(Section):
    """Limits on the actions that change the cluster."""

    min_confidence: float = Field(default=0.8, ge=0, le=1)
    """The least confidence to act on. An incident that gains it later is acted on then."""
    max_age_s: float = Field(default=600, gt=0, le=_DAY_S)
    """An incident whose last change is older than this starts no action, nor any notice."""
    cooldown_s: float = Field(default=1800, ge=0, le=7 * _DAY_S)
    """How long a node is left alone after a change to it ended, by hoplens or by a person."""
    max_share_out: float = Field(default=0.25, ge=0, le=1)
    """The share of a service's nodes, or of a replica and its peers, that may be out at once."""
    max_peers_load: float = Field(default=0.9, gt=0)
    """Nothing is taken out if the replicas that remain would be busier than this."""
    max_nodes_out: int = Field(default=3, ge=0)
    """The nodes that may be out at once, over all services."""
    protected_nodes: Names = ()
    """Nodes that are never changed."""
    breaker_actions: int = Field(default=5, ge=1)
    """The breaker trips when more changes than this are asked for in one window."""
    breaker_failures: int = Field(default=3, ge=1)
    """The breaker trips when this many changes in one window have failed or not helped."""
    breaker_window_s: float = Field(default=3600, gt=0, le=7 * _DAY_S)
    """The span over which the breaker counts."""


class Rule(Section):
    """Keys of every rule. An incident must meet each list that is given."""

    kind: ClassVar[str]

    scopes: Annotated[Names, _among(SCOPES)] = ()
    """The scopes that it is for."""
    hops: Annotated[Names, _among(HOPS)] = ()
    """The hops that it is for."""
    causes: Annotated[Names, _among(CAUSES)] = ()
    """The likeliest causes that it is for. Required of a rule that takes anything out."""
    services: Names = ()
    """The services that it is for."""
    models: Names = ()
    """The models that it is for."""
    min_confidence: float | None = Field(default=None, ge=0, le=1)
    """Defaults to the guard's for a change, and to 0 for a notice."""
    attempts: int = Field(default=8, ge=1, le=20)
    """Tries before a failing target is given up, for doing and again for undoing."""
    retry_s: float = Field(default=2, gt=0, le=300)
    """The pause after the first failure. It doubles each time, up to 5 minutes."""
    timeout_s: float = Field(default=10, gt=0, le=60)
    """The limit on one request or program."""

    def matches(self, incident: Incident) -> bool:
        wanted = (self.scopes, self.hops, self.causes, self.services, self.models)
        found = (incident.scope, incident.hop, incident.cause, incident.service, incident.model)
        return all(not values or value in values for values, value in zip(wanted, found, strict=True))

    @property
    def on_replica(self) -> bool:
        """Whether it acts on each of an incident's replicas, and not on its node."""
        return False

    @property
    def takes_out(self) -> bool:
        return False

    @property
    def removes_node(self) -> bool:
        return self.takes_out and not self.on_replica


class Probe(Section):
    """How a replica is asked for one token before it goes back on trial."""

    scheme: Literal["http", "https"] = "http"
    """How the replica serves."""
    token_file: Annotated[Path, AfterValidator(_readable)] | None = None
    """A file that holds an API key."""
    ca_file: Annotated[Path, AfterValidator(_certificates)] | None = None
    """The certificates to trust. Defaults to the system's."""


class Change(Rule):
    """Keys of the rules that change the cluster."""

    check_after_s: float = Field(default=300, gt=0, le=_DAY_S)
    """When to judge whether it helped, unless the incident resolves sooner."""
    undo_if_no_help: bool = False
    """Undo it at that check if it did not help."""
    undo_on: Annotated[Names, _among(_RESOLUTIONS)] = ("recovered", "accepted")
    """The resolutions that undo it. After another it is kept for a person to decide."""
    hold_s: float = Field(default=0, ge=0, le=7 * _DAY_S)
    """The least time between doing and undoing it on resolution."""
    trial_after_s: float = Field(default=120, ge=0, le=_DAY_S)
    """When a replica that is out gets traffic again, to show whether it has recovered. 0 is never."""
    probe: Probe | None = None
    """If given, even empty, a trial waits until the replica answers a probe."""

    @property
    def takes_out(self) -> bool:
        return True

    @model_validator(mode="after")
    def _names_its_causes(self) -> Self:
        if self.takes_out and not self.causes:
            raise ValueError('causes: a rule that takes a node out must list them, as in causes = ["xid"]')
        if self.takes_out and set(self.scopes) - {"cluster"}:
            raise ValueError("scopes: only an incident of scope cluster can take a node out")
        return self


class Remote(Section):
    """Keys of the rules that call a server."""

    url: Annotated[str, AfterValidator(check_url)]
    """Its address. There is no default, and redirects and proxies are not followed."""
    token_file: Annotated[Path, AfterValidator(_readable)] | None = None
    """A file that holds a bearer token. It is read for each request."""
    ca_file: Annotated[Path, AfterValidator(_certificates)] | None = None
    """The certificates to trust. Defaults to the system's."""


class Webhook(Remote, Rule):
    """Posts the incident, signed, when it opens and when it resolves."""

    kind = "webhook"

    secret_env: _Variable
    """The variable that holds the secret, as text or as whsec_ and base64. With _FILE added, a file."""


class Alertmanager(Remote, Rule):
    """Keeps an alert firing while the incident is open."""

    kind = "alertmanager"

    labels: dict[_Label, str] = Field(default_factory=dict)
    """Labels besides incident, scope, hop, cause, service, model, replica and node, such as severity."""


class Cordon(Remote, Change):
    """Marks a Kubernetes node unschedulable. The account needs get and patch on nodes."""

    kind = "cordon"


class ReplicaChange(Change):
    """A change that takes one replica out."""

    @property
    def on_replica(self) -> bool:
        return True


class Isolate(Remote, ReplicaChange):
    """Takes a pod out of its Services by changing a label. The account needs get and patch on pods."""

    kind = "isolate"

    label: Annotated[str, _like(r"([a-z0-9.-]{1,253}/)?[\w.-]{1,63}", "the key of a Kubernetes label")]
    """The key of a label that those Services select on."""


class Haproxy(ReplicaChange):
    """Puts a server of HAProxy into maintenance, in every backend that has it."""

    kind = "haproxy"

    socket: Path
    """HAProxy's stats socket, with `level admin`."""


class Drain(Change):
    """Drains a Slurm node."""

    kind = "drain"

    scontrol: _Program
    """The path of scontrol, or a list of a program and the arguments that come first."""
    env: tuple[_Variable, ...] = ("SLURM_CONF", "SLURM_CONF_SERVER")
    """Environment variables to pass on, besides PATH, HOME and LANG."""


class Command(Change):
    """Runs a program, without a shell. It gets the incident's JSON on standard input."""

    kind = "command"

    run: _Program
    """An absolute path and its arguments, in which {replica}, {node}, {model}, {service}, {cause}, {hop} and
    {incident} are filled in. With {replica} it is run for each replica, and takes out that and not the node.
    """
    undo: _Program | None = None
    """The same for undoing it. Required if it takes a node or replica out."""
    takes_node_out: bool = True
    """If false, the caps do not count it, and it may answer incidents of any scope and on several nodes."""
    env: tuple[_Variable, ...] = ()
    """Environment variables to pass on, besides PATH, HOME and LANG."""

    @property
    def on_replica(self) -> bool:
        return "replica" in self.placeholders

    @property
    def takes_out(self) -> bool:
        return self.takes_node_out

    @property
    def placeholders(self) -> list[str]:
        return [name for word in (*self.run, *(self.undo or ())) for name in PLACEHOLDER.findall(word)]

    @model_validator(mode="after")
    def _can_bring_the_node_back(self) -> Self:
        if self.takes_node_out and self.undo is None:
            raise ValueError("undo: this key is required, unless takes_node_out = false")
        return self


class Policy(Section):
    """A policy file. Each rule is a table named after its action, such as [cordon.bad-gpu]."""

    name: _Name = "default"
    """Policies with different names keep separate state, caps and consumer groups."""
    dry_run: bool = True
    """Decide and record everything, but call no target."""
    guards: Guards = Guards()
    nodes: dict[str, Annotated[str, AfterValidator(_node)]] = Field(default_factory=dict)
    """The targets' name for each node that incidents name otherwise."""
    replicas: dict[str, Annotated[str, AfterValidator(_replica)]] = Field(default_factory=dict)
    """The same for replicas."""
    alertmanager: dict[_Name, Alertmanager] = Field(default_factory=dict)
    webhook: dict[_Name, Webhook] = Field(default_factory=dict)
    haproxy: dict[_Name, Haproxy] = Field(default_factory=dict)
    isolate: dict[_Name, Isolate] = Field(default_factory=dict)
    cordon: dict[_Name, Cordon] = Field(default_factory=dict)
    drain: dict[_Name, Drain] = Field(default_factory=dict)
    command: dict[_Name, Command] = Field(default_factory=dict)

    @property
    def rules(self) -> dict[str, Rule]:
        """By their tables' names. Notices come first, so that a slow change does not hold them up."""
        return {f"{kind}.{name}": rule for kind in _KINDS for name, rule in getattr(self, kind).items()}

    @field_validator(*_KINDS, mode="before")
    @classmethod
    def _rules_have_names(cls, rules: object) -> object:
        if not isinstance(rules, dict) or not all(isinstance(rule, dict) for rule in rules.values()):
            raise ValueError("expected a table for each rule, with a name as in [cordon.bad-gpu]")
        return rules

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if not self.rules:
            raise ValueError("no rule; add a table such as [alertmanager.NAME] or [cordon.NAME]")
        return self
