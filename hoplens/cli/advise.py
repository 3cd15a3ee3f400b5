"""`hoplens advise`."""

import dataclasses
import json
import sys
from typing import Annotated, Literal

import typer

from hoplens.arguments import parse_range
from hoplens.cli import options
from hoplens_schemas.errors import InputError


def _range(name: str, meaning: str) -> object:
    return typer.Option(
        name, metavar="FROM..TO", help=f"{meaning} ISO 8601 times, UTC unless they name a zone."
    )


def advise(
    db: options.Db = options.DEFAULT_DB,
    config: options.Config = None,
    during: Annotated[str | None, _range("--range", "The time to look at. Default: all.")] = None,
    service: Annotated[str | None, typer.Option(metavar="NAME", help="Only this service.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    ttft_ms: Annotated[
        float | None,
        typer.Option(metavar="MS", help="Plan capacity for this TTFT, in place of the objectives."),
    ] = None,
    catch: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of next turns that KV cache should be kept for.")
    ] = 0.9,
    before: Annotated[str | None, _range("--before", "With --after: compare two ranges instead.")] = None,
    after: Annotated[str | None, _range("--after", "The range after the change.")] = None,
    output_format: Annotated[
        Literal["text", "json"], typer.Option("--format", help="How to print it.")
    ] = "text",
) -> None:
    """Advice on capacity, KV cache, priorities, buffers and placement, with its evidence."""
    if not 0 < catch < 1:
        raise InputError(f"--catch: expected a share between 0 and 1, such as 0.9, got {catch:g}")
    if ttft_ms is not None and not 0 < ttft_ms < 1e9:
        raise InputError(f"--ttft-ms: expected milliseconds above 0, got {ttft_ms:g}")
    if (before is None) != (after is None) or (before is not None and during is not None):
        raise InputError("give --before and --after together, and without --range")
    flags = {"--range": during, "--before": before, "--after": after}
    ranges = [(None, None) if text is None else parse_range(flag, text) for flag, text in flags.items()]

    from hoplens import advice
    from hoplens.advice.data import check_name
    from hoplens_schemas.site import load_site
    from hoplens_sql.store import Store, query_errors

    whole, old, new = (advice.Scope(start, end, service, model) for start, end in ranges)
    site = load_site(config)
    with query_errors(), Store(db, create=False) as store:
        check_name(store, "service", service)
        check_name(store, "model", model)
        pieces = (
            advice.compare(store, old, new) if before else advice.advise(store, site, whole, catch, ttft_ms)
        )
    if output_format == "json":
        print(json.dumps([dataclasses.asdict(piece) for piece in pieces], indent=2))
    elif pieces:
        print(advice.render(pieces))
    if note := advice.silence(pieces, compared=bool(before)):
        print(note, file=sys.stderr)


def register(app: typer.Typer) -> None:
    app.command()(advise)
