"""`hoplens incident`."""

from typing import Annotated

import typer
from typer import Argument, Option

from hoplens.arguments import parse_duration, parse_id
from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError

_Id = Annotated[str, Argument(metavar="INCIDENT_ID", help="The incident.")]
_Why = Annotated[str, Option(metavar="TEXT", help="The reason, which is stored with it.")]
_By = Annotated[str | None, Option(metavar="NAME", help="Who says so. Default: the login name.")]
_Db = Annotated[
    str | None,
    Option("--db", envvar="HOPLENS_DB", metavar="URL", help="The workers' database, to check ids and names."),
]


def _covering(what: str) -> object:
    return Option(metavar="NAME", help=f"Cover this {what}.")


def ack(
    incident: _Id,
    why: _Why = "",
    by: _By = None,
    kafka: live_options.Kafka = None,
    db: _Db = None,
    config: options.Config = None,
) -> None:
    """Say that someone is on an incident. It stays open."""
    from hoplens.controls import Control

    print(Control("ack", why, by, parse_id(incident, "an incident")).send(kafka, db, config))


def accept(
    incident: _Id,
    why: _Why,
    by: _By = None,
    kafka: live_options.Kafka = None,
    db: _Db = None,
    config: options.Config = None,
) -> None:
    """Resolve an incident as the new normal, which is then learned."""
    from hoplens.controls import Control

    print(Control("accept", why, by, parse_id(incident, "an incident")).send(kafka, db, config))


def silence(
    why: _Why,
    incident: Annotated[str | None, Argument(metavar="[INCIDENT_ID]", help="Cover this incident.")] = None,
    replica: Annotated[str | None, _covering("replica")] = None,
    node: Annotated[str | None, _covering("node")] = None,
    model: Annotated[str | None, _covering("model")] = None,
    service: Annotated[str | None, _covering("service")] = None,
    length: Annotated[
        str, Option("--for", metavar="TIME", help="How long, such as 30m, 2h or 1d. 0 ends a silence.")
    ] = "2h",
    by: _By = None,
    kafka: live_options.Kafka = None,
    db: _Db = None,
    config: options.Config = None,
) -> None:
    """Hold back paging and mitigation for a time. Incidents are still found and stored."""
    given = {"replica": replica, "node": node, "model": model, "service": service}
    names = {kind: name.strip() for kind, name in given.items() if name is not None}
    if (incident is None and not names) or not all(names.values()):
        raise InputError(
            "say what to silence: an incident's id, or a --replica, --node, --model or --service"
        )
    number = None if incident is None else parse_id(incident, "an incident")
    seconds = parse_duration("--for", length)

    from hoplens.controls import Control

    print(Control("silence", why, by, number, names, seconds).send(kafka, db, config))


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Tell running workers about an incident.", no_args_is_help=True, rich_markup_mode=None
    )
    for command in (ack, silence, accept):
        group.command()(command)
    app.add_typer(group, name="incident")
